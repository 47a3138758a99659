"""A conversation with one model, or the same messages to two."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.decoding import stream
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.progress import warn
from tllm.ops.core.text.conversations import Message
from tllm.ops.core.text.tokens import Encoder


def check_chat(checkpoint: Checkpoint, system: str | None, options: RunOptions) -> None:
    """Refuse what would fail at the first message, before the model loads."""
    encoder = Encoder(load_tokenizer(checkpoint))
    if not encoder.has_chat_template:
        raise InputError(
            f"{checkpoint.folder} has no chat template. Continue text with `tllm generate`."
        )
    encoder.chat([*_opening(system), {"role": "user", "content": "Hi"}])
    check_loadable(checkpoint, options)


def _opening(system: str | None) -> list[Message]:
    return [{"role": "system", "content": system}] if system else []


class ChatSession:
    """One model and what has been said to it."""

    def __init__(
        self, checkpoint: Checkpoint, system: str | None, sampling: Sampling, options: RunOptions
    ) -> None:
        self._model = load_model(checkpoint, options)
        self._encoder, self._opening = Encoder(self._model.tokenizer), _opening(system)
        self._sampling, self._random = sampling, torch.Generator().manual_seed(options.seed)
        self.turns: list[Message] = []
        self.replies = self.tokens = 0  # generated so far

    def _prompt(self, turns: list[Message]) -> list[int]:
        """Drops the oldest of `turns` until a reply has room."""
        context = self._model.architecture.context
        room = min(self._sampling.max_new_tokens, context // 4)
        while True:
            tokens = self._encoder.chat([*self._opening, *turns])[0].ids
            if len(tokens) + (room if len(turns) > 1 else 1) <= context:
                return tokens
            if len(turns) == 1:
                raise InputError(f"That has {len(tokens)} tokens; the model takes {context - 1}.")
            warn("The conversation outgrew the model's context, so its oldest turn was dropped.")
            del turns[:2]

    def say(self, text: str) -> Iterator[str]:
        """Yield the reply so far, after each token."""
        turns: list[Message] = [*self.turns, {"role": "user", "content": text}]
        prompt, reply, tokens = self._prompt(turns), "", list[int]()
        for tokens in stream(self._model, prompt, self._sampling, self._random):
            reply = self._encoder.continuation(prompt, tokens)
            yield reply.rstrip("\ufffd")  # a letter whose other bytes are still to come
        yield reply
        self.turns = [*turns, {"role": "assistant", "content": reply}]
        self.replies += 1
        self.tokens += len(tokens)


def say_to_all(sessions: Sequence[ChatSession], text: str) -> Iterator[list[str]]:
    """Yield every model's reply so far. They take turns, a token each."""
    latest = [""] * len(sessions)
    for replies in zip_longest(*(session.say(text) for session in sessions)):
        latest = [old if new is None else new for old, new in zip(latest, replies, strict=True)]
        yield latest
