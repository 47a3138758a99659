"""Where answers come from: a loaded model or a server, behind one interface. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from tllm.ops.core.errors import InputError
from tllm.ops.core.options import Sampling


class ContextOverflow(InputError):
    """A prompt leaves too little room for its answer."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int  # generated, so at most the limit asked for
    truncated: bool = False
    prompt_tokens: int | None = None  # as a server counted them


class Flaw(StrEnum):
    """A way in which a server did not do as it was asked."""

    OLLAMA_PROXIED = (
        "The server is Ollama, but its /api routes are out of reach, so it applies its chat "
        "template and its own sampling settings, and silently shortens long prompts."
    )
    TEMPERATURE = "The server refuses a temperature, so it sampled at its own."
    TOP_P = "The server refuses --top-p, so it used its own."
    PENALTY = "The server refuses --repetition-penalty, so none was applied."
    NOT_GREEDY = "By its own log-probabilities, the server did not always pick the likeliest token."
    ALIKE = "The samples of a prompt never differed. The server may cache replies, or fix the seed."
    WITHHELD = "The server filtered or aborted some replies, which count as empty."
    ONLY_REASONING = "Some replies spent all their tokens on hidden reasoning, and are empty."
    CUT_EARLY = "The server cut replies short: its context is full, or it has a limit of its own."
    TOO_LONG = "The server wrote more tokens than it was asked for, and the excess is not counted."
    UNCOUNTED = "The server does not report its token counts, so they are estimates."


class Backend(Protocol):
    def sample(
        self, prompts: Sequence[str], n: int, sampling: Sampling, seed: int
    ) -> list[list[Reply]]:
        """Exactly `n` replies to each prompt."""
