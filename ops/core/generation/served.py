"""A model behind a server, as the checks of claims ask it. No torch here."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.generation.dialects import Asked
from tllm.ops.core.generation.endpoint import Endpoint
from tllm.ops.core.generation.replies import Reply
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import progress

_BATCH = 16


class ServedModel(ExitStack):
    """Greedy replies, each asked for once. Text is continued, and messages are answered.

    The tokenizer and the architecture are those of the checkpoint that made the claims. They only
    word the prompts and size the replies: the server applies its own template.
    """

    def __init__(
        self, settings: EndpointSettings, name: str | None, tokenizer: Any, shape: Architecture
    ) -> None:
        super().__init__()
        self.settings, self._name = settings, name
        self.tokenizer, self.architecture = tokenizer, shape
        self.routes: dict[bool, Endpoint] = {}  # by whether it is the one for chat
        self.asked: list[Asked] = []  # whether or not the reply was known already
        self._known: dict[tuple[str, int], Reply] = {}

    @property
    def has_replied(self) -> bool:
        return bool(self._known)

    def _route(self, chat: bool) -> Endpoint:
        if chat not in self.routes:
            self.routes[chat] = self.enter_context(Endpoint(self.settings, self._name, chat=chat))
        return self.routes[chat]

    def replies(self, prompts: Sequence[Asked], limits: Sequence[int]) -> list[Reply]:
        """Each has at most its limit of tokens."""
        self.asked += prompts
        keys = [(repr(prompt), limit) for prompt, limit in zip(prompts, limits, strict=True)]
        new = {key: p for key, p in zip(keys, prompts, strict=True) if key not in self._known}
        groups: dict[tuple[bool, int], list[Asked]] = {}
        for (_, limit), prompt in new.items():
            groups.setdefault((not isinstance(prompt, str), limit), []).append(prompt)
        size = max(_BATCH, self.settings.concurrency)
        with progress("Asking the server" if new else None, len(new)) as advance:
            for (chat, limit), group in groups.items():
                for batch in (group[at : at + size] for at in range(0, len(group), size)):
                    found = self._route(chat).sample(batch, 1, Sampling(limit), 0)
                    for prompt, (reply,) in zip(batch, found, strict=True):
                        text = reply.text if chat else reply.text.removeprefix(str(prompt))  # echo
                        self._known[repr(prompt), limit] = replace(reply, text=text)
                    advance(len(batch))
        return [self._known[key] for key in keys]

    def sample(
        self, prompts: Sequence[str], n: int, sampling: Sampling, seed: int
    ) -> list[list[Reply]]:
        """As a `Backend`, for greedy decoding."""
        return [[r] * n for r in self.replies(prompts, [sampling.max_new_tokens] * len(prompts))]
