"""Captions, precomputed embeddings and the adapter's description. No torch here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints.circuits import IMAGE_TEXT_TYPES
from tllm.ops.core.checkpoints.files import (
    ModelFiles,
    base_reference,
    open_model_files,
    open_named_files,
)
from tllm.ops.core.data.images import Picture, read_pictured
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_documents
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Stored, read_stored

FILE_NAME, WEIGHTS, FORMAT_VERSION = "tllm-modalities.json", "adapter.safetensors", 1
_TEXT_FIELDS = ("text", "caption")
Arrays = Mapping[str, Any]


class EncoderSource(Stored):
    name: str
    weights: str


class AdapterManifest(Stored):
    format_version: int = FORMAT_VERSION
    encoders: dict[str, EncoderSource]  # for "image" and "text"; empty if embeddings were given


def describe(encoders: Mapping[str, ModelFiles]) -> AdapterManifest:
    named = {
        side: EncoderSource(name=base_reference(f), weights=f.weights_hash)
        for side, f in encoders.items()
    }
    return AdapterManifest(encoders=named)


def open_encoder(reference: Place, side: str) -> ModelFiles:
    files = open_model_files(reference)
    sees = (files.folder / "preprocessor_config.json").exists()
    kind = files.config.get("model_type")
    composite = "vision_config" in files.config or files.config.get("is_encoder_decoder")
    if kind not in IMAGE_TEXT_TYPES and (composite or sees != (side == "image")):
        raise InputError(f"--{side}-model {reference}: a {kind} model is no {side} encoder.")
    return files


def read_description(folder: Place) -> AdapterManifest:
    if not (file := Path(folder).expanduser() / FILE_NAME).is_file():
        raise InputError(f"{folder} is not an adapter from `tllm align modalities`.")
    return read_stored(file, AdapterManifest, FORMAT_VERSION)


def own_encoder(folder: Place, side: str, moved: str | None) -> ModelFiles:
    if not (encoder := read_description(folder).encoders.get(side)):
        raise InputError(f"{folder} was fitted on embeddings, so give it embeddings too.")
    root = Path(folder).expanduser()
    return open_named_files(root, encoder.name, encoder.weights, moved, f"--{side}-model")


def read_captioned(source: Place) -> list[tuple[Picture, str]]:
    return read_pictured(source, lambda record: record.text(*_TEXT_FIELDS).strip(), _TEXT_FIELDS)


def read_lines(source: Place) -> list[str]:
    """Records with `text`, or plain text with one on each line."""

    def parse(record: Record) -> list[str]:
        text = record.text(*_TEXT_FIELDS)
        return list(filter(None, map(str.strip, text.split("\n") if record.is_prose else [text])))

    return [line for lines in read_documents(source, parse, _TEXT_FIELDS) for line in lines]


def holds_arrays(source: Place | None) -> bool:
    return str(source).lower().endswith((".npz", ".safetensors"))


def read_arrays(source: Place, needed: tuple[str, ...]) -> Arrays:
    """`image` and `text` [n, d], and perhaps `unpaired_image` and `unpaired_text`."""
    import numpy as np

    path = Path(source).expanduser()
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as file:
                stored = dict(file)
        else:
            from safetensors.torch import load_file  # NumPy has no bfloat16

            stored = {name: tensor.float().numpy() for name, tensor in load_file(path).items()}
        known = ("image", "text", "unpaired_image", "unpaired_text")
        arrays = {name: stored[name].astype(np.float32) for name in known if name in stored}
    except Exception as error:
        raise InputError(
            f"{source} is not a readable file of arrays ({first_line(error)})."
        ) from error
    if missing := [name for name in needed if name not in arrays]:
        raise InputError(
            f"{source}: no array is named '{missing[0]}'. It has: {', '.join(stored)}."
        )
    for name, array in arrays.items():
        like = arrays.get(name.removeprefix("unpaired_"), array)
        if array.ndim != 2 or not array.size or array.shape[1:] != like.shape[1:]:
            raise InputError(f"{source}: '{name}' has shape {array.shape}; it needs [rows, width].")
        if len(odd := np.flatnonzero(~np.isfinite(array).all(1) | ~array.any(1))):
            raise InputError(f"{source}: row {odd[0]} of '{name}' is all zero or not finite.")
    if len({len(arrays[name]) for name in needed}) > 1:
        raise InputError(f"{source}: 'image' and 'text' must have a row each for every pair.")
    return arrays
