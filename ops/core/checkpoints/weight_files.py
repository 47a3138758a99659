"""Which tensors a folder stores, in one file or in shards. No torch here."""

from pathlib import Path

from tllm.ops.core.checkpoints.tensor_files import FLOAT_TYPES, StoredTensor, read_header
from tllm.ops.core.errors import InputError
from tllm.ops.core.storage.lineage import read_json

INDEX_FILE = "model.safetensors.index.json"
_PICKLES = {".bin", ".pt", ".pth", ".ckpt"}


def refuse_pickles(folder: Path) -> None:
    if pickles := sorted(path.name for path in folder.iterdir() if path.suffix in _PICKLES):
        raise InputError(
            f"{folder}: only pickled weights ({pickles[0]}), which can run code when loaded. "
            "Convert them to safetensors."
        )


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    single, index = folder / "model.safetensors", folder / INDEX_FILE
    if single.exists() and index.exists():
        listed = read_json(index).get("weight_map")
        if not isinstance(listed, dict) or any(file != single.name for file in listed.values()):
            raise InputError(f"{folder}: both {single.name} and shards. Remove the stale one.")
    if single.exists():
        tensors = read_header(single)
    elif index.exists():
        tensors = _read_shards(index)
    else:
        refuse_pickles(folder)
        raise InputError(f"{folder}: no model.safetensors, so there are no weights to load.")
    if not tensors:
        raise InputError(f"{folder}: the weight file holds no tensors.")
    for name, tensor in tensors.items():
        if name.endswith("weight") and tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{folder}: {name} is quantised ({tensor.dtype}). Use the float model."
            )
    return tensors


def _read_shards(index: Path) -> dict[str, StoredTensor]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(
        isinstance(file, str) and Path(file).name == file for file in listed.values()
    ):
        raise InputError(f"{index}: 'weight_map' must name files in the same folder.")
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(set(listed.values())):
        shard = read_header(index.parent / file)
        if repeated := shard.keys() & tensors.keys():
            raise InputError(f"{index.parent / file}: {min(repeated)} is in another shard too.")
        tensors |= shard
    if missing := sorted(listed.keys() - tensors.keys()):
        raise InputError(f"{index}: tensor {missing[0]} is missing from {listed[missing[0]]}.")
    return tensors
