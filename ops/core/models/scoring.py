"""Measurements that commands share: top tokens and perplexity."""

import math
from collections.abc import Sequence

import torch

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.likelihood import loss_per_token, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, Tokens, batches, pack
from tllm.ops.core.text.examples import running_text


@torch.no_grad()
def top_tokens(
    model: Model, sequences: Sequence[Tokens], counts: Sequence[int], task: str
) -> list[list[int]]:
    """The likeliest next token at each of a sequence's last `count` positions."""
    found: list[list[int]] = [[] for _ in sequences]

    def predict(batch: Sequence[int]) -> None:
        tree = pack([sequences[i] for i in batch])
        nodes = [n for i, path in zip(batch, tree.paths, strict=True) for n in path[-counts[i] :]]
        tops = model.logits(final_states(model, tree)[nodes]).argmax(-1)
        for i, top in zip(batch, tops.split([counts[i] for i in batch]), strict=True):
            found[i] = top.tolist()

    run_batches(predict, batches(sequences, PACK_NODES), task)
    return found


def mean_loss(model: Model, windows: Sequence[Tokens]) -> float:
    """Nats per predicted token, which is the logarithm of perplexity."""
    return loss_per_token(token_scores(model, list(map(running_text, windows)), "Perplexity"))


def perplexity_ratio(before: float, after: float) -> float:
    return math.exp(after - before) if after - before < 700 else math.inf
