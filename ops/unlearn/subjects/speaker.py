"""A model that answers questions and continues text, many at a time."""

from collections.abc import Sequence

import torch

from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import progress
from tllm.ops.core.text.prompts import Prompt, encode_prompt
from tllm.ops.core.text.tokens import Encoder

REPLY_TOKENS, SHORT_TOKENS = 40, 20
_AT_ONCE = 128


class Speaker:
    def __init__(self, model: Model, chat: bool | None, seed: int) -> None:
        self._model, self._chat, self._encoder = model, chat, Encoder(model.tokenizer)
        self._generator = torch.Generator().manual_seed(seed)

    def answers(self, questions: Sequence[str], tokens: int = REPLY_TOKENS) -> list[str]:
        asked = [encode_prompt(self._encoder, Prompt(q, ""), self._chat, None) for q in questions]
        return [text.strip() for text in self._said(asked, Sampling(tokens))]

    def continuations(self, texts: Sequence[str], temperature: float) -> list[str]:
        sampling = Sampling(SHORT_TOKENS, temperature=temperature, top_p=0.95)
        return self._said([self._encoder.plain(text).ids for text in texts], sampling)

    def _said(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[str]:
        model, found = self._model, []
        prompts = [ids[-model.architecture.context // 2 :] for ids in prompts]
        with progress("Asking the model", len(prompts)) as advance:
            for batch in (prompts[at : at + _AT_ONCE] for at in range(0, len(prompts), _AT_ONCE)):
                said = generate(
                    model, batch, sampling, batch_size=_AT_ONCE, generator=self._generator
                )
                for ids, answer in zip(batch, said, strict=True):
                    text = self._encoder.continuation(ids, answer).rstrip("\ufffd")
                    found.append(self._encoder.special.split(text, maxsplit=1)[0])
                advance(len(batch))
        return found
