"""Which records `dp-tune` has read, so that any later use of one is noticed.

A lineage gets only a ledger's random id. What links that to the data stays on this machine.
"""

import json
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from tllm.ops.core.storage import state
from tllm.ops.core.storage.lineage import Step
from tllm.ops.core.storage.provenance import Provenance

LEDGER_SUFFIX = ".ledger"
EPSILON = "dp.epsilon"
_COPY = "copy.ledger"


def ledger_folder(ledger_id: str) -> Path:
    return state.entry("ledgers", ledger_id)


def ledger_copy(ledger_id: str) -> Path:
    """This machine's own, which outlives a ledger that is deleted or restored from a backup."""
    return ledger_folder(ledger_id) / _COPY


def is_known(ledger_id: str) -> bool:
    return (ledger_folder(ledger_id) / state.RECORDS).exists()


def remember_private(records: Set[int], ledger_id: str) -> None:
    folder = ledger_folder(ledger_id)
    state.keep_records(folder, records | (state.kept_records(folder) or set()))


def copies_holding(records: Set[int]) -> list[Path]:
    """Of the ledgers that cover any of the records. One that is about to begin has no file yet."""
    folders = sorted(ledger_folder("").parent.glob("*")) if records else []
    return [f / _COPY for f in folders if not records.isdisjoint(state.kept_records(f) or ())]


def ledgers_beside(sources: Iterable[str]) -> list[Path]:
    """Those in the default place for these files, or for a folder that holds them."""
    files = [Path(source).expanduser().resolve() for source in sources]
    guarded = {place for file in files if file.is_file() for place in (file, *file.parents)}
    beside = (Path(f"{place}{LEDGER_SUFFIX}") for place in sorted(guarded))
    return [path for path in beside if _id_in(path)]


def _id_in(ledger: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError), ledger.open("rb") as file:
        return str(json.loads(file.readline(4096))["id"])
    return None


def guarding_ledgers(read: Provenance) -> list[str]:
    """The ids of the ledgers that guard anything that was read."""
    ledgers = [*copies_holding(read.read), *ledgers_beside(read.sources)]
    return sorted({found for path in ledgers if (found := _id_in(path))})


def claimed_ledgers(steps: Iterable[Step]) -> list[str]:
    claims = (claim for step in steps for claim in step.claims if claim.check == EPSILON)
    return list(dict.fromkeys(str(claim.parameters.get("ledger_id")) for claim in claims))
