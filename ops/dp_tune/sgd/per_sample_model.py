"""What private training needs of a model: each unit's own gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tllm.ops.dp_tune.data import Unit

Factors = Callable[[Tensor], Tensor]  # each gradient's norm -> what it is multiplied by


class PerSampleGradModel(ABC):
    """Holds some units. A unit's gradient is the mean of its records' own."""

    sharded = False
    weights: list[Tensor]  # changed in place

    @abstractmethod
    def load(self, units: Sequence[Unit]) -> None:
        """Hold these units, in place of any others."""

    @abstractmethod
    def gradients(self, units: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Each of these units once, a few at a time: which, and their gradients [units, size]."""

    @abstractmethod
    def score(self, units: Sequence[Unit]) -> float:
        """Loss on public rows, or the error rate: lower is better."""

    @abstractmethod
    def save(self, folder: Path) -> float:
        """Write the result. Returns the share of the update that its number type keeps."""

    @abstractmethod
    def default_rate(self, steps: int) -> float: ...

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    def norm(self, vector: Sequence[Tensor]) -> float:
        return float(torch.stack([part.norm().cpu() for part in vector]).norm())

    def clipped_sum(self, units: Sequence[int], factors: Factors) -> Tensor:
        """[size]. A gradient that is not finite counts as zero: failing would reveal its unit."""
        total = self.weights[0].new_zeros(self.size)
        for _, gradients in self.gradients(units):
            norms = row_norms(gradients)
            sound = norms.isfinite()
            total += factors(norms[sound]) @ (gradients if sound.all() else gradients[sound])
        return total

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([weight.numel() for weight in self.weights])
        return [p.view_as(w).to(w).contiguous() for p, w in zip(parts, self.weights, strict=True)]


def row_norms(rows: Tensor) -> Tensor:
    """By pieces: one float32 sum over millions of squares would fall short, and clip too little."""
    pieces = [torch.linalg.vector_norm(piece, dim=1) for piece in rows.split(2**14, 1)]
    norms: Tensor = torch.linalg.vector_norm(torch.stack(pieces, 1), dim=1)
    return norms
