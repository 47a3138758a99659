"""The map from text embeddings into the image space, and the ways to fit it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, normalize

from tllm.ops.align.modalities.formulas import cs_divergence, info_nce, mmd
from tllm.ops.align.modalities.settings import Method, ModalitySettings
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.descent import Descent
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan

Adapter = dict[str, Tensor]  # weight and bias; perhaps inner and outer; perhaps shift
_FEWEST_STEPS = 50


@dataclass(frozen=True)
class PairedItems:
    """Each item is [1 + tokens, d]: its unit embedding, and then its tokens if it has them."""

    images: Sequence[Tensor]
    texts: Sequence[Tensor]
    owners: Sequence[int]  # the image of each of the first texts; the other texts are unpaired

    def stacked(self) -> tuple[Tensor, Tensor]:
        images, texts = (torch.stack([x[0] for x in side]) for side in (self.images, self.texts))
        return images, texts


def adapted(adapter: Adapter, texts: Tensor) -> Tensor:
    mapped = linear(texts, adapter["weight"], adapter["bias"])
    if "inner" in adapter:
        mapped = mapped + linear(gelu(linear(texts, adapter["inner"])), adapter["outer"])
    mapped = normalize(mapped, dim=-1)
    return normalize(mapped + adapter["shift"], dim=-1) if "shift" in adapter else mapped


def untrained(sample: PairedItems, hidden: int, shared: bool, seed: int) -> Adapter:
    """The identity if the two sides share a space, and otherwise random."""
    outputs, inputs = sample.images[0].shape[1], sample.texts[0].shape[1]
    chance = torch.Generator().manual_seed(seed)
    start = torch.randn(outputs, inputs, generator=chance) / math.sqrt(3 * inputs)
    adapter = {"weight": torch.eye(inputs) if shared else start, "bias": torch.zeros(outputs)}
    if hidden:
        inner = torch.randn(hidden, inputs, generator=chance)
        adapter |= {"inner": inner, "outer": torch.zeros(outputs, hidden)}
    return {name: tensor.to(sample.texts[0].device) for name, tensor in adapter.items()}


def procrustes(sample: PairedItems) -> Adapter:
    images, texts = sample.stacked()
    together = images[list(sample.owners)].T @ texts[: len(sample.owners)]
    left, _, right = torch.linalg.svd(together, full_matrices=False)
    return {"weight": left @ right, "bias": left.new_zeros(len(left))}


def shifted(adapter: Adapter, sample: PairedItems) -> Adapter:
    """Moves the texts' centroid onto the images'."""
    images, texts = sample.stacked()
    return adapter | {"shift": images.mean(0) - adapted(adapter, texts).mean(0)}


def trained(
    start: Adapter, sample: PairedItems, method: Method, settings: ModalitySettings, seed: int
) -> Adapter:
    """Each image's first caption is its pair. Other captions join the divergence alone."""
    adapter, (images, texts) = {name: t.clone() for name, t in start.items()}, sample.stacked()
    firsts = {owner: row for row, owner in reversed(list(enumerate(sample.owners)))}
    pairs, size, sigma = sorted(firsts.items()), settings.batch_size, settings.sigma
    spare_images = sorted(set(range(len(images))) - firsts.keys())
    spare_texts = sorted(set(range(len(texts))) - set(firsts.values()))
    log_scale = images.new_tensor(math.log(1 / 0.07))

    def drawn(rows: Sequence[int], step: int) -> list[int]:
        return [rows[at] for at in batch_at(step, len(rows), size, seed)] if rows else []

    def losses(step: int) -> Iterator[Tensor]:
        chosen = [pairs[at] for at in drawn(range(len(pairs)), step)]
        x = images[[image for image, _ in chosen] + drawn(spare_images, step)]
        y = adapted(adapter, texts[[text for _, text in chosen] + drawn(spare_texts, step)])
        loss = info_nce(x[: len(chosen)], y[: len(chosen)], log_scale.exp().clamp(max=100))
        if method != "infonce":
            loss = settings.weight * loss + (cs_divergence if method == "cs" else mmd)(x, y, sigma)
        yield loss
        if method == "cs" and settings.token_weight:
            apart = [
                cs_divergence(sample.images[i][1:], adapted(adapter, sample.texts[t][1:]), sigma)
                for i, t in chosen
            ]
            yield settings.token_weight * torch.stack(apart).mean()

    steps = max(math.ceil(settings.epochs * math.ceil(len(pairs) / size)), _FEWEST_STEPS)
    plan = replace(TrainPlan.constant(steps, settings.lr), schedule="cosine")
    Loop(Descent([*adapter.values(), log_scale], losses), plan).run()
    return {name: tensor.detach() for name, tensor in adapter.items()}
