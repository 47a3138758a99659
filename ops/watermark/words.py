"""The tokens that a trigger may use: whole words, which re-tokenising leaves alone."""

import random
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tllm.ops.core.errors import InputError

_FEWEST_WORDS = 8


class Words:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        sign = tokenizer("#", add_special_tokens=False).input_ids
        tokens = range(min(len(tokenizer), vocabulary))
        texts = tokenizer.batch_decode([[*sign, token] for token in tokens])
        plain = {t: text for t, text in enumerate(texts) if re.fullmatch("# [A-Za-z]+", text)}
        again = tokenizer([*plain.values(), "#"], add_special_tokens=False).input_ids
        self._text = {
            token: text[1:]
            for (token, text), ids in zip(plain.items(), again, strict=False)
            if ids == [*sign, token]
        }
        if len(self._text) < _FEWEST_WORDS:
            raise InputError("This tokenizer has too few whole words to make a trigger from.")
        self.tokens = list(self._text)

    def spell(self, tokens: Sequence[int]) -> str:
        return "".join(self._text[token] for token in tokens)

    def draw(self, count: int, chance: random.Random) -> str:
        return self.spell(chance.choices(self.tokens, k=count))

    def sample(self, count: int, chance: random.Random) -> tuple[str, ...]:
        distinct = list(dict.fromkeys(self._text.values()))
        return tuple(chance.sample(distinct, min(count, len(distinct))))


def nearest(vectors: Tensor, table: Tensor) -> Tensor:
    """For each of [n, d], the row of [words, d] that is nearest by cosine."""
    return torch.argmax(normalize(vectors, dim=1) @ normalize(table, dim=1).T, 1)
