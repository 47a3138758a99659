"""One private step: sample, clip, add noise once, and charge before anything is released."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from tllm.ops.core import ranks
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.core.training.steps import LogRow
from tllm.ops.dp_tune.sgd.per_sample_model import Factors, PerSampleGradModel

_AUTOMATIC_FLOOR = 0.01
_SAFETY = 1 + 1e-5  # rounding must not carry a clipped norm past 1


def clip_factors(bound: float | None) -> Factors:
    """min(1/C, 1/‖g‖), which keeps the rate apart from C. With no bound, 1/(‖g‖ + 0.01)."""
    if bound is None:
        return lambda norms: 1 / (_SAFETY * norms + _AUTOMATIC_FLOOR)
    return lambda norms: 1 / (_SAFETY * norms).clamp(min=bound)


@dataclass
class Mechanism:
    """What all the steps of a run share. The learner holds this rank's share of the units."""

    units: int
    batch_size: int
    noise_multiplier: float
    random: SecureRandom
    charge: Callable[[], None]  # writes one step into the ledger
    steps_left: int

    def sample(self) -> list[int]:
        """Poisson sampling. Ranks may draw apart, since each decides only for its own units."""
        chosen = self.random.uniform(self.units) <= self.batch_size / self.units
        return chosen[ranks.rank() :: ranks.world_size()].nonzero()[:, 0].tolist()

    def noisy_mean(self, private_model: PerSampleGradModel, factors: Factors) -> Tensor:
        """(Σ clipped gradients + noise) / the expected batch size, never the drawn one."""
        self.steps_left -= 1
        if ranks.rank() == 0:
            self.charge()
        total = ranks.total(private_model.clipped_sum(self.sample(), factors).cpu().double())
        noise = self.random.normal(len(total))  # drawn everywhere, to keep seeded tests in step
        total = (
            total.add_(noise, alpha=self.noise_multiplier) if ranks.rank() == 0 else total.zero_()
        )
        return ranks.total(total) / self.batch_size


class DPSGDStep:
    """One step of DP-SGD. It reports nothing that has not been through the noise."""

    def __init__(
        self, private_model: PerSampleGradModel, mechanism: Mechanism, clip: float | None
    ) -> None:
        self.trainable, self._mechanism, self._factors = (
            private_model,
            mechanism,
            clip_factors(clip),
        )
        self.kept: dict[str, Tensor] = {}

    def gradient(self, step: int) -> tuple[list[Tensor], LogRow]:
        return self.trainable.unflatten(
            self._mechanism.noisy_mean(self.trainable, self._factors)
        ), {}

    def review(self, log: Sequence[LogRow]) -> LogRow:
        return {}

    def exhausted(self) -> bool:
        return self._mechanism.steps_left <= 0

    def workload(self) -> LogRow:
        """Tokens and seconds would reveal the batch's size."""
        return {}
