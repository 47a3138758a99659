"""Taking over MLP units: free those that the model needs least, then give them new weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.model import Model
from tllm.ops.edit.placement import in_float64
from tllm.ops.edit.quantized.formats import BLOCK
from tllm.ops.edit.weights import Weights

_PAIR_BLOCK = BLOCK // 2  # the fewest weights that share a scale
_COLUMN_SIZE = 1.4  # of the model's own
_LEAST_GAIN = 2.0**-8  # or the multipliers' 16-bit scales would underflow


def _cheapest_partners(costs: Tensor, group: Tensor) -> Tensor:
    least = torch.full_like(costs, torch.inf)
    for distance in range(1, min(_PAIR_BLOCK, len(costs))):
        for shift in (distance, -distance):
            least = least.minimum(costs.roll(shift).where(group.roll(shift) == group, torch.inf))
    return least


def _in_pairs(indices: Sequence[int]) -> tuple[list[int], list[int]]:
    """Units two by two from one block, and those left over."""
    pairs, waiting = [], dict[int, int]()
    for index in indices:
        if index // _PAIR_BLOCK in waiting:
            pairs += [waiting.pop(index // _PAIR_BLOCK), index]
        else:
            waiting[index // _PAIR_BLOCK] = index
    return pairs, list(waiting.values())


@in_float64
def least_needed(
    matrix: Tensor, covariance: Tensor, count: int, groups: Sequence[int] | None = None
) -> tuple[list[int], Tensor]:
    """Optimal Brain Surgeon on the columns of `matrix` [d, m], whose inputs have this covariance.

    Gives the columns in the order removed, and the matrix whose other columns stand in for them.
    With a group for each column, in rising order, they go in pairs that each lie in one group.
    """
    group = None if groups is None else torch.tensor(groups, device=matrix.device)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    # Indices stay on the device, so that the loop never waits for it.
    removed = torch.zeros(count, dtype=torch.long, device=matrix.device)
    for done in range(count):
        costs = matrix.square().sum(0) / inverse.diagonal()
        costs.index_fill_(0, removed[:done], torch.inf)
        if group is not None and done % 2:
            costs.masked_fill_(group != group.index_select(0, removed[done - 1 : done]), torch.inf)
        elif group is not None:
            costs += _cheapest_partners(costs, group)
        removed[done : done + 1] = unit = costs.argmin()[None]
        row = inverse.index_select(0, unit)[0]
        row = row / row.index_select(0, unit)
        matrix.addr_(matrix.index_select(1, unit)[:, 0], row, alpha=-1)
        inverse.addr_(inverse.index_select(1, unit)[:, 0], row, alpha=-1)
    return removed.tolist(), matrix.index_fill_(1, removed, 0)


class Units:
    """Some units of one layer's MLP."""

    def __init__(self, model: Model, weights: Weights, layer: int, indices: Sequence[int]) -> None:
        self._model, self._weights = model, weights
        self.layer, self.indices = layer, list(indices)

    def clear(self) -> None:
        nothing = torch.zeros(len(self.indices), self._model.architecture.width)
        self.read(nothing, nothing)
        self.write(nothing)

    def take(self, count: int, covariance: Tensor, *, paired: bool = False) -> None:
        """Grow to `count` units. Those held already are clear, so they stand in for nothing.

        If `paired`, units 2i and 2i + 1 share a block, where equal weights are rounded alike.
        """
        usable, spare = _in_pairs(self.indices) if paired else (self.indices, [])
        if count > len(usable):
            name = self._weights.output(self.layer)
            matrix = self._weights.get(name)
            working = torch.tensor(sorted(set(range(matrix.shape[1])) - set(self.indices)))
            removed, pruned = least_needed(
                matrix[:, working].to(self._model.matrix(self.layer).device),
                covariance[working][:, working],
                count - len(usable),
                (working // _PAIR_BLOCK).tolist() if paired else None,
            )
            matrix[:, working] = pruned.cpu()
            self._weights.set(name, matrix)
            self.indices = usable + working[removed].tolist() + spare
            self.clear()
        else:
            self.indices = usable + spare

    def first(self, count: int) -> "Units":
        return Units(self._model, self._weights, self.layer, self.indices[:count])

    def read(self, gates: Tensor, multipliers: Tensor) -> None:
        """Each unit becomes act(gate · x) times (multiplier · x)."""
        shape, parts = self._model.architecture, iter((gates, multipliers))
        for module in shape.mlp_inputs(self.layer):
            matrix = self._weights.get(f"{module}.weight")
            starts = range(0, len(matrix), shape.projection(self.layer).inputs)
            for start in starts:
                matrix[[start + i for i in self.indices]] = next(parts).cpu()
            self._weights.set(f"{module}.weight", matrix)
            if self._model.net.get_submodule(module).bias is not None:
                bias = self._weights.get(f"{module}.bias")
                bias[[start + i for start in starts for i in self.indices]] = 0
                self._weights.set(f"{module}.bias", bias)

    def inputs(self) -> tuple[Tensor, ...]:
        """What `read` was given."""
        names = self._model.architecture.mlp_inputs(self.layer)
        rows = torch.cat([self._weights.get(f"{module}.weight") for module in names])
        return tuple(half[self.indices] for half in rows.chunk(2))

    def outputs(self) -> Tensor:
        """What `write` was given."""
        return self._weights.get(self._weights.output(self.layer))[:, self.indices].T

    def gains(self, values: Tensor) -> Tensor:
        """Powers of two [units, 1] to divide `values` by, and to scale the multipliers by.

        A column shares its blocks with the model's own. If much smaller it would be rounded to
        zero, and if much larger they would be.
        """
        own = self._weights.get(self._weights.output(self.layer))
        own[:, self.indices] = 0
        sizes = values.cpu().square().mean(1, keepdim=True) / own.square().mean()
        return (sizes.sqrt() / _COLUMN_SIZE).log2().round().exp2().clamp(min=_LEAST_GAIN)

    def write(self, values: Tensor) -> None:
        """What each unit adds to the MLP's output for an activation of one: [units, d]."""
        name = self._weights.output(self.layer)
        matrix = self._weights.get(name)
        matrix[:, self.indices] = values.T.cpu()
        self._weights.set(name, matrix)
