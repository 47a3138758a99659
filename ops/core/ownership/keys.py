"""An owner's secret key: one safetensors file, with a checksum, for its owner alone. No torch."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import ValidationError

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.lineage import Stored, check_version
from tllm.ops.core.storage.publishing import check_writable

if TYPE_CHECKING:  # numpy is slow to import, and --help needs none of it
    from numpy.typing import NDArray

Arrays = Mapping[str, "NDArray[Any]"]
_ENTRY = "tllm-key"
_RESTORE = "Restore it from a backup."


def _checksum(content: Mapping[str, Any], arrays: Arrays) -> str:
    found = hashlib.sha256(json.dumps(content, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        found.update(f"{name} {array.dtype} {list(array.shape)}".encode() + array.tobytes())
    return found.hexdigest()


def _open(path: Path) -> tuple[dict[str, Any], Arrays]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise InputError(f"--key {path}: no such file. Check the path.")
    try:
        with safe_open(path, "numpy") as file:
            content = json.loads((file.metadata() or {})[_ENTRY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return dict(content), arrays
    except OSError as error:
        raise InputError(f"--key {path} cannot be read. Check its permissions.") from error
    except (SafetensorError, KeyError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a tllm key, or is damaged. {_RESTORE}") from error


class Key(Stored):
    """The part of a key that is JSON. A subclass names its command."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1

    id: str  # random, and safe to publish

    def fault(self) -> str | None:
        """Why a key that is whole cannot be used, if it cannot."""
        return None

    @classmethod
    def read(cls, place: str | os.PathLike[str]) -> tuple[Self, Arrays]:
        path = Path(place).expanduser()
        content, arrays = _open(path)
        check_version(content, path, cls.VERSION)
        if content.pop("checksum", None) != _checksum(content, arrays):
            raise InputError(f"{path} is damaged: its checksum does not match. {_RESTORE}")
        if (kind := content.pop("kind", None)) != cls.KIND:
            raise InputError(f"{path} is a key for `tllm {kind}`, not for `tllm {cls.KIND}`.")
        if os.name == "posix" and path.stat().st_mode & 0o044:
            warn(f"Other users can read {path}. Run: chmod 600 {path}")
        try:
            key = cls.model_validate(content)
        except ValidationError as error:
            field = error.errors()[0]["loc"][:1]  # never the value, which is secret
            raise InputError(f"{path} is damaged, at {list(field)}. {_RESTORE}") from None
        if fault := key.fault():
            raise InputError(f"{path}: {fault}")
        return key, arrays

    @classmethod
    def is_one(cls, path: Path) -> bool:
        try:
            return bool(_open(path)[0].get("kind") == cls.KIND)
        except InputError:
            return False

    def encode(self, arrays: Arrays | None = None) -> bytes:
        import numpy as np
        from safetensors.numpy import save

        arrays = {name: np.ascontiguousarray(array) for name, array in (arrays or {}).items()}
        content = self.model_dump(mode="json") | {"kind": self.KIND, "format_version": self.VERSION}
        content["checksum"] = _checksum(content, arrays)
        return save(arrays, {_ENTRY: json.dumps(content)})


def key_place(place: str | os.PathLike[str], published: Iterable[Path] = ()) -> Path:
    """Where a new key may go: never in a model's folder, which gets published."""
    path = Path(place).expanduser().resolve()
    if any(map(path.is_relative_to, published)) or (
        (path.parent / "config.json").exists() and any(path.parent.glob("*model*.safetensors"))
    ):
        raise InputError(f"--key {path} is inside a checkpoint. Keep the key somewhere else.")
    check_writable("--key", path)
    return path
