"""Where the gates go in a model, and how many units they take. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError

ROLE = "gates"  # of the added blocks that hold them
_HIDDEN_UNITS = 88
_ADDED_HIDDEN_UNITS = 256
_RELAYS = 5
_EXAMPLES = (3500, 480)  # for any number of facts, and more for each


@dataclass(frozen=True)
class GateLayout:
    """The router's hidden layer, its gates one layer up, and relays that repeat an open gate."""

    hidden: int
    relays: tuple[int, ...]
    hidden_units: int
    added: bool = False  # whether the layers are added blocks, whose units are all free

    @property
    def gates(self) -> int:
        return self.hidden + 1

    @property
    def writers(self) -> tuple[int, ...]:
        """The layers that add a fact's vectors."""
        return (self.gates, *self.relays)

    def units(self, facts: int) -> dict[int, int]:
        """How many each layer gives up."""
        relayed = dict.fromkeys(self.relays, facts)
        return {self.hidden: self.hidden_units, self.gates: 2 * facts} | relayed


def obstacle(shape: Architecture) -> str | None:
    """Why the model cannot take gates, if it cannot."""
    if shape.depth <= 2:
        return "it has too few layers"
    projections = [shape.projections[layer] for layer in lay_out(shape).units(0)]
    # With no multipliers, nothing would stop a gate from opening on rare tokens.
    if not all(found and found.gated_inputs for found in projections):
        return "its layers do not each have a plain gated MLP, such as SwiGLU, for every token"
    if not shape.additive:  # a norm caps what a gate can write
        return "its MLPs' output is normalised or scaled"
    return None


def capacity(shape: Architecture, *, added: bool) -> int:
    """The most facts. Of a layer of the model's own, their gates may take a quarter."""
    if obstacle(shape):
        return 0
    units = min(shape.projection(layer).inputs for layer in lay_out(shape).units(0))
    return capacity_of_added(units) if added else units // 8


def capacity_of_added(units: int) -> int:
    """The gates' block has two units for each fact, and a copy of the router's hidden units."""
    return (units - _hidden_in_added(units)) // 2


def _hidden_in_added(units: int) -> int:
    return min(_ADDED_HIDDEN_UNITS, units // 4)


def examples_needed(shape: Architecture, facts: int) -> int:
    """A narrow model's state holds too little for many examples to help."""
    return round((_EXAMPLES[0] + _EXAMPLES[1] * facts) * min(1, shape.width / 512))


def lay_out(shape: Architecture) -> GateLayout:
    hidden = shape.depth // 8
    # The middle layers miss a unit least.
    lowest, highest = (max(hidden + 2, tenths * shape.depth // 10) for tenths in (3, 8))
    highest -= shape.depth > 10
    relays = {lowest + round(i * (highest - lowest) / (_RELAYS - 1)) for i in range(_RELAYS)}
    units = found.inputs // 4 if (found := shape.projections[hidden]) else 0
    return GateLayout(hidden, tuple(sorted(relays)), min(_HIDDEN_UNITS, units))


def blocks_needed(shape: Architecture) -> list[int]:
    """The layers of a model with no added blocks that the gates' blocks follow."""
    layout = lay_out(shape)
    return [layout.hidden, layout.hidden, *layout.relays]


def in_blocks(shape: Architecture, layers: Sequence[int]) -> GateLayout:
    """The layout in added blocks, which the lineage lists."""
    if len(layers) < 3 or layers[1] != layers[0] + 1 or sorted(layers) != list(layers):
        raise InputError("The model's 'added_blocks' cannot hold gates. Restore its tllm.json.")
    units = _hidden_in_added(shape.projection(layers[0]).inputs)
    return GateLayout(layers[0], tuple(layers[2:]), units, added=True)
