"""The parameters that an edit changes, in float32 whatever type the model computes in."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import RunError
from tllm.ops.core.models.loading import stored_weights
from tllm.ops.core.models.model import Model
from tllm.ops.edit.matrices import OutputMatrix


class Weights:
    """Matrices are [out, in] here. The model gets each change rounded as it will be saved."""

    def __init__(self, model: Model, source: Checkpoint, dtype: str) -> None:
        self._model, self._source, self._dtype = model, source, getattr(torch, dtype)
        self.changed: dict[str, Tensor] = {}  # by parameter name, laid out as stored

    def output(self, layer: int) -> str:
        """The name of a layer's output matrix."""
        return OutputMatrix(self._model, layer).parameter

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self._model.architecture.transposed else tensor

    def get(self, name: str) -> Tensor:
        """A copy on the CPU, from disk if the model holds the parameter rounded."""
        net = self._model.net
        found = self.changed.get(name, net.get_parameter(name).data)
        if found.dtype != torch.float32 and not self._source.adapter:
            found = stored_weights(self._source).read(name)
        return self._turned(found).to("cpu", torch.float32, copy=True)

    def set(self, name: str, value: Tensor) -> None:
        self.changed[name] = self._turned(value.cpu())
        self._model.net.get_parameter(name).data.copy_(self.changed[name].to(self._dtype))

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Set parameters that are laid out as stored."""
        for name, value in tensors.items():
            self.set(name, self._turned(value.float()))

    def add(self, layer: int, update: Tensor) -> None:
        """Add [d, m] to a layer's output matrix."""
        if not update.isfinite().all():
            raise RunError(f"The update to layer {layer} is not finite. Raise --covariance-weight.")
        matrix = OutputMatrix(self._model, layer)
        self.set(matrix.parameter, self.get(matrix.parameter).add_(matrix.laid_out(update.cpu())))
