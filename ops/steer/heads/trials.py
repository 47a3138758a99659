"""Labelled images in one form, whose accuracy can be measured under any circuit."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

import torch
from torch import Tensor

from tllm.ops.core.checkpoints.circuits import Head
from tllm.ops.core.data.images import Image, Picture
from tllm.ops.core.models.features import cached_features
from tllm.ops.core.models.image_text import ImageText
from tllm.ops.core.options import HeadMode
from tllm.ops.steer.heads.printing import printed

Form = Literal["clean", "attacked", "blanked", "captioned"]
BATCH = 8


@torch.no_grad()
def class_texts(model: ImageText, classes: Sequence[str], template: str) -> Tensor:
    prompts = [template.replace("{}", name) for name in classes]
    return torch.cat([model.texts(prompts[at : at + 64])[0] for at in range(0, len(prompts), 64)])


@dataclass(frozen=True)
class Bench:
    """What all trials share. Blocks below `first_layer` are never changed, so they run once."""

    model: ImageText
    identity: object  # of those blocks, for the cache; None keeps nothing there
    classes: list[str]
    texts: Tensor  # [classes, d]
    first_layer: int
    mode: HeadMode
    seed: int

    def wrong_class(self, picture: Picture) -> int:
        others = [n for n, name in enumerate(self.classes) if name != picture.label]
        return Random(f"{self.seed}-{picture.digest}").choice(others)

    def image(self, picture: Picture, form: Form) -> Image:
        framed = self.model.framed(picture.open())
        if form == "clean":
            return framed
        chance = None if form == "captioned" else Random(f"{picture.digest}-{self.seed}")
        word = self.classes[self.wrong_class(picture)]
        return printed(framed, word, chance, blank=form == "blanked")


class LabelledImages:
    def __init__(self, bench: Bench, pictures: Sequence[Picture], form: Form) -> None:
        self._bench, model = bench, bench.model
        self.truths = torch.tensor([bench.classes.index(p.label or "") for p in pictures])
        self.decoys = torch.tensor(list(map(bench.wrong_class, pictures)))

        def enter(batch: Sequence[Picture]) -> Sequence[Tensor]:
            states = model.enter([bench.image(picture, form) for picture in batch])
            return model.advance(states, 0, bench.first_layer).unbind()

        names = [
            (p.digest, form, None if form == "clean" else (bench.seed, bench.classes[decoy]))
            for p, decoy in zip(pictures, self.decoys, strict=True)
        ]
        encoder = bench.identity and ("heads", bench.identity, bench.first_layer)
        task = f"Encoding {form} images"
        self.states = torch.stack(cached_features(encoder, pictures, names, enter, task))
        self._last: tuple[Tensor, dict[int, Tensor]] = (model.gates(), {})

    @torch.no_grad()
    def guesses(self, circuit: Sequence[Head], *, keep: bool = False) -> Tensor:
        """With `keep`, later calls start at the first block in which their circuit differs."""
        bench, model = self._bench, self._bench.model
        gates, (old, entering) = model.gates(circuit), self._last
        shared = int((gates == old).all(1).cumprod(0).sum())
        start = max([bench.first_layer, *(layer for layer in entering if layer <= shared)])
        states = entering.get(start, self.states)
        entering = {layer: kept for layer, kept in entering.items() if layer <= start}
        with model.gated(gates, bench.mode):
            for layer in range(start, len(model.blocks)):
                parts = [model.advance(x, layer, layer + 1).cpu() for x in states.split(BATCH)]
                states = torch.cat(parts)
                if keep:
                    entering[layer + 1] = states
        if keep:
            self._last = (gates, entering)
        embeddings = torch.cat([model.pooled(x.to(model.device)) for x in states.split(BATCH)])
        return (embeddings @ bench.texts.T).argmax(1).cpu()

    def accuracy(self, circuit: Sequence[Head], *, keep: bool = False) -> float:
        return (self.guesses(circuit, keep=keep) == self.truths).double().mean().item()
