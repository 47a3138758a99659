"""`tllm.json`: the steps that made a checkpoint, and what each claimed. It is only ever data."""

import hashlib
import json
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from tllm.ops.core.errors import InputError

FILE_NAME = "tllm.json"
EVIDENCE_FOLDER = "tllm"
FORMAT_VERSION = 1
_WEIGHTS = ".safetensors"


def _inside(path: str) -> str:
    parts = PurePosixPath(path).parts
    if len(parts) < 2 or parts[0] != EVIDENCE_FOLDER or ".." in parts or "\\" in path:
        raise ValueError(f"must be a relative path under {EVIDENCE_FOLDER}/")
    return path


class Stored(BaseModel):
    # Fields that a later release adds survive a step made by this one.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


M = TypeVar("M", bound=BaseModel)


class Claim(Stored):
    """A built-in check, its value on the saved weights, and how far that may worsen."""

    check: str
    value: float
    tolerance: float
    better: Literal["higher", "lower"] = "higher"
    files: dict[str, Annotated[str, AfterValidator(_inside)]] = {}
    parameters: dict[str, Any] = {}
    goal: float | None = None  # the worst value that the step set out to reach


class Retirement(Stored):
    """An earlier step's claim that this step's data contradicts."""

    step: int  # from 1
    check: str
    reason: str
    rows: list[int] = []  # of the claim's data, from 0; none means the whole claim


class Step(Stored):
    """One operation."""

    id: str | None = None  # random: it finds the step in the state folder
    command: str
    created: str
    settings: dict[str, Any]
    seed: int
    versions: dict[str, str]
    weights_before: str
    weights_after: str
    claims: list[Claim]
    wording: dict[str, Any] | None = None  # how its rows became tokens; 0.1.0 also trimmed them
    bypassed_ledgers: list[str] = []  # ids of those whose data it read without privacy
    unknown_ledgers: list[str] = []  # earlier steps', whose data its machine could not recognise
    retired: list[Retirement] = []


class Lineage(Stored):
    """Every step so far, oldest first, and the files that tllm wrote in this folder."""

    format_version: int = FORMAT_VERSION
    steps: list[Step] = []
    files: list[str] = []
    checksums: dict[str, str] = {}  # SHA-256 of those that are not weights


def step_name(number: int, step: Step) -> str:
    return f"step {number} ({step.command})"


def new_step(
    command: str, settings: dict[str, Any], seed: int, before: str, after: str, claims: list[Claim]
) -> Step:
    libraries = ("tllm", "torch", "transformers", "safetensors", "peft")
    return Step(
        id=uuid.uuid4().hex,
        command=command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        settings=settings,
        seed=seed,
        versions={library: version(library) for library in libraries},
        weights_before=before,
        weights_after=after,
        claims=claims,
    )


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from one of a checkpoint's small files."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Restore the file.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object. Restore the file.")
    return content


def check_version(content: dict[str, Any], path: Path, known: int) -> None:
    found = content.get("format_version")
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path}: 'format_version' is missing or wrong. Restore the file.")
    if found > known:
        raise InputError(f"{path}: format {found} is newer than this tllm reads. Upgrade tllm.")


def read_stored(path: Path, kind: type[M], version: int) -> M:
    """A versioned JSON file, checked against its schema."""
    return validated(read_json(path), path, kind, version, "Restore the file.")


def validated(content: dict[str, Any], path: Path, kind: type[M], version: int, remedy: str) -> M:
    check_version(content, path, version)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path}: {place}: {first['msg']}. {remedy}") from error


def write_stored(path: Path, content: Stored) -> None:
    path.write_text(content.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_lineage(folder: Path) -> Lineage:
    """The folder's lineage; an empty one if tllm has never touched the model."""
    path = folder / FILE_NAME
    return read_stored(path, Lineage, FORMAT_VERSION) if path.exists() else Lineage()


def files_under(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def users_files(folder: Path) -> list[str]:
    """Files in one of tllm's folders that somebody else added or changed since."""
    lineage, written = read_lineage(folder), (folder / FILE_NAME).stat().st_mtime

    def is_own(name: str) -> bool:
        if name not in lineage.files:
            return name == FILE_NAME or Path(name).name == ".DS_Store"
        if name in lineage.checksums:
            return lineage.checksums[name] == _checksum(folder / name)
        # Without a checksum, the lineage was still the last file that tllm wrote.
        return name.endswith(_WEIGHTS) or (folder / name).stat().st_mtime <= written

    return [name for name in files_under(folder) if not is_own(name)]


def write_lineage(folder: Path, parent: Lineage, step: Step) -> None:
    """Write last: it lists the other files, which is how --force knows what is tllm's."""
    files = files_under(folder)
    checksums = {name: _checksum(folder / name) for name in files if not name.endswith(_WEIGHTS)}
    own = {"steps": [*parent.steps, step], "files": files, "checksums": checksums}
    write_stored(folder / FILE_NAME, parent.model_copy(update=own))
