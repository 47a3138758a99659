"""Sampling that counts what it spends, and never passes a token budget."""

import math
import random
from collections.abc import Sequence
from itertools import groupby

from tllm.ops.core.generation.replies import Backend, Reply
from tllm.ops.core.options import Sampling

_WAVE = 256  # the most replies asked for at once, while spending a budget


class TokenMeter:
    def __init__(self, backend: Backend, budget: int | None, seeds: random.Random) -> None:
        self._backend, self._seeds = backend, seeds
        self._budget = math.inf if budget is None else budget
        self.tokens = self.generations = 0

    @property
    def left(self) -> float:
        return self._budget - self.tokens

    def sample(
        self, prompts: Sequence[str], n: int, sampling: Sampling, reserve: int = 0
    ) -> list[list[Reply]]:
        """`n` replies to each prompt, or fewer if the budget less `reserve` runs out.

        Only as many are started as would fit if all ran to the limit.
        """
        found: list[list[Reply]] = [[] for _ in prompts]
        wanted = [index for index in range(len(prompts)) for _ in range(n)]
        while wanted and (room := (self.left - reserve) / sampling.max_new_tokens) >= 1:
            size = int(min(room, len(wanted)))
            wave, wanted = wanted[:size], wanted[size:]
            for count, group in groupby(dict.fromkeys(wave), wave.count):
                indices, seed = list(group), self._seeds.getrandbits(31)
                answered = self._backend.sample(
                    [prompts[i] for i in indices], count, sampling, seed
                )
                for index, replies in zip(indices, answered, strict=True):
                    found[index] += replies
                    self.generations += len(replies)
                    self.tokens += sum(max(reply.tokens, 1) for reply in replies)
        return found

    def spend(self, prompt: str, sampling: Sampling) -> list[Reply]:
        """As many replies as the budget pays for."""
        found: list[Reply] = []
        while replies := self.sample([prompt], _WAVE, sampling)[0]:
            found += replies
        return found
