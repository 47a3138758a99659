"""The owner's state folder: what must be remembered, and must not travel with a checkpoint."""

import os
from collections.abc import Iterable
from pathlib import Path

from tllm.ops.core.errors import InputError
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.storage.lineage import Step
from tllm.ops.core.storage.publishing import replace_file

RECORDS = "records"  # the file of digests, in a step's, a ledger's or a topic's folder


def state_folder() -> Path:
    """$TLLM_STATE, or tllm/ in the user's state folder. Unlike the cache, it cannot be rebuilt."""
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "tllm"
    return Path(os.environ.get("TLLM_STATE") or default).expanduser()


def entry(kind: str, *names: object) -> Path:
    """The names are hashed, since they may come from a stranger's lineage."""
    return state_folder() / "v1" / kind / digest(*names)


def step_folder(step: Step) -> Path:
    return entry("steps", step.id, step.created, step.weights_after)


def make_folder(folder: Path) -> None:
    try:
        (state_folder() / "v1").mkdir(parents=True, exist_ok=True, mode=0o700)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{state_folder()}: {error.strerror}. Set TLLM_STATE to a lasting folder of your own."
        ) from error


def keep(path: Path, content: bytes) -> None:
    make_folder(path.parent)
    replace_file(path, content, private=True)


def keep_records(folder: Path, digests: Iterable[int]) -> None:
    import numpy as np

    keep(folder / RECORDS, np.array(sorted(digests), "<u8").tobytes())


def kept_records(folder: Path) -> set[int] | None:
    """None if this machine has no record."""
    import numpy as np

    path = folder / RECORDS
    return set(np.fromfile(path, "<u8").tolist()) if path.exists() else None
