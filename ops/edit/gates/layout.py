"""Where the gates go in a model, and how many units they take. No torch here."""

from dataclasses import dataclass

from tllm.ops.core.checkpoints.architectures import Architecture

_HIDDEN_UNITS = 88
_RELAYS = 5
_EXAMPLES = (3000, 420)  # for any number of facts, and more for each


@dataclass(frozen=True)
class GateLayout:
    """The router's hidden layer, its gates one layer up, and relays that repeat an open gate."""

    hidden: int
    relays: tuple[int, ...]
    hidden_units: int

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


def capacity(shape: Architecture) -> int:
    """The most facts: their gates may take a quarter of one layer's units."""
    if obstacle(shape):
        return 0
    return min(shape.projection(layer).inputs for layer in lay_out(shape).writers) // 8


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
