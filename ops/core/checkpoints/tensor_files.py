"""Safetensors files as byte ranges, so that weights can be checked and copied without torch."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tllm.ops.core.errors import InputError

FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
FLOAT_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F64": 8}
_MAX_HEADER_BYTES = 100 * 2**20
_CHUNK = 2**23


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor's bytes lie."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    def chunks(self, size: int = _CHUNK) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, size):
                yield file.read(min(size, self.size - done))


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors in storage order, after checking that it is whole."""

    def damaged(cause: str) -> InputError:
        return InputError(f"{path}: {cause}. Download or copy the file again.")

    try:
        length = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            header_size = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise InputError(f"{path}: a Git LFS pointer, not weights. Run `git lfs pull`.")
            if not 0 < header_size <= min(_MAX_HEADER_BYTES, length - 8):
                raise damaged("truncated, or not a safetensors file")
            header = json.loads(file.read(header_size))
        tensors = {}
        for name, entry in header.items():
            if name != "__metadata__":
                begin, end = map(int, entry["data_offsets"])
                shape = tuple(map(int, entry["shape"]))
                start = 8 + header_size + begin
                tensors[name] = StoredTensor(path, str(entry["dtype"]), shape, start, end - begin)
    except OSError as error:
        raise damaged(f"missing or unreadable ({error.strerror})") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged("the safetensors header is damaged") from error
    tensors = dict(sorted(tensors.items(), key=lambda item: (item[1].start, item[1].size)))
    end = 8 + header_size
    for name, tensor in tensors.items():
        width = FLOAT_BYTES.get(tensor.dtype)
        if tensor.start != end or (width and tensor.size != width * math.prod(tensor.shape)):
            raise damaged(f"the header misplaces {name}")
        end += tensor.size
    if end != length:
        cause = "truncated" if length < end else "too long"
        raise damaged(f"{cause}: it has {length:,} bytes and should have {end:,}")
    return tensors


def build_header(entries: Iterable[tuple[str, str, tuple[int, ...], int]]) -> bytes:
    """The start of a file that holds (name, dtype, shape, bytes) in that order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape, size in entries:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def content_hash(tensors: Mapping[str, StoredTensor]) -> str:
    """SHA-256 of names, types, shapes and bytes. File names and sharding play no part."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype, tensor.shape]).encode())
        for chunk in tensor.chunks():
            digest.update(chunk)
    return digest.hexdigest()
