"""Score the heads, and grow a circuit from the best."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.checkpoints.circuits import Head
from tllm.ops.core.models.image_text import ImageText
from tllm.ops.core.progress import log
from tllm.ops.steer.heads.printing import STRIP
from tllm.ops.steer.heads.settings import HeadSettings
from tllm.ops.steer.heads.trials import BATCH, Bench, LabelledImages

_LEAST_GAIN = 0.001


def strip_shares(attention: Tensor, has_cls: bool, from_cls: bool) -> Tensor:
    """Of each head's attention to patches, the share on the bottom rows. From [heads, T, T]."""
    patches = attention[:, 0, 1:] if from_cls else attention[:, has_cls:, has_cls:].mean(1)
    side = round(patches.shape[1] ** 0.5)
    return patches[:, -side * max(round(side * STRIP), 1) :].sum(1) / patches.sum(1)


def _attention(model: ImageText, layer: int, states: Tensor) -> Tensor:
    """Summed over the images: [heads, T, T]."""
    block = model.blocks[layer]
    normed, part = block.layer_norm1(states.to(model.device)), block.self_attn
    queries, keys = (
        project(normed).unflatten(2, (model.heads, -1)).transpose(1, 2)
        for project in (part.q_proj, part.k_proj)
    )
    weights: Tensor = (queries @ keys.mT * part.scale).softmax(-1)
    return weights.sum(0)


@torch.no_grad()
def attention_scores(bench: Bench, captioned: LabelledImages) -> Tensor:
    """The paper's score: [layers, heads], NaN below the first layer."""
    model, scores = bench.model, bench.model.gates() * torch.nan
    batches = list(captioned.states.split(BATCH))
    for layer in range(bench.first_layer, len(model.blocks)):
        total = torch.stack([_attention(model, layer, states) for states in batches]).sum(0)
        from_cls = model.has_cls and bench.mode != "spatial"
        scores[layer] = strip_shares(total, model.has_cls, from_cls).cpu()
        batches = [model.advance(states, layer, layer + 1) for states in batches]
    return scores


@torch.enable_grad()
def gradient_scores(bench: Bench, attacked: LabelledImages) -> Tensor:
    """Our score: how much a head lifts the printed class above the true one."""
    model, gates = bench.model, bench.model.gates().requires_grad_()
    pulls = bench.texts[attacked.decoys] - bench.texts[attacked.truths]
    for states, pull in zip(attacked.states.split(BATCH), pulls.split(BATCH), strict=True):
        with model.gated(gates, bench.mode):
            embeddings = model.pooled(model.advance(states, bench.first_layer))
        ((embeddings * pull).sum() / len(pulls)).backward()
    assert gates.grad is not None
    gates.grad[: bench.first_layer] = torch.nan
    return gates.grad


def ranked(scores: Tensor) -> list[Head]:
    heads = [(layer, head) for layer, head in scores.isfinite().nonzero().tolist()]
    return sorted(heads, key=lambda head: -scores[head].item())


def select(
    heads: Sequence[Head], clean: LabelledImages, attacked: LabelledImages, settings: HeadSettings
) -> list[Head]:
    """A head that would break the budget is skipped, where the paper's code keeps it and stops."""
    floor = clean.accuracy([], keep=True) - settings.budget - 1e-9
    best, skips = attacked.accuracy([], keep=True), 0
    circuit: list[Head] = []
    for head in heads:
        found = attacked.accuracy([*circuit, head])
        if found - best < _LEAST_GAIN or clean.accuracy([*circuit, head]) < floor:
            if (skips := skips + 1) == settings.patience:
                break
            continue
        circuit, best, skips = [*circuit, head], found, 0
        log.info(f"Head {head[1]} of layer {head[0]} raises attacked accuracy to {best:.3f}.")
        if best == 1:
            break
        for trial in (clean, attacked):
            trial.guesses(circuit, keep=True)
    return circuit
