"""The weights before the first locate-then-edit step, so that a later one can start from them.

Successive writes do far more harm than one write of the same facts. These tensors would give the
model's old answers away, so they stay in the cache and the lineage only names them.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.storage import cache

if TYPE_CHECKING:
    from torch import Tensor

    from tllm.ops.core.models.model import Model


class Snapshot(BaseModel, frozen=True, defer_build=True):
    """A step's `snapshot` setting."""

    weights: str  # their hash
    gate_units: dict[int, list[int]] = {}  # those that they had
    parameters: list[str] = []  # that have changed since
    flags: list[str] = []  # whose values the edits since relied on, and did not store
    amended: int = 0  # facts changed on top of the last write from these weights

    def _path(self, parameter: str) -> Path:
        name = cache.digest(self.weights, parameter)
        return cache.cache_folder() / "snapshots" / f"{name}.safetensors"

    @property
    def is_cached(self) -> bool:
        return all(self._path(name).exists() for name in self.parameters)

    def tensors(self) -> "dict[str, Tensor] | None":
        """By parameter name. None if one is missing or damaged."""
        found = {name: cache.recall(self._path(name)) for name in self.parameters}
        return {n: t["value"] for n, t in found.items() if t} if all(found.values()) else None

    def extended(self, source: Checkpoint, changing: Iterable[str]) -> "Snapshot":
        """Keep the source's value of each parameter that changes for the first time."""
        from tllm.ops.core.models.loading import stored_weights

        new = sorted(set(changing) - set(self.parameters))
        for name in new:
            if not cache.recall(self._path(name)):
                cache.remember(self._path(name), {"value": stored_weights(source).read(name)})
        return self.model_copy(update={"parameters": [*self.parameters, *new]})


def cached_snapshot(checkpoint: Checkpoint) -> Snapshot | None:
    """The last step's, if nothing has changed the weights since and the cache has its tensors."""
    last = next(reversed(checkpoint.lineage.steps), None)
    if last is None or last.command != "edit" or last.weights_after != checkpoint.weights_hash:
        return None
    try:
        found = Snapshot.model_validate(last.settings.get("snapshot"))
    except ValidationError:
        return None
    return found if found.is_cached else None


@contextmanager
def restored(model: "Model", tensors: "Mapping[str, Tensor]") -> Iterator[None]:
    """The model has these values for the length of the block."""
    live = {name: model.net.get_parameter(name).data for name in tensors}
    saved = {name: value.to("cpu", copy=True) for name, value in live.items()}
    try:
        for name, value in live.items():
            value.copy_(tensors[name])
        yield
    finally:
        for name, value in live.items():
            value.copy_(saved[name])
