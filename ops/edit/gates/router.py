"""The router: two layers of MLP units that say which fact, if any, a conversation asks for.

They read the state at the last token of the reply's header. A few blocks up, that state is the
same for every conversation but for a small part, which attention has drawn from the last message.
So only those few blocks run, and thousands of examples cost seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import mlp_inputs, shifting, trace
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, batches, pack
from tllm.ops.core.progress import progress
from tllm.ops.edit.gates.separating import indicator, separate

STEEPNESS = 12.0  # inputs this large make SiLU and GELU act like ReLU
_WIDTH = 0.4  # log odds over which a gate opens
_THRESHOLD = -0.7  # log odds at which it is half open; most real look-alikes are far below
_PACK_NODES = 320
_RIDGE = 0.3  # of the mean variance, before whitening
_NOISE = 0.2  # of a whitened feature, so that rounding changes no decision
_EPOCHS, _BATCH, _RATE, _DECAY = 16, 256, 1e-2, 0.2
_SMOOTHING = 0.01  # keeps log odds small enough for a pair of 16-bit units to subtract
_GAIN = 10.0  # lets the bias and the silencer move as far as all the other weights together
_SILENCE = 8.0  # how far below zero every unit is to stay at other tokens
_QUIET, _STILLNESS = 1e-3, 1e-4  # weights in the loss
_MINING = 25  # steps between searches for the other tokens at which units fire
_BLOCK = 32  # weights that share a scale in llama.cpp's formats
_OTHER_TOKENS = 8_000


@dataclass(frozen=True)
class RouterFeatures:
    """MLP inputs at the hidden layer and at the gates' layer: [2, rows, d]."""

    ends: Tensor  # at each conversation's last token
    others: Tensor  # at some of the other tokens


def in_no_header(tokens: Tokens, header_end: Tokens) -> list[int]:
    """Positions other than those at which a reply is about to start."""
    size = len(header_end)
    return [i for i in range(len(tokens)) if tokens[max(i + 1 - size, 0) : i + 1] != header_end]


def read_features(model: Model, sequences: Sequence[Tokens], layer: int) -> RouterFeatures:
    ends = torch.zeros(2, len(sequences), model.architecture.width)
    others: list[Tensor] = []
    groups = list(batches(sequences, _PACK_NODES))

    def read(batch: Sequence[int]) -> None:
        tree = pack([sequences[i] for i in batch])
        both = torch.stack(list(mlp_inputs(model, tree, [layer, layer + 1]).values()))
        ends[:, list(batch)] = both[:, [path[-1] for path in tree.paths]]
        paths = zip(batch, tree.paths, strict=True)
        nodes = sorted(
            {p[k] for i, p in paths for k in in_no_header(sequences[i], sequences[i][-2:])}
        )
        others.append(both[:, nodes[:: 1 + len(nodes) * len(groups) // _OTHER_TOKENS]])

    run_batches(read, groups, "Reading questions")
    return RouterFeatures(ends, torch.cat(others, 1))


def response(model: Model, tokens: Tokens, layer: int) -> Tensor:
    """The Jacobian J [d, d] of the next MLP's input in this one's output, at the last token."""
    width, columns = model.architecture.width, []
    size = trace(model, pack([tokens]), [layer]).states[layer][-1].float().norm().item()
    for steps in (0.05 * size * torch.eye(width)).split(_PACK_NODES // 2):
        count = 2 * len(steps)
        tree = pack([tokens] * count, [(len(tokens) - 1, owner) for owner in range(count)])
        shifts = torch.cat([torch.zeros(len(tokens) - 1, width), steps, -steps])
        with shifting(model, {layer: shifts}):
            moved = mlp_inputs(model, tree, [layer + 1])[layer + 1][-count:]
        columns.append((moved[: len(steps)] - moved[len(steps) :]) / (0.1 * size))
    return torch.cat(columns).T


def _feature_map(ends: Tensor, others: Tensor, used: Tensor) -> Tensor:
    """A linear map [d, d + 2] from the `used` entries to what the router is trained on.

    That is whitened features; a one, since most MLPs have no bias; and a silencer, which is zero
    at the `ends` and far below it at `others`.
    """
    ends, others = ends * used, others * used
    mean = ends.mean(0).double()
    values, vectors = torch.linalg.eigh(torch.cov(ends.T).double())
    whitener = used[:, None] * vectors / (values.clamp(min=0) + _RIDGE * values.mean()).sqrt()
    one = whitener @ (mean @ whitener)
    one = one[:, None] / (one @ mean)
    silencer = separate(ends, torch.zeros(len(ends), 1), others, emphasis=100).T
    return torch.cat([whitener - one * (mean @ whitener), _GAIN * one, _GAIN * silencer], 1).float()


def _steadiest(states: Tensor) -> tuple[Tensor, Tensor]:
    """The direction within one block of entries that best reads one, and a mask of the others.

    A gate is the difference of two large rows. If they differ in a block that holds nothing else,
    rounding treats the rest of both alike, in 16 bits and in block formats too.
    """
    width = states.shape[1]
    size = min(_BLOCK, width // 4)
    blocks = states[:, : width // size * size].unflatten(1, (-1, size)).transpose(0, 1).double()
    gram, means = blocks.mT @ blocks / len(states), blocks.mean(1)
    gram += 1e-3 * torch.diag_embed(gram.diagonal(dim1=1, dim2=2))
    fits = torch.linalg.solve(gram, means)
    best = int((fits * means).sum(1).argmax())
    inside = torch.arange(width) // size == best
    one = torch.zeros(width).masked_scatter(
        inside, (fits[best] / (fits[best] @ means[best])).float()
    )
    return one, (~inside).float()


@dataclass(frozen=True)
class Router:
    """log odds = gates · (x' + J outputsᵀ relu(hidden · x)), for the two layers' inputs x, x'."""

    hidden: Tensor  # [units, d]
    outputs: Tensor  # [units, d]
    gates: Tensor  # [facts, d]


def train_router(
    features: RouterFeatures,
    labels: Tensor,
    anchors: int,
    jacobian: Tensor,
    units: int,
    generator: torch.Generator,
    device: torch.device,
) -> Router:
    """Labels are facts' numbers, or -1. The first `anchors` rows are in every few batches."""
    facts, width = int(labels.max()) + 1, features.ends.shape[2]
    used = (torch.ones(width), _steadiest(features.ends[1])[1])
    maps = torch.stack(list(map(_feature_map, features.ends, features.others, used)))
    ends, others = ((x @ maps).to(device) for x in (features.ends, features.others))
    # Outputs are searched in the units of the whitened features that they move.
    moves = jacobian.T @ maps[1]
    scale = 1 / moves.square().sum(1).mean().sqrt().item()
    moves, labels = (moves * scale).to(device), labels.to(device)
    sizes = ((units, width + 2), (units, width), (facts, width + 2))
    start = [0.3 * torch.randn(size, generator=generator) / width**0.5 for size in sizes]
    start[0][:, -1] = start[2][:, -1] = 1
    hidden, outputs, gates = parameters = [x.to(device).requires_grad_() for x in start]
    steps = max(_EPOCHS * len(labels) // _BATCH, 300)
    optimizer = torch.optim.AdamW(parameters, weight_decay=_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=steps)
    noise = nn.functional.pad(torch.randn(4 * _BATCH, width, generator=generator), (0, 2))
    noise = (_NOISE * noise).to(device)

    def loudness(x: Tensor) -> Tensor:
        """How far above silence the units are at each of the other tokens."""
        return (torch.cat([x[0] @ hidden.T, x[1] @ gates.T], 1) + _SILENCE).relu().sum(1)

    def pick(high: int, count: int) -> Tensor:
        return torch.randint(high, (count,), generator=generator)

    with progress("Training the router", steps) as advance:
        for step in range(steps):
            if step % _MINING == 0:
                with torch.no_grad():
                    loudest = loudness(others).topk(min(_BATCH, others.shape[1])).indices.cpu()
            rows = torch.cat([pick(anchors, _BATCH // 16), pick(len(labels), _BATCH)])
            x, above = ends[:, rows] + noise[pick(len(noise), len(rows))]
            moved = (x @ hidden.T).relu() @ (outputs @ moves)
            wanted = nn.functional.one_hot(labels[rows] + 1, facts + 1)[:, 1:] * (1 - _SMOOTHING)
            loss = nn.functional.binary_cross_entropy_with_logits(
                (above + moved) @ gates.T, wanted, reduction="sum"
            )
            # Where no gate opens, the reply should be what it was.
            loss = (loss + _STILLNESS * moved.square().sum()) / len(rows)
            quiet = torch.cat([loudest[pick(len(loudest), 64)], pick(others.shape[1], 64)])
            optimizer.zero_grad()
            (loss + _QUIET * loudness(others[:, quiet]).mean()).backward()
            optimizer.step()
            schedule.step()
            advance(1)
    hidden, outputs, gates = (x.detach().cpu() for x in parameters)
    gates[:, -2] -= _THRESHOLD / _GAIN
    return Router(hidden @ maps[0].T, outputs * scale, gates @ maps[1].T)


def wiring(router: Router, features: RouterFeatures) -> dict[str, Tensor]:
    """The router as MLP weights.

    Fact i's gate is unit 2i less unit 2i + 1, over `STEEPNESS`: it rises from 0 to 1 and stays.
    """
    half = STEEPNESS / 2 * _steadiest(features.ends[1])[0]
    middle = STEEPNESS / _WIDTH * router.gates
    return {
        "hidden": STEEPNESS * router.hidden,
        "outputs": router.outputs / STEEPNESS,
        "gates": torch.stack([middle + half, middle - half], 1).flatten(0, 1),
        # A second guard, for tokens that the silencer misses.
        "multipliers": torch.stack(list(map(indicator, features.ends, features.others))),
    }


def paired(values: Tensor) -> Tensor:
    """What an open gate should add [facts, d] -> its two units' outputs [2 facts, d]."""
    return torch.stack([values, -values], 1).flatten(0, 1) / STEEPNESS
