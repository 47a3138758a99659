"""Tensors kept on disk between runs. A missing or damaged file is only a miss."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tllm.ops.core.progress import warn

if TYPE_CHECKING:  # names and places are wanted without torch too
    from torch import Tensor


def cache_folder() -> Path:
    """$TLLM_CACHE, or tllm/ in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tllm"
    return Path(os.environ.get("TLLM_CACHE") or default).expanduser()


def digest(*parts: object) -> str:
    """A name for whatever depends on exactly these values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def recall(path: Path) -> dict[str, Tensor] | None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        tensors = load_file(path)
    except (OSError, SafetensorError):
        return None
    return tensors if all(tensor.isfinite().all() for tensor in tensors.values()) else None


def remember(path: Path, tensors: Mapping[str, Tensor]) -> bool:
    """Write by rename, for the owner's eyes only. A failure costs time later, not this run."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial)
        partial.replace(path)
    except (OSError, SafetensorError):
        warn(f"Could not write in {path.parent}, so this work will not be reused.")
        return False
    finally:
        with suppress(OSError):
            partial.unlink()
    return True


@dataclass(frozen=True)
class Store:
    """One model's entries. It may borrow an ancestor's, but never writes among them."""

    own: Path
    borrowed: Path

    def holds(self, pattern: str) -> bool:
        """Whether some entry's name matches the glob pattern."""
        return any(any(f.glob(f"{pattern}.safetensors")) for f in (self.own, self.borrowed))

    def recall(self, name: str) -> dict[str, Tensor] | None:
        file = f"{name}.safetensors"
        return recall(self.borrowed / file) or recall(self.own / file)

    def remember(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        remember(self.own / f"{name}.safetensors", tensors)
