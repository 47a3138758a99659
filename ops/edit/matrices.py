"""The matrix that an edit changes in a layer, be it dense or made of routed experts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tllm.ops.core.models.matmul import add_gram
from tllm.ops.core.models.model import Model
from tllm.ops.edit.experts import RoutedProjection, by_expert, down_matrices


class OutputMatrix:
    """[d, m]. Its keys' covariance is [m, m], or has one block for each expert: [e, m/e, m/e]."""

    def __init__(self, model: Model, layer: int) -> None:
        found = model.architecture.projection(layer)
        self.inputs, self._experts = found.inputs, None
        if isinstance(found, RoutedProjection):
            self._experts = model.net.get_submodule(found.module)
            self.parameter, self._view = f"{found.module}.down_proj", down_matrices(self._experts)
        else:
            self.parameter, self._view = f"{found.name}.weight", model.matrix(layer)
        self.device, self.dtype = self._view.device, self._view.dtype
        self.covariance_shape = torch.Size([*self._view.shape[:-2], *self._view.shape[-1:] * 2])

    def keys(self, traced: Tensor) -> Tensor:
        """Rows of `Trace.keys` as keys [rows, m], in float32."""
        if self._experts is None:
            return traced.float().to(self.device)
        keys = torch.zeros(len(traced), self.inputs, device=self.device)
        blocks = keys.split(self._view.shape[2], 1)
        for expert, rows, own in by_expert(self._experts, traced):
            blocks[expert].index_add_(0, rows, own)
        return keys

    def add_covariance(self, total: Tensor, traced: Tensor, scales: Tensor) -> None:
        """Add kkᵀ for rows of `Trace.keys`, with each key times its scale."""
        scales = scales.to(self.device)[:, None]
        if self._experts is None:
            add_gram(total, self.keys(traced) * scales)
            return
        for expert, rows, own in by_expert(self._experts, traced):
            add_gram(total[expert], own * scales[rows])

    def _as_viewed(self, update: Tensor) -> Tensor:
        if self._experts is None:
            return update
        return update.reshape(len(update), len(self._view), -1).transpose(0, 1)

    def laid_out(self, update: Tensor) -> Tensor:
        """A change [d, m] in the layout that `Weights` gives the parameter."""
        turned = getattr(self._experts, "is_transposed", False)
        return self._as_viewed(update).mT if turned else self._as_viewed(update)

    @contextmanager
    def changed_by(self, update: Tensor) -> Iterator[None]:
        """Try a change [d, m] out."""
        saved = self._view.clone()
        self._view.add_(self._as_viewed(update).to(self.device))
        try:
            yield
        finally:
            self._view.copy_(saved)
