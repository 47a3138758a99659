"""Finished pieces of a long job, kept so that --resume does not repeat them."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import log, warn
from tllm.ops.core.storage import cache


class ResumeState:
    """Pieces are filed under `key`, a digest of everything that they depend on."""

    def __init__(self, folder: Path | None = None, key: str = "", *, resume: bool = False) -> None:
        self._folder, self._key, self._resume = folder, key, resume
        self.reused = 0
        saved = [path.name for path in folder.glob("*.safetensors")] if folder else []
        ours = any(name.startswith(key) for name in saved)
        if resume and saved and not ours:
            raise InputError(
                "--resume: the interrupted run had another model, data or settings. "
                "Repeat its command, or drop --resume to start afresh."
            )
        if resume and not saved:
            log.info("There is nothing to resume, so this run starts from the beginning.")
        if ours and not resume:
            warn("This run was interrupted before. With --resume it would continue from there.")

    def once(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """The piece from an earlier run, or else computed and kept."""
        if found := self.recall(name):
            self.reused += 1
            return found
        piece = compute()
        self.keep(name, piece)
        return piece

    def recall(self, name: str) -> dict[str, Tensor] | None:
        """The piece, if this run resumes one that kept it."""
        if self._folder is None or not self._resume:
            return None
        return cache.recall(self._folder / self._file(name))

    def keep(self, name: str, piece: Mapping[str, Tensor]) -> bool:
        return self._folder is not None and cache.remember(self._folder / self._file(name), piece)

    def names(self, pattern: str) -> list[str]:
        """The kept pieces whose names match a glob pattern."""
        paths = self._folder.glob(self._file(pattern)) if self._folder else []
        return [path.stem.removeprefix(f"{self._key}-") for path in paths]

    def drop(self, name: str) -> None:
        if self._folder:
            (self._folder / self._file(name)).unlink(missing_ok=True)

    def _file(self, name: str) -> str:
        return f"{self._key}-{name}.safetensors"
