"""Whether a server's answers are the raw, greedy completions that a key needs. No torch here."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tllm.ops.core.errors import TllmError
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.generation.dialects import flattened, sampling_fields
from tllm.ops.core.generation.replies import Backend, ContextOverflow, Flaw
from tllm.ops.core.options import Sampling

if TYPE_CHECKING:
    from tllm.ops.core.generation.endpoint import Endpoint

_HARMLESS = {Flaw.UNCOUNTED, Flaw.TOO_LONG}
_ONE_TOKEN = "a"  # in every vocabulary
_MOST_START_TOKENS = 1  # BOS; the shortest chat templates add two more
# A model that samples continues these differently almost every time.
_OPEN_ENDED = ("My", "Yesterday the", "She", "In", "A list of", "Some", "When a", "They")
_PROBE = Sampling(4)
_SHAPES_ANSWERS = {"stop", "logit_bias", "suffix", "grammar", "format", "response_format"}


@dataclass(frozen=True)
class Doubts:
    seen: list[str] = field(default_factory=list)  # what the server did to the queries
    open: list[str] = field(default_factory=list)  # what could not be ruled out


def evident_doubts(server: "Endpoint", settings: EndpointSettings) -> list[str]:
    """Those that need no probe."""
    return [*(flaw.value for flaw in server.flaws if flaw not in _HARMLESS), *_overrides(settings)]


def examine(
    server: "Endpoint", settings: EndpointSettings, asked: Sequence[str], start_tokens: int | None
) -> Doubts:
    """Probe a server that has answered `asked`. The probes give away nothing more of the key."""
    doubts = Doubts(evident_doubts(server, settings))
    try:
        _check_prompts(server, max(asked, key=len), start_tokens, doubts)
        if _samples(server):
            doubts.seen.append("The server answers one prompt in several ways, so it samples.")
    except TllmError as error:
        doubts.open.append(f"The server failed while it was being checked: {error}")
    return doubts


def _overrides(settings: EndpointSettings) -> Iterator[str]:
    greedy = sampling_fields(_PROBE, 0, chat=True)
    for name, value in flattened(settings.extra_body).items():
        if value != greedy.get(name, value) or (value and name in _SHAPES_ANSWERS):
            yield f"--extra-body sets '{name}', so the answers are not plain greedy ones."


def _check_prompts(server: Backend, longest: str, start_tokens: int | None, doubts: Doubts) -> None:
    """The server's own count of a prompt's tokens shows what it adds and what it drops."""

    def count(prompt: str) -> int:
        return server.sample([prompt], 1, Sampling(1), 0)[0][0].prompt_tokens or 0

    added = count(_ONE_TOKEN) - 1
    if added < 0:
        doubts.open.append(
            "The server does not count prompt tokens, so it may be applying a chat template."
        )
        return
    if added > max(_MOST_START_TOKENS, start_tokens or 0):
        doubts.seen.append(
            f"The server adds {added} tokens to each prompt, as a chat template does."
        )
    elif start_tokens not in {None, added}:
        doubts.open.append(
            f"The server puts {added} start token(s), such as BOS, before a prompt, and the "
            f"key expects {start_tokens}."
        )
    with suppress(ContextOverflow):  # a server that refuses a long prompt does not shorten one
        if count(f"{longest} {longest}") - added < 1.5 * (count(longest) - added):
            doubts.seen.append("The server silently shortens long prompts.")


def _samples(server: Backend) -> bool:
    """Rounding differs between batches, and may change a few greedy answers but not half."""
    first, second = (server.sample(_OPEN_ENDED, 1, _PROBE, seed) for seed in (100, 200))
    changed = sum(a.text != b.text for (a,), (b,) in zip(first, second, strict=True))
    return 2 * changed >= len(_OPEN_ENDED)
