"""How two sets of tensors differ, a piece at a time and without torch."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tllm.ops.core.checkpoints.files import (
    Checkpoint,
    ModelFiles,
)
from tllm.ops.core.checkpoints.tensor_files import StoredTensor
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import progress

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}
_PIECE = 2**20  # numbers
Weights = Mapping[str, StoredTensor | NDArray[Any]]


def weights_of(files: ModelFiles, options: RunOptions) -> Weights:
    """An adapter's tensors exist only once it is merged, which takes loading the model."""
    if not isinstance(files, Checkpoint) or files.adapter is None:
        return files.tensors
    from tllm.ops.core.models.loading import load_model
    from tllm.ops.core.models.saving import changed_tensors

    exact = options.replace(dtype="float32", device="cpu", device_map=None)
    merged = changed_tensors(load_model(files, exact), files, {})
    return {**files.tensors, **{name: tensor.numpy() for name, tensor in merged.items()}}


def _pieces(tensor: StoredTensor | NDArray[Any]) -> Iterator[NDArray[np.float64]]:
    if not isinstance(tensor, StoredTensor):
        flat = tensor.reshape(-1)
        yield from (flat[at : at + _PIECE].astype(float) for at in range(0, flat.size, _PIECE))
        return
    kind = np.dtype(_TYPES.get(tensor.dtype, "u1"))
    for chunk in tensor.chunks(_PIECE * kind.itemsize):
        values = np.frombuffer(chunk, kind)
        if tensor.dtype == "BF16":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        yield values.astype(float)


def _change(name: str, old: Any, new: Any) -> dict[str, Any]:
    moved, size, largest, count = 0.0, 0.0, 0.0, 0
    with np.errstate(invalid="ignore", over="ignore"):
        for a, b in zip(_pieces(old), _pieces(new), strict=True):
            size += float(a @ a)
            if not np.array_equal(a, b, equal_nan=True):
                gap = np.nan_to_num(np.abs(b - a), nan=math.inf, posinf=math.inf)
                moved, largest = moved + float(gap @ gap), max(largest, float(gap.max()))
                count += int(np.count_nonzero(gap))
    found = {"tensor": name, "relative_change": _ratio(moved, size), "largest_change": largest}
    return found | {"share_changed": count / (math.prod(old.shape) or 1), "sums": (moved, size)}


def _ratio(moved: float, size: float) -> float:
    return math.sqrt(moved / size) if size else math.inf if moved else 0.0


def _matched(old: Collection[str], new: Collection[str]) -> dict[str, str]:
    """Saving may add or drop the outer module's name, as with GPT-2's `transformer.`."""
    inner = {name.partition(".")[2]: name for name in new if name not in old}
    pairs: dict[str, str] = {}
    for name in old:
        shorter = name.partition(".")[2]
        for other in (name, inner.get(name), None if shorter in old else shorter):
            if other is not None and other in new:
                pairs.setdefault(name, other)
    return pairs


def compare(
    old: Weights, new: Weights, renumbered: Mapping[str, str | None]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`renumbered` has the names that some of the old tensors go by among the new."""
    names_now = {now: name for name in old if (now := renumbered.get(name, name))}
    pairs, rows = {names_now[a]: b for a, b in _matched(names_now, new).items()}, []
    alike = {a: b for a, b in pairs.items() if old[a].shape == new[b].shape}
    with progress("Comparing tensors", len(alike)) as advance:
        for a, b in alike.items():
            rows.append(_change(b, old[a], new[b]))
            advance(1)
    moved, size = np.sum([(0, 0), *(row.pop("sums") for row in rows)], 0).tolist()
    changed = sorted((r for r in rows if r["largest_change"]), key=lambda r: -r["relative_change"])
    names: dict[str, list[Any]] = {
        "changed": changed,
        "added": sorted(new.keys() - pairs.values()),
        "removed": sorted(old.keys() - pairs.keys()),
        "reshaped": sorted(pairs.keys() - alike.keys()),
    }
    metrics = {"tensors": len(rows)} | {kind: len(found) for kind, found in names.items()}
    largest = max((row["largest_change"] for row in rows), default=None)
    relative = _ratio(moved, size) if rows else None
    return metrics | {"relative_change": relative, "largest_change": largest}, names
