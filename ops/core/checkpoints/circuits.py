"""Attention heads of an image-text model that are switched off. No torch here."""

from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import HeadMode
from tllm.ops.core.storage.lineage import Stored, read_stored

FILE_NAME, FORMAT_VERSION = "tllm-circuit.json", 1
IMAGE_TEXT_TYPES = ("clip", "siglip")
Head = tuple[int, int]  # a layer, and a head in it


class Circuit(Stored):
    format_version: int = FORMAT_VERSION
    mode: HeadMode
    heads: list[Head]


def read_circuit(files: ModelFiles) -> Circuit | None:
    """The circuit that tllm must apply to this model, if it has one."""
    path = files.folder / FILE_NAME
    return read_stored(path, Circuit, FORMAT_VERSION) if path.exists() else None


def check_image_text(files: ModelFiles) -> None:
    if (kind := files.config.get("model_type")) not in IMAGE_TEXT_TYPES:
        raise InputError(
            f"{files.folder}: model type {kind!r} is not an image-text model. Give CLIP or SigLIP."
        )
