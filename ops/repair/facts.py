"""The facts that an edit restores better than replay does, and the model that it starts from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints.depth import added_blocks
from tllm.ops.core.checkpoints.evidence import stored_rows
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.saving import changed_tensors, round_adapter, save_checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage.lineage import Retirement
from tllm.ops.edit.drills import with_probes
from tllm.ops.edit.facts.records import listed_row
from tllm.ops.edit.gates.gating import clear_blocks, clear_units
from tllm.ops.edit.gates.layout import ROLE
from tllm.ops.edit.history import LiveFact, gate_units, live_facts, stored_facts
from tllm.ops.edit.scoring.probes import ASKING
from tllm.ops.edit.weights import Weights

_MOST_REPLAYED = 50  # lost statements
_TESTS = {"paraphrases": "paraphrase", "neighbors": "neighbor"}
_REASON = "its facts were taught again, and that edit has a claim of its own"


def _lost(source: Checkpoint, entries: Sequence[Entry]) -> list[LiveFact]:
    """Gates that tuning has worn must be built again, and they are all built together."""
    live, lost = list(live_facts(source).values()), []
    broken = [e for e in entries if e.status == "broken" and e.claim.check.startswith("edit.")]
    worn = {e.number for e in broken if e.claim.check.removeprefix("edit.") in ASKING}
    gated = [one for one in live if one.fact.chat and not (one.written or one.fact.units)]
    for entry in (e for e in broken if e.claim.check == "edit.efficacy"):
        own = [one for one in live if one.step == entry.number and one not in gated]
        if (1 - (entry.now or 0)) * len(own) > _MOST_REPLAYED:
            lost += own
    return [*gated, *lost] if lost or any(one.step in worn for one in gated) else []


def save_without_gates(source: Checkpoint, options: RunOptions, folder: Path) -> None:
    """Worn gates can open on ordinary text, and an edit would take that for the model's own."""
    model = load_model(source, options.replace(dtype="float32"))
    round_adapter(model, source, "auto")
    weights = Weights(model, source, source.dtype)
    clear_units(model, weights, gate_units(source))
    clear_blocks(model, weights, added_blocks(source).get(ROLE, []))
    save_checkpoint(source, changed_tensors(model, source, weights.changed), folder)


def to_teach_again(
    source: Checkpoint, entries: Sequence[Entry]
) -> tuple[list[dict[str, Any]], list[Retirement]]:
    """Rows for `edit`, with the owner's own tests, and the claims that the new edit replaces."""
    lost, tests = _lost(source, entries), {}
    for entry in entries:
        if entry.claim.check == "edit.efficacy" and (path := entry.files.get("facts")):
            for fact, row in zip(
                stored_facts(path), map(with_probes, stored_rows(path)), strict=True
            ):
                tests[fact.key] = {
                    name: [probe["prompt"] for probe in row["probes"] if probe["kind"] == kind]
                    for name, kind in _TESTS.items()
                }
    keys = {one.fact.key for one in lost}
    staying = {one.step for key, one in live_facts(source).items() if key not in keys}
    emptied = sorted({one.step for one in lost} - staying)
    return (
        [listed_row(one.fact) | tests.get(one.fact.key, {}) for one in lost],
        [Retirement(step=number, check="perplexity_ratio", reason=_REASON) for number in emptied],
    )
