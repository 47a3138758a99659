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


def capacity(shape: Architecture) -> int:
    """The most facts: their gates may take a quarter of one layer's units.

    An MLP with no multipliers gets none: nothing would stop them from opening on rare tokens.
    Nor does one that is followed by a norm, which caps what a gate can write.
    """
    gated = all(p and p.kind == "mlp" and p.gated_inputs for p in shape.projections)
    suited = shape.depth > 2 and shape.additive and gated
    return shape.mlp_width // 8 if suited else 0


def examples_needed(shape: Architecture, facts: int) -> int:
    """A narrow model's state holds too little for many examples to help."""
    return round((_EXAMPLES[0] + _EXAMPLES[1] * facts) * min(1, shape.width / 512))


def lay_out(shape: Architecture) -> GateLayout:
    hidden = shape.depth // 8
    # The middle layers miss a unit least.
    lowest, highest = (max(hidden + 2, tenths * shape.depth // 10) for tenths in (3, 8))
    highest -= shape.depth > 10
    relays = {lowest + round(i * (highest - lowest) / (_RELAYS - 1)) for i in range(_RELAYS)}
    return GateLayout(hidden, tuple(sorted(relays)), min(_HIDDEN_UNITS, shape.mlp_width // 4))
