"""What a checkpoint's earlier edits mean for this one, and what this one leaves for later."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints import Checkpoint
from tllm.ops.core.lineage import Claim
from tllm.ops.core.progress import warn
from tllm.ops.core.prose import perplexity_claim
from tllm.ops.core.records import Record, read_records
from tllm.ops.edit.facts import Fact

_RATE_TOLERANCE = 0.05


def original_weights(checkpoint: Checkpoint) -> str:
    """The hash of the weights before an unbroken run of edits that ends at these.

    Edits aim to leave ordinary text alone, so the original's statistics still describe it.
    """
    weights = checkpoint.weights_hash
    for step in reversed(checkpoint.lineage.steps):
        if step.command != "edit" or step.weights_after != weights:
            break
        weights = step.weights_before
    return weights


def earlier_facts(checkpoint: Checkpoint, facts: Sequence[Fact]) -> list[Fact]:
    """Facts from earlier edits, apart from those whose prompt has since been given a new target."""
    evidence = checkpoint.evidence()
    latest: dict[str, Fact] = {}
    for step in checkpoint.lineage.steps:
        for claim in step.claims:
            if step.command == "edit" and claim.check == "edit.efficacy":
                name = claim.files.get("facts", "")
                if name not in evidence:
                    warn(f"The model's {name} is missing, so its facts are not protected.")
                    continue
                latest |= {fact.prompt: fact for fact in stored_facts(evidence[name])}
    replaced = {fact.prompt for fact in facts}
    return [fact for prompt, fact in latest.items() if prompt not in replaced]


def stored_facts(path: Path) -> list[Fact]:
    return read_records(path, _stored_fact, ["prompt"])


def _stored_fact(record: Record) -> Fact:
    prompt, subject, start = (
        record.text("prompt"),
        record.text("subject"),
        record.get("subject_start"),
    )
    if not isinstance(start, int) or start < 0 or not prompt.startswith(subject, start):
        raise record.refusal("'subject_start' does not point at the subject. Restore the file.")
    span = (start, start + len(subject))
    return Fact(prompt, record.text("target"), span, record.where, chat=bool(record.get("chat")))


def write_claims(
    folder: Path,
    report: str,
    rows: Sequence[dict[str, Any]],
    metrics: dict[str, Any],
    *,
    sampled_text: Sequence[Sequence[int]] | None,
    loss_before: float,
    windows: int,
) -> list[Claim]:
    """Store what a later check needs. The user's own corpus may be private, so it is left out."""
    _write_rows(folder / report, rows)
    files = {"facts": report}
    text = {}
    if sampled_text is not None:
        text["text"] = report.replace("facts.jsonl", "text.jsonl")
        _write_rows(folder / text["text"], [{"tokens": tokens} for tokens in sampled_text])
    claims = [
        Claim(
            check=f"edit.{name}",
            value=metrics[name],
            tolerance=_RATE_TOLERANCE,
            files=files | extra,
        )
        for name, extra in (
            ("efficacy", {}),
            ("paraphrase", {}),
            ("prefix", text),
            ("locality", {}),
        )
        if metrics[name] is not None
    ]
    return [*claims, perplexity_claim(metrics["perplexity_ratio"], loss_before, windows, text)]


def _write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
