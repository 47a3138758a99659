"""Find a local model by its weights, so that no file that is shared has to name a path."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tllm.ops.core.errors import InputError
from tllm.ops.core.storage import state
from tllm.ops.core.storage.lineage import read_lineage


def remember_place(weights: str, folder: Path) -> None:
    state.keep(state.entry("places", weights), bytes(folder))


def remembered_place(weights: object) -> Path | None:
    path = state.entry("places", weights)
    return Path(os.fsdecode(path.read_bytes())) if path.exists() else None


def likely_places(weights: object, user: Path) -> Iterator[Path]:
    """Where the model was when `user` was made from it, then the folders beside `user`."""
    if (remembered := remembered_place(weights)) and remembered.is_dir():
        yield remembered
    for folder in sorted(user.parent.glob("*/")):
        with suppress(InputError, OSError):  # a neighbour's faults are not ours
            # A lineage that names other weights spares hashing them.
            steps = read_lineage(folder).steps[-1:]
            if folder not in {user, remembered} and all(s.weights_after == weights for s in steps):
                yield folder
