"""The stored calibration: what was measured, from which a plan's widths follow. No torch here."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.cache import cache_folder, digest
from tllm.ops.core.storage.lineage import Stored, validated
from tllm.ops.core.storage.publishing import replace_file
from tllm.ops.core.storage.text_files import decode, read_bytes

FORMAT_VERSION = 1
KIND = "tllm-mpc-calibration"
Size = Annotated[float, Field(ge=0)]


class Sizes(Stored):
    model_config = ConfigDict(allow_inf_nan=False)


class NormSizes(Sizes):
    lowest: Annotated[float, Field(gt=0)]  # mean square, with the norm's epsilon
    highest: Annotated[float, Field(gt=0)]
    peak: Size


class BlockSizes(Sizes):
    attention_norm: NormSizes
    mlp_norm: NormSizes
    spread: Size  # of a row of scores, in base 2
    shortfall: Size  # of SOAL's four scores from the row's largest
    activation: Size


class Calibration(Sizes):
    kind: Literal["tllm-mpc-calibration"] = "tllm-mpc-calibration"
    format_version: int = FORMAT_VERSION
    weights: str
    tokens: int
    prefix: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=16)]
    blocks: list[BlockSizes]
    final_norm: NormSizes
    logit_spread: Size

    def encode(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def _cached_place(checkpoint: Checkpoint) -> Path:
    name = digest(checkpoint.weights_hash, checkpoint.config)
    return cache_folder() / "mpc-infer" / f"calibration-{name}.json"


def _parse(path: Path) -> Calibration:
    try:
        content = json.loads(decode(read_bytes(path), str(path)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Calibrate again.") from error
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise InputError(f"{path} is not a calibration. Make one with `tllm mpc-infer calibrate`.")
    return validated(content, path, Calibration, FORMAT_VERSION, "Calibrate again.")


def is_calibration(path: Path) -> bool:
    try:
        _parse(path)
    except InputError:
        return False
    return True


def read_calibration(path: Path, checkpoint: Checkpoint) -> Calibration:
    found, shape = _parse(path), checkpoint.architecture
    fits = len(found.blocks) == shape.depth and max(found.prefix) < shape.vocabulary
    if found.weights != checkpoint.weights_hash or not fits:
        raise InputError(
            f"{path} was made for other weights. Calibrate {checkpoint.folder} itself."
        )
    return found


def stored_calibration(checkpoint: Checkpoint, given: Place | None) -> Calibration | None:
    """The given file, or else the cached one."""
    if given is not None:
        return read_calibration(Path(given).expanduser(), checkpoint)
    with suppress(InputError):
        return read_calibration(_cached_place(checkpoint), checkpoint)
    return None


def cache_calibration(checkpoint: Checkpoint, calibration: Calibration) -> None:
    place = _cached_place(checkpoint)
    try:
        place.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        replace_file(place, calibration.encode())
    except OSError:
        warn(f"Could not write in {place.parent}, so this calibration will not be reused.")
