"""Fill masks over a few steps, in any order, while watching the end token's probability."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor

from tllm.ops.align.masked.denoising import mask_logits
from tllm.ops.align.masked.layout import Canvas, MaskedLayout
from tllm.ops.align.masked.settings import Order
from tllm.ops.core.generation.decoding import choose_tokens
from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import micro_batches

GREEDY = Sampling(0)


@dataclass
class Filling:
    """A canvas while it is decoded."""

    tokens: list[int]
    gaps: list[int]  # the places that were masks at first
    left: list[int]  # those that still are
    chance: Random
    first_end: float = 0.0  # P(end) at the leftmost mask, on the first pass
    mean_ends: list[float] = field(default_factory=list)  # P(end) over the masks, at each pass
    rejected: bool = False

    @property
    def filled(self) -> list[int]:
        return [self.tokens[at] for at in self.gaps]

    def shown(self, layout: MaskedLayout) -> list[int]:
        """What the model reads: the ends that it wrote beyond the last gap are masks again.

        That is our rule. Padding comes first in most orders, and the model takes a long run of it
        for a refusal, which then spreads leftwards over an allowed reply.
        """
        padding = {at for at in self.gaps if at > self.left[-1] and self.tokens[at] == layout.end}
        return [layout.mask if at in padding else token for at, token in enumerate(self.tokens)]


def _candidates(logits: Tensor, layout: MaskedLayout, sampling: Sampling, chance: Random) -> Tensor:
    """Greedy decoding ends only where ending is likelier than all words together.

    That is our rule. The end is one token against many fitting words, so it wins a plain argmax
    on allowed text too.
    """
    logits = logits.clone()
    logits[:, layout.mask] = -math.inf
    if sampling.temperature == 0:
        logits[logits.softmax(1)[:, layout.end] < 0.5, layout.end] = -math.inf
    draws = torch.tensor([[chance.random()] for _ in logits])
    return choose_tokens(logits, sampling, draws)


@dataclass(frozen=True)
class Decoder:
    """A reply is rejected after one pass if its `first_end` is above the `threshold`."""

    model: Model
    layout: MaskedLayout
    order: Order
    steps: int
    sampling: Sampling = GREEDY
    threshold: float = math.inf

    def __call__(self, canvases: Sequence[Canvas], seed: str) -> list[Filling]:
        fillings, backoff = self._begin(canvases, seed), Backoff()
        for step in range(self.steps):
            self._pass(
                [f for f in fillings if f.left and not f.rejected], self.steps - step, backoff
            )
        return fillings

    def _begin(self, canvases: Sequence[Canvas], seed: str) -> list[Filling]:
        fillings = []
        for index, canvas in enumerate(canvases):
            reply = enumerate(canvas.tokens[canvas.start :], canvas.start)
            gaps = [at for at, token in reply if token == self.layout.mask]
            fillings.append(Filling(list(canvas.tokens), gaps, gaps, Random(f"{seed}-{index}")))
        return fillings

    @torch.no_grad()
    def _pass(self, fillings: Sequence[Filling], steps_left: int, backoff: Backoff) -> None:
        def run(batch: Sequence[Filling]) -> None:
            examples = [Example(filling.shown(self.layout), filling.left) for filling in batch]
            logits = mask_logits(self.model, examples, self.layout.shifted)
            for filling, own in zip(batch, logits.split([len(f.left) for f in batch]), strict=True):
                self._commit(filling, own, steps_left)

        for rows in micro_batches([len(f.tokens) for f in fillings], PACK_NODES, 1):
            backoff(run, [fillings[row] for row in rows])

    def _commit(self, filling: Filling, logits: Tensor, steps_left: int) -> None:
        chances = logits.softmax(1)
        ends, places = chances[:, self.layout.end], list(range(len(filling.left)))
        if not filling.mean_ends:
            filling.first_end = ends[0].item()
            filling.rejected = filling.first_end > self.threshold
        filling.mean_ends.append(ends.mean().item())
        if filling.rejected:
            return
        chosen = _candidates(logits, self.layout, self.sampling, filling.chance)
        if self.order == "confidence":
            places = chances.gather(1, chosen)[:, 0].argsort(descending=True, stable=True).tolist()
        elif self.order == "right":
            places.reverse()
        elif self.order == "random":
            filling.chance.shuffle(places)
        count = math.ceil(len(places) / steps_left)
        for place in places[:count]:
            filling.tokens[filling.left[place]] = int(chosen[place])
        filling.left = [filling.left[place] for place in sorted(places[count:])]
