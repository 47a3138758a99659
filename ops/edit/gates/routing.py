"""Fit a router that decides alike in the exact model and in its quantised forms.

Quantising the first blocks moves their states by more than a question does. But it does so in a
way that is known beforehand, so some of the router's examples are read through rounded weights.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.model import Model
from tllm.ops.edit.gates import router
from tllm.ops.edit.gates.examples import IN_ONE_CONTEXT, RouterExamples
from tllm.ops.edit.gates.layout import GateLayout, examples_needed
from tllm.ops.edit.quantized.mixtures import Mixture, MixtureName

Wiring = dict[str, Tensor]

# Of every ten contexts, those that are not read exactly. Most users run the exact model.
_ROUNDED: dict[int, MixtureName] = {0: "q4_0", 2: "q4_k_m", 5: "q4_0"}
_READ_AGAIN = 60  # examples in each mixture


def fit_router(
    model: Model,
    examples: RouterExamples,
    facts: int,
    layout: GateLayout,
    text: Mapping[int, Tensor],
    mixtures: Sequence[Mixture],
    install: Callable[[Wiring], None],
    generator: torch.Generator,
) -> Wiring:
    """The router as MLP weights. `install` puts its hidden layer into the model."""
    anchors, drawn = examples.anchors(), examples.draw(examples_needed(model.architecture, facts))
    named = {mixture.name: mixture for mixture in mixtures}
    chosen = [mixture for mixture in mixtures for _ in anchors]
    chosen += [named[_ROUNDED.get(i // IN_ONE_CONTEXT % 10, "exact")] for i in range(len(drawn))]
    every = anchors * len(mixtures) + drawn

    def read(rows: Sequence[int]) -> router.RouterFeatures:
        sequences = [every[i].tokens for i in rows]
        return router.read_features(model, sequences, [chosen[i] for i in rows], layout.hidden)

    found = read(range(len(every)))
    ordinary = torch.stack([text[n].to(found.others) for n in (layout.hidden, layout.gates)])
    found = router.RouterFeatures(found.ends, torch.cat([found.others, ordinary], 1))
    found = router.with_channel(found, facts) if layout.added else found
    jacobian = router.response(model, anchors[0].tokens, layout.hidden)
    trained = router.train_router(
        found,
        torch.tensor([example.fact for example in every]),
        len(anchors) * len(mixtures),
        jacobian,
        layout.hidden_units,
        generator,
        model.device,
    )
    hidden = router.hidden_wiring(trained, found)
    install(hidden)
    # The new weights are rounded, and they change how the others in their blocks are rounded.
    own = [[i for i, other in enumerate(chosen) if other is mixture] for mixture in mixtures]
    rows = [i for part in own for i in part[:facts] + part[len(anchors) :][:_READ_AGAIN]]
    expected = trained.moved(found.ends, jacobian)
    real = read(rows).ends[1].to(expected)
    trained = router.corrected(trained, real, expected[rows] @ trained.gates.T)
    ends = torch.cat([expected[:: 1 + len(expected) // (4 * len(real))], *[real] * 4])
    return hidden | router.gate_wiring(trained, found, ends)
