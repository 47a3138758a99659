"""An output folder appears whole or not at all: it is built beside its place, then renamed."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.lineage import FILE_NAME, users_files

if TYPE_CHECKING:
    from filelock import BaseFileLock


def rejected_place(out: Path) -> Path:
    """Where an output that failed --require goes, out of sight of Make."""
    return out.with_name(f"{out.name}.rejected")


def _immovable(out: Path) -> InputError:
    return InputError(
        f"--out {out} cannot be replaced in one move, as is so for a mount point. Name a place "
        f"inside a mounted folder, such as {(out if out.is_dir() else out.parent) / 'model'}."
    )


def check_writable(flag: str, path: Path) -> None:
    parent = next(folder for folder in path.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{flag} {path}: {parent} is not a folder that you can write to.")


def take_lock(path: Path, busy: str) -> "BaseFileLock":
    """For the caller to release. If another run holds it, `busy` is the refusal."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(busy) from None
    return lock


def _check_place(out: Path, inputs: Iterable[Path]) -> None:
    if os.path.ismount(out):
        raise _immovable(out)
    for path in map(Path.resolve, inputs):
        if path.is_relative_to(out):
            raise InputError(f"{out} would replace the input {path}. Choose another --out.")
    check_writable("--out", out)


def check_destination(out: Path, force: bool, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, a destination that would cost the user something."""
    _check_place(out, inputs)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / FILE_NAME).is_file():
        raise InputError(
            f"{out} exists and tllm did not write it, so even --force leaves it alone."
        )
    if not force:
        raise InputError(f"{out} exists. Add --force to replace it, or choose another --out.")
    if foreign := users_files(out):
        raise InputError(
            f"{out / foreign[0]} is not tllm's, or was changed since, and --force would delete it. "
            "Move it."
        )


@dataclass(frozen=True)
class OutputFile:
    """An --out that is one file. `is_ours` tells whether tllm wrote a file of this kind."""

    path: Path
    force: bool
    is_ours: Callable[[Path], bool]
    flag: str = "--out"

    def check(self, inputs: Iterable[object] = ()) -> None:
        named = (Path(s).expanduser() for s in inputs if isinstance(s, str | os.PathLike))
        _check_place(self.path, [path for path in named if path.exists()])
        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder, and this command writes a file. Name one.")
        if self.path.exists() and not self.is_ours(self.path):
            raise InputError(
                f"{self.path} exists and this command did not write it, so even --force leaves "
                "it alone."
            )
        if self.path.exists() and not self.force:
            raise InputError(
                f"{self.path} exists. Add --force to replace it, or choose another {self.flag}."
            )

    def publish(self, content: bytes, *, accepted: bool = True, private: bool = False) -> Path:
        target = self if accepted else OutputFile(rejected_place(self.path), True, self.is_ours)
        target.check()
        replace_file(target.path, content, private=private)
        if not accepted:
            warn(f"A requirement failed, so the output is at {target.path}, not at {self.path}.")
        return target.path


def replace_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """The file is the old one or the new one, whenever the machine stops."""
    replace_files({path: content}, private=private)


def replace_files(contents: Mapping[Path, bytes], *, private: bool = False) -> None:
    """For files that belong together: none is replaced until all are on the disk."""
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in contents}
    try:
        for path, partial in partials.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.touch(0o600 if private else 0o666)
            partial.write_bytes(contents[path])
            sync(partial)
        for path, partial in partials.items():
            partial.replace(path)
        for folder in {path.parent for path in contents}:
            sync(folder)
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


@dataclass(frozen=True)
class Workspace:
    """A hidden folder beside the destination, held by one run at a time."""

    out: Path
    force: bool

    @property
    def root(self) -> Path:
        return self.out.with_name(f".{self.out.name}.tllm")

    @property
    def staged(self) -> Path:
        """Where the output is built."""
        return self.root / "staged"

    @property
    def progress(self) -> Path:
        """What --resume needs. It outlives a run that does not finish."""
        return self.root / "progress"

    @property
    def scratch(self) -> Path:
        """For checkpoints on the way to the output. It goes when the run ends."""
        return self.root / "scratch"

    def discard_progress(self) -> None:
        shutil.rmtree(self.progress, ignore_errors=True)

    def publish(self, *, accepted: bool = True) -> Path:
        """Move the staged folder into place. An older output goes only after that."""
        place = self.out if accepted else rejected_place(self.out)
        check_destination(place, self.force or not accepted, [])
        for path in [*self.staged.rglob("*"), self.staged]:
            sync(path)
        previous = self.root / "previous"
        try:
            if place.exists():
                place.rename(previous)
            self.staged.rename(place)
        except BaseException:
            if previous.exists() and not place.exists():
                previous.rename(place)
            raise
        sync(place.parent)
        shutil.rmtree(previous, ignore_errors=True)
        self.discard_progress()
        return place


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def workspace(out: Path, *, force: bool, needed_bytes: int = 0) -> Iterator[Workspace]:
    """Lock the destination, clear what a killed run left, and tidy up afterwards."""
    space = Workspace(out, force)
    space.root.mkdir(parents=True, exist_ok=True)
    busy = f"Another tllm is writing {out}. Wait, or choose another --out."
    lock = take_lock(space.root / "lock", busy)
    try:
        previous = space.root / "previous"
        if previous.exists() and not out.exists():  # killed between the two renames
            previous.rename(out)
        for leftover in (previous, space.staged, space.scratch):
            shutil.rmtree(leftover, ignore_errors=True)
        if out.exists():  # only trying shows a bind mount within one file system
            try:
                out.rename(previous)
            except OSError as error:
                raise _immovable(out) from error
            finally:
                if previous.exists():
                    previous.rename(out)
        free = shutil.disk_usage(space.root).free
        if free < needed_bytes:
            raise RunError(
                f"{out} needs {needed_bytes / 2**20:,.0f} MiB, but its disk has {free >> 20:,}."
            )
        space.staged.mkdir()
        yield space
    finally:
        for leftover in (space.staged, space.scratch):
            shutil.rmtree(leftover, ignore_errors=True)
        for folder in (*space.progress.glob("*"), space.progress):
            with suppress(OSError):
                folder.rmdir()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):
            space.root.rmdir()
