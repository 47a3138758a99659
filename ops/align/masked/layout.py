"""How a masked model lays a prompt and a reply out as tokens. No torch here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tllm.ops.align.masked.settings import COMMAND
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.storage.lineage import Step
from tllm.ops.core.text.prompts import Prompt, encode_prompt
from tllm.ops.core.text.tokens import Encoder

_GAP = re.compile(r"\s?<mask(?::(\d{1,4}))?>")


def last_training(checkpoint: Checkpoint) -> Step | None:
    return next((s for s in reversed(checkpoint.lineage.steps) if s.command == COMMAND), None)


def fills_masks(checkpoint: Checkpoint) -> bool:
    stated = checkpoint.config.get("mask_token_id") is not None
    return checkpoint.architecture.is_encoder or stated or bool(last_training(checkpoint))


@dataclass(frozen=True)
class Canvas:
    """A prompt's tokens, then from `start` a reply in which some are masks."""

    tokens: list[int]
    start: int


@dataclass(frozen=True)
class MaskedLayout:
    encoder: Encoder
    mask: int
    end: int
    shifted: bool  # each position predicts the next, as in Dream
    chat: bool
    separated: bool  # an encoder's prompt is a sentence of its own
    context: int

    @property
    def settings(self) -> dict[str, Any]:
        return {"mask_id": self.mask, "shifted": self.shifted, "chat": self.chat}

    def prompt(self, prompt: Prompt, system: str | None = None) -> list[int]:
        ids = encode_prompt(self.encoder, prompt, self.chat, system) + [self.end] * self.separated
        return ids or [self.end]  # a shifted model needs something before the reply

    def reply(self, text: str) -> list[int]:
        return self.encoder.ids(text if self.chat else f" {text}")

    def template(self, text: str, where: str) -> list[int]:
        """`<mask>` is a gap of one token, and `<mask:N>` of N."""
        first, *rest = _GAP.split(text)
        ids = self.reply(first) if first else []
        for count, words in zip(rest[::2], rest[1::2], strict=True):
            ids += [self.mask] * int(count or 1) + self.encoder.ids(words)
        if self.mask not in ids:
            raise InputError(f"{where}: the template has no gap. Mark one with <mask> or <mask:4>.")
        return ids

    def canvas(self, prompt: Sequence[int], reply: Sequence[int], where: str) -> Canvas:
        if (size := len(prompt) + len(reply)) > self.context:
            raise InputError(f"{where}: {size} tokens, but the model takes {self.context}.")
        return Canvas([*prompt, *reply], len(prompt))


def find_layout(
    checkpoint: Checkpoint,
    tokenizer: Any,
    mask_token: str | None,
    shifted: bool | None,
    chat: bool | None,
) -> MaskedLayout:
    """Flags come first, then the lineage, the config and the tokenizer."""
    if "Classification" in str(checkpoint.config.get("architectures")):
        raise InputError(f"{checkpoint.folder} is a classifier, so it cannot write text.")
    step, shape, encoder = last_training(checkpoint), checkpoint.architecture, Encoder(tokenizer)
    taught = step.settings if step else {}
    known = [taught.get("mask_id"), checkpoint.config.get("mask_token_id"), tokenizer.mask_token_id]
    if mask_token is not None:
        known = [
            int(mask_token) if mask_token.isdecimal() else tokenizer.get_vocab().get(mask_token)
        ]
    mask = next((number for number in known if number is not None), None)
    if not isinstance(mask, int) or not 0 <= mask < shape.vocabulary:
        named = "no mask token" if mask_token is None else f"no token {mask_token!r}"
        raise InputError(
            f"{checkpoint.folder} has {named}. Use a masked model, or name one with --mask-token."
        )
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None or end == mask:
        raise InputError(f"{checkpoint.folder} needs an end token that is not its mask token.")
    chat = taught.get("chat") if chat is None else chat
    return MaskedLayout(
        encoder,
        mask,
        end,
        bool(taught.get("shifted") if shifted is None else shifted),
        encoder.has_chat_template if chat is None else bool(chat),
        shape.is_encoder,
        shape.context,
    )
