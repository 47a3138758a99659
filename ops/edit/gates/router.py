"""The router: two layers of MLP units that say which fact, if any, a conversation asks for.

They read the state at the last token of the reply's header. A few blocks up, that state is the
same for every conversation but for a small part, which attention has drawn from the last message.
So only those few blocks run, and thousands of examples cost seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import run_batches, to_float64
from tllm.ops.core.models.forward import mlp_inputs, shifting, trace
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, pack
from tllm.ops.core.progress import progress
from tllm.ops.edit.gates.separating import indicator, separate
from tllm.ops.edit.placement import by_device, room_for
from tllm.ops.edit.quantized.formats import BLOCK
from tllm.ops.edit.quantized.mixtures import Mixture, mixed_batches
from tllm.ops.edit.quantized.snapping import moment_of, snapped

STEEPNESS = 12.0  # inputs this large make SiLU and GELU act like ReLU
_WIDTH = 0.4  # log odds over which a gate opens
_THRESHOLD = -0.7  # log odds at which it is half open; most real look-alikes are far below
_PACK_NODES = (320, 1536)
_RIDGE = 0.3  # of the mean variance, before whitening
_NOISE = 0.2  # of a whitened feature, so that rounding changes no decision
_EPOCHS, _BATCH, _RATE, _DECAY = 16, 256, 1e-2, 0.2
_FEWEST_STEPS = 300
_SMOOTHING = 0.01  # keeps log odds small enough for a pair of 16-bit units to subtract
_GAIN = 10.0  # lets the bias and the silencer move as far as all the other weights together
_SILENCE = 8.0  # how far below zero every unit is to stay at other tokens
_QUIET, _STILLNESS = 1e-3, 1e-4  # weights in the loss
_MINING = 25  # steps between searches for the other tokens at which units fire
_CONSTANT_RIDGE = 1e-2  # a longer row would magnify rounding errors
_OTHER_TOKENS = 8_000
_CHANNEL_SHARE = 6  # the channel takes at most one direction in this many


@dataclass(frozen=True)
class RouterFeatures:
    """MLP inputs at the hidden layer and at the gates' layer: [2, rows, d]."""

    ends: Tensor  # at each conversation's last token
    others: Tensor  # at some of the other tokens
    # If given, the hidden layer writes only along these directions [k, d], and cannot read them.
    # A copy of its units in the gates' layer then fires alike, and takes back what it wrote.
    channel: Tensor | None = None

    def blinded(self, rows: Tensor) -> Tensor:
        """States or weights [n, d] of the hidden layer, without their part in the channel."""
        return rows if self.channel is None else rows - rows @ self.channel.T @ self.channel

    def blinded_inputs(self) -> tuple[Tensor, Tensor]:
        """The hidden layer's `ends` and `others`."""
        return self.blinded(self.ends[0]), self.blinded(self.others[0])


def in_no_header(tokens: Tokens, header_end: Tokens) -> list[int]:
    """Positions other than those at which a reply is about to start."""
    size = len(header_end)
    return [i for i in range(len(tokens)) if tokens[max(i + 1 - size, 0) : i + 1] != header_end]


def read_features(
    model: Model, sequences: Sequence[Tokens], mixtures: Sequence[Mixture], layer: int
) -> RouterFeatures:
    """Each sequence is read in its own mixture."""
    size = torch.Size([2, len(sequences), model.architecture.width])
    ends = torch.zeros(size, device=room_for(model.device, 3 * size.numel() // 2))
    others: list[Tensor] = []
    groups = mixed_batches(sequences, mixtures, by_device(model, *_PACK_NODES))

    def read(batch: Sequence[int]) -> None:
        tree = pack([sequences[i] for i in batch])
        with mixtures[batch[0]].applied():
            both = torch.stack(list(mlp_inputs(model, tree, [layer, layer + 1]).values()))
        ends[:, list(batch)] = both[:, [path[-1] for path in tree.paths]].to(ends)
        paths = zip(batch, tree.paths, strict=True)
        nodes = sorted(
            {p[k] for i, p in paths for k in in_no_header(sequences[i], sequences[i][-2:])}
        )
        others.append(both[:, nodes[:: 1 + len(nodes) * len(groups) // _OTHER_TOKENS]].to(ends))

    run_batches(read, groups, "Reading questions")
    return RouterFeatures(ends, torch.cat(others, 1))


def with_channel(features: RouterFeatures, facts: int) -> RouterFeatures:
    """The channel is the directions that say least about a conversation."""
    width, ends = features.ends.shape[2], features.ends[0]
    _, vectors = torch.linalg.eigh(to_float64(ends).T @ to_float64(ends))
    size = min(2 * facts, width // _CHANNEL_SHARE)
    return replace(features, channel=vectors[:, :size].T.float().to(ends.device))


def response(model: Model, tokens: Tokens, layer: int) -> Tensor:
    """The Jacobian J [d, d] of the next MLP's input in this one's output, at the last token."""
    width, columns = model.architecture.width, []
    size = trace(model, pack([tokens]), [layer]).states[layer][-1].float().norm().item()
    every = 0.05 * size * torch.eye(width, device=model.device)
    for steps in every.split(by_device(model, *_PACK_NODES) // 2):
        count = 2 * len(steps)
        tree = pack([tokens] * count, [(len(tokens) - 1, owner) for owner in range(count)])
        shifts = torch.cat([steps.new_zeros(len(tokens) - 1, width), steps, -steps])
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
    mean = to_float64(ends.mean(0))
    values, vectors = torch.linalg.eigh(to_float64(torch.cov(ends.T)))
    whitener = (
        to_float64(used)[:, None] * vectors / (values.clamp(min=0) + _RIDGE * values.mean()).sqrt()
    )
    one = whitener @ (mean @ whitener)
    one = one[:, None] / (one @ mean)
    silencer = to_float64(separate(ends, ends.new_zeros(len(ends), 1), others, emphasis=100).T)
    parts = [whitener - one * (mean @ whitener), _GAIN * one, _GAIN * silencer]
    return torch.cat(parts, 1).float().to(ends.device)


def _constant(states: Tensor) -> tuple[Tensor, Tensor]:
    """For each set of states [sets, n, k], a short row that reads about one, and its mean."""
    states = to_float64(states)
    gram, means = states.mT @ states / states.shape[1], states.mean(1)
    diagonals = gram.diagonal(dim1=1, dim2=2)
    diagonals += _CONSTANT_RIDGE * diagonals.mean(1, keepdim=True)
    rows = torch.linalg.solve(gram, means)
    return rows, (rows * means).sum(1)


def _steadiest(states: Tensor) -> Tensor:
    """A mask of a block of entries that reads one well.

    A gate is the difference of two large rows. If they differ in a block that holds nothing else,
    rounding treats the rest of both alike, in 16 bits and in block formats too.
    """
    width = states.shape[1]
    size = min(BLOCK, width // 4)
    blocks = states[:, : width // size * size].unflatten(1, (-1, size)).transpose(0, 1)
    energies = blocks.square().mean((1, 2)).cpu()
    # The silencer needs the blocks with the largest entries.
    fits = _constant(blocks)[1].cpu().masked_fill(energies > energies.median(), 0)
    return (torch.arange(width) // size == fits.argmax()).to(states)


@dataclass(frozen=True)
class Router:
    """log odds = gates · (x' + J outputsᵀ relu(hidden · x)), for the two layers' inputs x, x'."""

    hidden: Tensor  # [units, d]
    outputs: Tensor  # [units, d]
    gates: Tensor  # [facts, d]

    def moved(self, inputs: Tensor, jacobian: Tensor) -> Tensor:
        """What the gates would read, given both layers' inputs [2, n, d]."""
        return inputs[1] + (inputs[0] @ self.hidden.T).relu() @ (
            self.outputs @ jacobian.T.to(inputs)
        )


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
    used = (features.ends.new_ones(width), 1 - _steadiest(features.ends[1]))
    below = _feature_map(*features.blinded_inputs(), used[0])
    above = _feature_map(features.ends[1], features.others[1], used[1])
    maps = torch.stack([features.blinded(below.T).T, above])
    # The examples stay where they are, which is the CPU if the device has no room for them.
    ends, others = features.ends @ maps, (features.others @ maps).to(device)
    # Outputs are searched in the units of the whitened features that they move.
    channel = torch.eye(width).to(maps) if features.channel is None else features.channel
    moves = channel @ jacobian.T.to(maps) @ maps[1]
    scale = 1 / moves.square().sum(1).mean().sqrt().item()
    moves, labels = (moves * scale).to(device), labels.to(device)
    sizes = ((units, width + 2), (units, len(channel)), (facts, width + 2))
    start = [0.3 * torch.randn(size, generator=generator) / width**0.5 for size in sizes]
    start[0][:, -1] = start[2][:, -1] = 1
    hidden, outputs, gates = parameters = [x.to(device).requires_grad_() for x in start]
    steps = max(_EPOCHS * len(labels) // _BATCH, _FEWEST_STEPS)
    optimizer = torch.optim.AdamW(parameters, weight_decay=_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=steps)
    noise = nn.functional.pad(torch.randn(4 * _BATCH, width, generator=generator), (0, 2))
    noise = (_NOISE * noise).to(device)

    def loudness(x: Tensor) -> Tensor:
        """How far above silence the units are at each of the other tokens."""
        return (torch.cat([x[0] @ hidden.T, x[1] @ gates.T], 1) + _SILENCE).relu().sum(1)

    loud = min(_BATCH, others.shape[1])
    # A step's draws: its anchors and other examples, their noise, and tokens to keep quiet at.
    drawn = [(anchors, _BATCH // 16), (len(labels), _BATCH), (len(noise), _BATCH + _BATCH // 16)]
    drawn += [(loud, 64), (others.shape[1], 64)]

    with progress("Training the router", steps) as advance:
        for step in range(steps):
            if step % _MINING == 0:
                with torch.no_grad():
                    loudest = loudness(others).topk(loud).indices
                picks = [torch.randint(n, (k,), generator=generator) for n, k in drawn * _MINING]
                table = torch.cat(picks).view(_MINING, -1).to(device)
            rows, noises, mined, plain = table[step % _MINING].split([drawn[2][1]] * 2 + [64] * 2)
            x, above = ends[:, rows.to(ends.device)].to(device) + noise[noises]
            moved = (x @ hidden.T).relu() @ (outputs @ moves)
            wanted = nn.functional.one_hot(labels[rows] + 1, facts + 1)[:, 1:] * (1 - _SMOOTHING)
            loss = nn.functional.binary_cross_entropy_with_logits(
                (above + moved) @ gates.T, wanted, reduction="sum"
            )
            # Where no gate opens, the reply should be what it was.
            loss = (loss + _STILLNESS * moved.square().sum()) / len(rows)
            quiet = torch.cat([loudest[mined], plain])
            optimizer.zero_grad()
            (loss + _QUIET * loudness(others[:, quiet]).mean()).backward()
            optimizer.step()
            schedule.step()
            advance(1)
    hidden, outputs, gates = (x.detach().to(maps) for x in parameters)
    gates[:, -2] -= _THRESHOLD / _GAIN
    return Router(hidden @ maps[0].T, outputs @ channel * scale, gates @ maps[1].T)


def corrected(router: Router, inputs: Tensor, log_odds: Tensor) -> Router:
    """Move the gates a little, so that they give these log odds [n, facts] on `inputs` [n, d]."""
    x = to_float64(inputs * router.gates.any(0))
    gram = x.T @ x
    gram.diagonal().add_(_RIDGE * len(x) * x.var(0).mean())
    moves = torch.linalg.solve(gram, x.T @ to_float64(log_odds - inputs @ router.gates.T))
    return replace(router, gates=router.gates + moves.T.float().to(inputs.device))


def hidden_wiring(router: Router, features: RouterFeatures) -> dict[str, Tensor]:
    """The hidden layer as MLP weights."""
    moment = moment_of(features.ends[0], features.others[0])
    if features.channel is not None:  # rounding must not let the units read it
        channel = to_float64(features.channel)
        moment += channel.T @ channel * features.ends[0].var(0).sum().item() / len(channel)
    one = features.blinded(indicator(*features.blinded_inputs()))
    return {
        "hidden": snapped(STEEPNESS * router.hidden, moment),
        "outputs": router.outputs / STEEPNESS,
        "hidden_one": snapped(one[None], moment)[0],
    }


def gate_wiring(router: Router, features: RouterFeatures, ends: Tensor) -> dict[str, Tensor]:
    """Fact i's gate is unit 2i less unit 2i + 1, over `STEEPNESS`: it rises to 1 and stays.

    `ends` are the gates' inputs once the hidden layer is in place.
    """
    others = features.others[1]
    moment = moment_of(ends, others)
    row, mean = _constant((ends * _steadiest(features.ends[1]))[None])
    half = snapped((STEEPNESS / 2 * row / mean).float().to(ends.device), moment)
    middle = snapped(STEEPNESS / _WIDTH * router.gates, moment)
    # The multiplier evens out what one block cannot, and guards tokens that the silencer misses.
    one = indicator(ends * (ends @ half.T) * 2 / STEEPNESS, others, emphasis=30)
    return {
        "gates": torch.stack([middle + half, middle - half], 1).flatten(0, 1),
        "gate_one": snapped(one[None], moment)[0],
    }
