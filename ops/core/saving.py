"""The one checkpoint writer. It copies the source's bytes and replaces only what changed."""

import json
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from tllm.ops.core.checkpoints import (
    INDEX_FILE,
    PATCH_FILE,
    PATCH_VERSION,
    PATCH_WEIGHTS,
    Checkpoint,
)
from tllm.ops.core.errors import RunError
from tllm.ops.core.lineage import read_json
from tllm.ops.core.loading import read_tensor, stored_names
from tllm.ops.core.model import Model
from tllm.ops.core.tensor_files import FLOAT_BYTES, FLOAT_TYPES, StoredTensor, build_header

_CODES = {name: code for code, name in FLOAT_TYPES.items()}


def changed_tensors(
    model: Model, source: Checkpoint, exact: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Parameters that differ from the source's, by stored name.

    `exact` gives, by parameter name, float32 values that the model may hold only rounded.
    """
    tensors = source.tensors
    changed: dict[str, Tensor] = {}
    for name, stored in stored_names(model.net, tensors).items():
        if name in exact or source.adapter:
            value = exact.get(name, model.net.get_parameter(name)).detach().cpu()
            if not torch.equal(value, read_tensor(tensors[stored[0]]).to(value.dtype)):
                changed |= dict.fromkeys(stored, value)
    return changed


def save_checkpoint(
    source: Checkpoint, changed: Mapping[str, Tensor], folder: Path, dtype: str = "auto"
) -> None:
    """Write a full model, one shard at a time, in the source's layout."""
    code, tensors = _CODES.get(dtype), source.tensors
    shards: dict[Path, list[str]] = {}
    for name, stored in source.base_tensors.items():
        shards.setdefault(stored.file, []).append(name)
    recast = any(_code(stored, code) != stored.dtype for stored in tensors.values())
    for file, names in shards.items():
        with file.open("rb") as original:
            header = None if recast else original.read(source.base_tensors[names[0]].start)
        _write(folder / file.name, {name: tensors[name] for name in names}, changed, code, header)
    index = source.base_folder / INDEX_FILE
    _copy(source.companions() | source.evidence(), folder)
    if index.exists() and recast:
        content = read_json(index)
        size = sum(_size(stored, code) for stored in tensors.values())
        _write_json(folder / INDEX_FILE, content | {"metadata": {"total_size": size}})
    elif index.exists():
        _copy({INDEX_FILE: index}, folder)
    stated = {key: dtype for key in ("dtype", "torch_dtype") if key in source.config}
    if code and (recast or source.config | stated != source.config):
        _write_json(folder / "config.json", source.config | (stated or {"dtype": dtype}))


def save_patch(source: Checkpoint, changed: Mapping[str, Tensor], folder: Path, out: Path) -> None:
    """Write only the tensors that differ from the full model beneath. `out` is their last place."""
    tensors = {n: t for n, t in source.tensors.items() if n in changed or n in source.patched}
    _write(folder / PATCH_WEIGHTS, tensors, changed, None, None)
    base = source.base_name or Path(os.path.relpath(source.base_folder, out)).as_posix()
    description = {"format_version": PATCH_VERSION, "base": base, "base_weights": source.base_hash}
    _write_json(folder / PATCH_FILE, description)
    _copy(source.evidence(), folder)


def save_adapter(
    source: Checkpoint, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], folder: Path
) -> None:
    """Write a standard PEFT adapter for `source`, which is a full model."""
    name, _, revision = (source.base_name or "").partition("@")
    # PEFT keeps the targets as a set, which would be written in a different order each time.
    stated = {
        "base_model_name_or_path": name or str(source.base_folder),
        "revision": revision or None,
        "target_modules": sorted(settings["target_modules"]),
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", {**settings, **stated})
    content = save({name: t.contiguous() for name, t in tensors.items()}, {"format": "pt"})
    (folder / "adapter_model.safetensors").write_bytes(content)
    _copy(source.evidence(), folder)


def saved_size(source: Checkpoint, dtype: str) -> int:
    """Bytes of weights in a full output."""
    return sum(_size(stored, _CODES.get(dtype)) for stored in source.tensors.values())


def _code(stored: StoredTensor, code: str | None) -> str:
    # Single numbers are constants such as GPT-2's mask value, which float16 cannot hold.
    return code if code and stored.dtype in FLOAT_TYPES and stored.shape else stored.dtype


def _size(stored: StoredTensor, code: str | None) -> int:
    width = FLOAT_BYTES.get(_code(stored, code))
    return width * math.prod(stored.shape) if width else stored.size


def _write(
    path: Path,
    tensors: Mapping[str, StoredTensor],
    changed: Mapping[str, Tensor],
    code: str | None,
    header: bytes | None,
) -> None:
    entries = ((n, _code(t, code), t.shape, _size(t, code)) for n, t in tensors.items())
    with path.open("xb") as file:
        file.write(header or build_header(entries))
        for name, stored in tensors.items():
            if name not in changed and _code(stored, code) == stored.dtype:
                file.writelines(stored.chunks())
                continue
            dtype = FLOAT_TYPES[_code(stored, code)]
            value = changed[name] if name in changed else read_tensor(stored)
            value = value.to(getattr(torch, dtype)).contiguous()
            if not value.isfinite().all():
                raise RunError(f"{name} is not finite in {dtype}, so nothing was saved.")
            file.write(value.view(-1).view(torch.uint8).numpy().data)


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
