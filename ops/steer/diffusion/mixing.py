"""DeRaDiff's step, as a denoiser that any stock pipeline can call.

A step's mean is linear in the prediction, and so is guidance. So predictions are mixed, and the
scheduler takes one step, with one draw of noise, and clips once if it clips.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.devices import to_float64

LEARNED = ("learned", "learned_range")


def gaussian_product(weights: Tensor, log_variances: Tensor) -> tuple[Tensor, Tensor]:
    """For a product of Gaussians to these powers: each one's share of the mean, and log σ².

    The first axis runs over the models.
    """
    least = log_variances.amin(0)
    precisions = weights * (least - log_variances).exp()
    total = precisions.sum(0)
    if not (total > 0).all():
        raise InputError(
            "At this --strength the models' learned variances have no valid mixture: 1/σ² is not "
            "above 0. Keep strengths at 0 or more, and their sum at 1 or less."
        )
    return precisions / total, least - total.log()


def _with_variances(
    weights: Tensor, outputs: Tensor, scheduler: Any, timestep: Tensor, guided: bool
) -> Tensor:
    predictions, variances = to_float64(outputs).chunk(2, 2)
    weights = weights.to(variances.device)
    if guided:  # pipelines take the variance from the prompted half of the batch
        variances = variances.chunk(2, 1)[1].repeat(1, 2, *[1] * (outputs.dim() - 2))
    if scheduler.config.variance_type == "learned":
        shares, logs = gaussian_product(weights, variances.clamp(min=1e-30).log())
        variance = logs.exp()
    else:  # the output runs from -1 to 1 between two log-variances
        low, high = (float(scheduler._get_variance(timestep, end)) for end in (-1.0, 1.0))
        slope = (high - low) / 2 or 1e-12
        shares, logs = gaussian_product(weights, variances * slope)
        variance = logs / slope
    return (
        torch.cat([(shares * predictions).sum(0), variance], 1).to(outputs.dtype).to(outputs.device)
    )


@dataclass(frozen=True)
class MixedDenoiser:
    """Stands in for the reference's `forward`. A model of no weight is not run."""

    forwards: Sequence[Callable[..., Any]]  # the reference's, and then the anchors'
    strengths: Sequence[float]
    scheduler: Any
    guided: bool = False

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        pairs = zip((1 - sum(self.strengths), *self.strengths), self.forwards, strict=True)
        found = [(weight, forward(*arguments, **named)) for weight, forward in pairs if weight]
        first = found[0][1]
        if len(found) == 1:
            return first
        outputs = torch.stack([output[0] for _, output in found])
        weights = outputs.new_tensor([weight for weight, _ in found]).view(
            -1, *[1] * first[0].dim()
        )
        if self.scheduler.config.get("variance_type") in LEARNED:
            timestep = torch.as_tensor(named["timestep"] if "timestep" in named else arguments[1])
            step = timestep.flatten()[0].cpu()
            mixed = _with_variances(weights, outputs, self.scheduler, step, self.guided)
        else:
            mixed = (weights * outputs).sum(0)
        return (mixed,) if isinstance(first, tuple) else type(first)(mixed)
