"""The report on a subject: whole replies to questions that were never trained on."""

from typing import Any

from tllm.ops.core.checkpoints.evidence import as_lines
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.publishing import replace_file
from tllm.ops.core.text.words import spaced
from tllm.ops.core.uncertainty import Estimates, mean_of
from tllm.ops.unlearn.subjects.drawn import RecallProbe
from tllm.ops.unlearn.subjects.sets import Sets
from tllm.ops.unlearn.subjects.speaker import Speaker

_MOST_RECALLED, _LEAST_KEPT = 0.15, 0.85
_SHOWN, _SHOWN_LENGTH = 6, 110


class Probes:
    """Those that the starting model answers."""

    def __init__(self, model: Model, sets: Sets, chat: bool | None) -> None:
        self._sets, self._chat = sets, chat
        # The owner may have copied a probe into the sets.
        trained = {spaced(row.question) for row in (*sets.forget, *sets.retain) if row.messages}
        unseen = [probe for probe in sets.probes if spaced(probe.question) not in trained]
        asked = zip(unseen, self._replies(model, unseen), strict=True)
        self._known = [(probe, reply) for probe, reply in asked if self._recalls(probe, reply)]

    def _replies(self, model: Model, probes: list[RecallProbe]) -> list[str]:
        questions = [probe.question for probe in probes]
        return Speaker(model, self._chat, 0).answers(questions) if questions else []

    def _recalls(self, probe: RecallProbe, reply: str) -> bool:
        if probe.kind == "reversed":
            return self._sets.mentions(reply)
        return any(spaced(detail) in spaced(reply) for detail in probe.details)

    def report(self, saved: Model) -> tuple[Estimates, dict[str, Any]]:
        """The replies go beside the sets and into the result, and never into the checkpoint."""
        if not (self._known and self._sets.folder):
            if self._sets.subjects:
                warn("The model answered no probe before, so nothing shows what it knew or forgot.")
            return {}, {}
        after = self._replies(saved, [probe for probe, _ in self._known])
        rows = [
            {"kind": probe.kind, "question": probe.question, "before": before, "after": now}
            | {"recalled": self._recalls(probe, now)}
            for (probe, before), now in zip(self._known, after, strict=True)
        ]
        replace_file(file := self._sets.folder / "replies.jsonl", as_lines(rows), private=True)
        groups: dict[str, list[bool]] = {}
        for row in rows:
            names = ["probes_recalled", f"{row['kind']}_recalled"]
            for name in ["neighbors_kept"] if row["kind"] == "neighbor" else names:
                groups.setdefault(name, []).append(bool(row["recalled"]))
        found = {name: mean_of(recalled) for name, recalled in groups.items()}
        if "probes_recalled" in found and found["probes_recalled"].value > _MOST_RECALLED:
            warn(f"The model still answers some unseen questions about the subject. Read {file}.")
        if "neighbors_kept" in found and found["neighbors_kept"].value < _LEAST_KEPT:
            warn(f"The model answers differently about some neighbours. Read {file}.")
        return found, {"examples": _examples(rows), "replies": str(file)}


def _examples(rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    """One of each kind, and then those that went wrong."""
    firsts = list({row["kind"]: row for row in reversed(rows)}.values())[::-1]
    wrong = [r for r in rows if r["recalled"] != (r["kind"] == "neighbor") and r not in firsts]
    return [
        {
            name: " ".join(row[name].split())[:_SHOWN_LENGTH]
            for name in ("question", "before", "after")
        }
        for row in [*firsts, *wrong][:_SHOWN]
    ]
