"""Where answers come from: a loaded model or a server, behind one interface. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass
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


class Backend(Protocol):
    def sample(
        self, prompts: Sequence[str], n: int, sampling: Sampling, seed: int
    ) -> list[list[Reply]]:
        """Exactly `n` replies to each prompt."""
