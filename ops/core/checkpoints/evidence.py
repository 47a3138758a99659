"""What a checkpoint carries for its claims, and what stays on the owner's machine instead."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import log
from tllm.ops.core.storage import state
from tllm.ops.core.storage.lineage import EVIDENCE_FOLDER, Claim, Step

Row = dict[str, Any]
Retired = Callable[[Row], bool]  # whether a stored fact must no longer be carried

_PRIVATE = ("text.jsonl", "pairs.jsonl")  # which checkpoints of 0.1.0 hold


def as_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def stored_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def private_name(file: str) -> str:
    """How a claim names a file that is in the state folder."""
    return f"{EVIDENCE_FOLDER}/private/{file}"


def is_private(name: str) -> bool:
    """Whether a claim's file belongs in the state folder."""
    return name.startswith(private_name("")) or PurePosixPath(name).name in _PRIVATE


def claim_files(carried: Mapping[str, Path], step: Step, claim: Claim) -> dict[str, Path]:
    """By role, those of the claim's files that are in the checkpoint or on this machine."""
    own = state.step_folder(step)
    found = {
        role: carried.get(name, own / PurePosixPath(name).name)
        for role, name in claim.files.items()
    }
    return {role: path for role, path in found.items() if path.is_file()}


def _without_old_replies(row: Row) -> Row:
    """Version 1 of the per-fact file quotes the model, before the edit and after."""
    kept = {key: value for key, value in row.items() if key not in {"before", "after"}}
    if "neighbor_tokens_before" in row:
        pairs = zip(row["neighbor_tokens_before"], row["neighbors_unchanged"], strict=True)
        kept["neighbor_tokens_before"] = [token if same else None for token, same in pairs]
    return kept


def _without_mentions(row: Row, retired: Sequence[Row]) -> Row:
    """A probe can follow another fact in conversation, or note that a reply held its value."""
    prompts = {gone["prompt"] for gone in retired}
    targets = "\n".join(gone["target"] for gone in retired).casefold()

    def mentions(probe: Row) -> bool:
        if any(turn["content"] in prompts for turn in probe.get("history", [])):
            return True
        return any(value.casefold() in targets for value in probe.get("innocent", []))

    probes = {"probes": [p for p in row["probes"] if not mentions(p)]} if "probes" in row else {}
    return row | probes


def _sift_facts(path: Path, is_retired: Retired | None) -> int:
    rows = [_without_old_replies(row) for row in stored_rows(path)]
    flags = [bool(is_retired and is_retired(row)) for row in rows]
    if retired := [row for row, flag in zip(rows, flags, strict=True) if flag]:
        # A fact's place chose the text that it was asked behind.
        rows = [row | {"position": row.get("position", at)} for at, row in enumerate(rows)]
        rows = [_without_mentions(r, retired) for r, f in zip(rows, flags, strict=True) if not f]
    path.write_bytes(as_lines(rows))
    return len(retired)


def make_publishable(folder: Path, source: ModelFiles, is_retired: Retired | None) -> None:
    """Take out of a new checkpoint what its earlier steps left there and others must not get."""
    count = 0
    for number, step in enumerate(source.lineage.steps, 1):
        for path in sorted(folder.glob(f"{EVIDENCE_FOLDER}/{number}-*/*")):
            if path.name in _PRIVATE:
                state.keep(state.step_folder(step) / path.name, path.read_bytes())
                path.unlink()
            elif path.name == "facts.jsonl":
                try:
                    count += _sift_facts(path, is_retired)
                except (ValueError, KeyError, TypeError, AttributeError) as error:
                    original = source.lineage_folder / path.relative_to(folder)
                    raise InputError(f"{original} is damaged. Restore or delete it.") from error
    if count:
        log.info(f"{count} fact(s) of earlier edits left the checkpoint's stored facts.")
