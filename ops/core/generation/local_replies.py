"""A checkpoint as a `Backend`."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import torch

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.generation.replies import ContextOverflow, Reply
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.text.prompts import Prompt, encode_prompt
from tllm.ops.core.text.tokens import Encoder


class LocalBackend:
    """Unless a `model` is given, the weights are loaded when the first reply is wanted."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: RunOptions,
        chat: bool | None,
        batch_size: int,
        model: Model | None = None,
    ) -> None:
        check_loadable(checkpoint, options)
        self._checkpoint, self._options = checkpoint, options
        self._chat, self._batch_size = chat, batch_size
        self._encoder = Encoder(load_tokenizer(checkpoint))
        self._given = model

    @cached_property
    def _model(self) -> Model:
        return self._given or load_model(self._checkpoint, self._options)

    def encode(self, prompt: str, room: int) -> list[int]:
        ids = encode_prompt(self._encoder, Prompt(prompt, ""), self._chat, None)
        if len(ids) + room > (context := self._checkpoint.architecture.context):
            raise ContextOverflow(
                f"{len(ids)} tokens of prompt and {room} of answer exceed the model's {context}."
            )
        return ids

    def sample(
        self, prompts: Sequence[str], n: int, sampling: Sampling, seed: int
    ) -> list[list[Reply]]:
        limit = sampling.max_new_tokens
        encoded = [self.encode(prompt, limit) for prompt in prompts]
        answers = generate(
            self._model,
            [ids for ids in encoded for _ in range(n)],
            sampling,
            batch_size=self._batch_size,
            generator=torch.Generator().manual_seed(seed),
        )
        # The token that ends an answer was generated too.
        return [
            [
                Reply(self._encoder.continuation(ids, a), min(len(a) + 1, limit), len(a) == limit)
                for a in islice(answers, n)
            ]
            for ids in encoded
        ]
