"""How likely a model finds the scored tokens of examples. Logits are computed only there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import final_states, tracing
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, batches, pack
from tllm.ops.core.text.examples import Example

Score = Callable[[Tensor, Tensor], Tensor]  # logits [tokens, vocabulary], labels -> [tokens, ...]


@dataclass(frozen=True)
class OutputSpec:
    """What a pass should give, at each scored token."""

    log_probs: bool = True
    layers: tuple[int, ...] = ()  # these blocks' outputs
    whole: bool = False  # log-probabilities of the whole vocabulary, on a last axis
    top: int = 0  # if set, `summary` with that many of the likeliest tokens, on a last axis


LOG_PROBS = OutputSpec()


def log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits, labels, reduction="none")


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Positive where greedy decoding gives the label."""
    rivals = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return logits.gather(1, labels[:, None])[:, 0] - rivals


def summary(logits: Tensor, labels: Tensor, top: int) -> Tensor:
    """[tokens, 2 + 2 top]: the label's log-probability and margin, then the top values and ids."""
    scores = logits.log_softmax(1)
    found = scores.topk(top)
    own = torch.stack([scores.gather(1, labels[:, None])[:, 0], margins(logits, labels)], 1)
    return torch.cat([own, found.values, found.indices.float()], 1)


def run_examples(
    model: Model,
    examples: Sequence[Example],
    wanted: OutputSpec = LOG_PROBS,
    score: Score = log_probs,
) -> tuple[Tensor, Tensor]:
    """One pass: scores [tokens] and states [tokens, layers, d]. What is not wanted is zero."""
    tree = pack([e.tokens if wanted.layers else e.tokens[:-1] for e in examples])
    places = [(path, at) for e, path in zip(examples, tree.paths, strict=True) for at in e.scored]
    scores = torch.zeros(len(places), device=model.device)
    states = scores.new_zeros(len(places), 0, model.architecture.width)
    with tracing(model, wanted.layers, stop=not wanted.log_probs, projections=False) as found:
        final = final_states(model, tree)
        logits = model.logits(final[[path[at - 1] for path, at in places]])
        labels = torch.tensor([label for example in examples for label in example.labels])
        score = partial(summary, top=wanted.top) if wanted.top else score
        scores = logits.log_softmax(1) if wanted.whole else score(logits, labels.to(logits.device))
    if wanted.layers:
        nodes = [path[at] for path, at in places]
        states = torch.stack([found.states[n][nodes].to(scores) for n in wanted.layers], 1)
    return scores, states


@torch.no_grad()
def token_scores(
    model: Model, examples: Sequence[Example], task: str | None, score: Score = log_probs
) -> list[Tensor]:
    """For each example, the score of each of its scored tokens, on the CPU."""
    found = [torch.empty(0)] * len(examples)

    def read(batch: Sequence[int]) -> None:
        scores, _ = run_examples(model, [examples[i] for i in batch], score=score)
        parts = scores.cpu().split([len(examples[i].scored) for i in batch])
        for index, part in zip(batch, parts, strict=True):
            found[index] = part

    run_batches(read, batches([example.tokens for example in examples], PACK_NODES), task)
    return found


def loss_per_token(scores: Sequence[Tensor]) -> float:
    """Nats a token, over all the examples' tokens together."""
    return -torch.cat(list(scores)).cpu().double().mean().item()


def probabilities(scores: Sequence[Tensor]) -> list[float]:
    """Each example's geometric mean token probability: exp(-mean NLL)."""
    return [row.cpu().double().mean().exp().item() for row in scores]
