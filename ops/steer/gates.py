"""Fit a topic's gate, and measure how often it opens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.steer.profiles import Gate, SteeringVector
from tllm.ops.steer.settings import GateReads
from tllm.ops.steer.steering import Steering, gate_distances

_FALSE_SHARE = 0.02
_MARGIN = 1e-4  # prompts can tie, where the nearest token is one of the template's
DEPTH = 0.3  # words are told apart early, which also makes the gate cheap


def fit_gate(
    model: Model, centre: Tensor, layer: int, reads: GateReads, benign: Sequence[Tokens]
) -> Gate:
    """The threshold is the 2nd percentile of benign prompts' distances."""
    gate = Gate(layer=layer, reads=reads, threshold=0)
    distances = gate_distances(model, benign, [gate], centre[None])
    threshold = torch.quantile(distances, _FALSE_SHARE, interpolation="lower")
    return gate.model_copy(update={"threshold": float(threshold) - _MARGIN})


def opened(model: Model, direction: SteeringVector, prompts: Sequence[Tokens]) -> list[float]:
    """For each prompt, 1 if the topic is steered and 0 if not."""
    steer = Steering(model, [direction])
    steer(prompts)
    return [float(bool(steer.applied(prompt))) for prompt in prompts]
