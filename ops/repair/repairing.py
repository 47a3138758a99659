"""A repair from end to end: audit, teach lost facts again, train the rest back, and audit again."""

import gc
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tllm.ops.audit.job import audit
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.keeping.drills import KEEPERS
from tllm.ops.core.keeping.protection import keepable
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.lifecycle.memory import estimate
from tllm.ops.core.lifecycle.method import Findings, Method
from tllm.ops.core.models.loading import check_loadable, load_model
from tllm.ops.core.models.saving import changed_tensors, round_adapter, save_checkpoint, saved_size
from tllm.ops.core.options import KeepSettings
from tllm.ops.core.progress import Stopwatch, log, warn
from tllm.ops.core.results import Requirement, Result
from tllm.ops.core.storage.lineage import (
    FILE_NAME,
    Retirement,
    new_step,
    write_lineage,
)
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.training.memory import WorkingSet, training_peak
from tllm.ops.core.training.mending import mend_checkpoint, mending_plan
from tllm.ops.edit.job import edit_facts
from tllm.ops.edit.settings import EditSettings
from tllm.ops.repair import teachers
from tllm.ops.repair.facts import save_without_gates, to_teach_again
from tllm.ops.repair.inputs import RepairJob

_ROUNDS = 3  # they may take a sixth of the steps, a third, and the rest


class Repairing(Method[Checkpoint]):
    source: Checkpoint  # moves on to the edit's output, if there is an edit

    def __init__(self, job: RepairJob) -> None:
        self._job, self.source, self._timed = job, job.checkpoint, Stopwatch()
        self.needed_bytes = 3 * saved_size(job.checkpoint, job.options.dtype)
        self.settings = {"steps": 0, "replayed_tests": []}
        self._retirements: list[Retirement] = []
        self._taught = self._steps = 0
        self._tests: set[tuple[int, str]] = set()  # the claims whose own prompts were trained on

    def plan(self) -> dict[str, Any]:
        job, source = self._job, self.source
        check_loadable(source, job.options)
        entries = keepable(source, job.given, job.options)
        for entry in (entry for entry in entries if entry.status):
            warn(f"Repair can neither mend nor keep {entry.name}: {entry.note}.")
        if not job.options.dry_run:
            return {}
        peak = training_peak(source, job.options, mending_plan(source, job.steps, 0), WorkingSet())
        claims = [{"check": e.claim.check, "obstacle": e.note or None} for e in entries]
        return {"model": str(source.folder), "claims": claims, "estimate": estimate(peak)}

    def run(self, space: Workspace) -> Checkpoint:
        self._before = self._latest = self._audit(self.source)
        worn = [entry for entry in self._entries(self.source) if not teachers.is_rounding(entry)]
        facts, retirements = to_teach_again(self.source, worn)
        if facts:
            self._teach(facts, space.scratch)
            self._retirements = retirements
            for found in retirements:
                warn(f"Retiring step {found.step}'s {found.check}, since {found.reason}.")
            self._latest = self._audit(self.source)
        return self._train_back(space)

    def _train_back(self, space: Workspace) -> Checkpoint:
        """Replay only stands in for the checks, so the audit after a round may call for another."""
        current, staged = self.source, space.staged
        for number in range(_ROUNDS):
            entries = self._entries(current)
            if self._steps == self._job.steps or all(e.status != "broken" for e in entries):
                break
            (folder := space.scratch / f"round-{number}").mkdir(parents=True)
            with self._timed("train"):
                if not self._train(current, entries, folder, number + 1):
                    break
            if number:
                shutil.rmtree(current.folder)
            current = self._audited(folder)
        if current is not self.source:
            staged.rmdir()
            current.folder.rename(staged)
        else:
            self._copy(staged, self._job.options.dtype)
            if self._retirements or open_checkpoint(staged).weights_hash != current.weights_hash:
                self._audited(staged)
        (staged / FILE_NAME).unlink(missing_ok=True)
        return open_checkpoint(staged)

    def _add_step(self, folder: Path, settings: dict[str, Any], retired: list[Retirement]) -> None:
        hashes = self.source.weights_hash, open_checkpoint(folder).weights_hash
        step = new_step("repair", settings, self._job.options.seed, *hashes, [])
        write_lineage(folder, self.source.lineage, step.model_copy(update={"retired": retired}))

    def _audited(self, folder: Path) -> Checkpoint:
        """Under a lineage like the one that the output will get."""
        self._add_step(folder, self.settings, self._retirements)
        self._latest = self._audit(saved := open_checkpoint(folder))
        return saved

    def _audit(self, checkpoint: Checkpoint) -> Result:
        job = self._job
        base = str(checkpoint.base_folder) if checkpoint.kind != "full" else None
        gc.collect()
        with self._timed("audit"):
            return audit(
                checkpoint.folder,
                given=job.given,
                lineage=checkpoint.lineage_folder / FILE_NAME,
                search=job.search,
                quantize=job.quantize,
                allow_unchecked=True,
                options=job.reading.replace(base=base),
            )

    def _entries(self, checkpoint: Checkpoint) -> list[Entry]:
        """The claims that can be replayed, each with the latest audit's verdict."""
        rows = {(row["step"], row["check"]): row for row in self._latest.details["claims"]}
        retired = {(found.step, found.check) for found in self._retirements}
        entries = keepable(checkpoint, self._job.given, self._job.reading)
        for entry in (entry for entry in entries if entry.status is None):
            row = rows[key := (entry.number, entry.claim.check)]
            entry.status = "superseded" if key in retired else row["status"]
            entry.now, entry.broken_by = row["now"], row["broken_by"]
        return [entry for entry in entries if entry.status != "superseded"]

    def _copy(self, folder: Path, dtype: str) -> None:
        """The source as a full model."""
        source = self.source
        changed: Mapping[str, Tensor] = {}
        if source.adapter:
            model = load_model(source, self._job.reading.replace(dtype="float32"))
            round_adapter(model, source, dtype)
            changed = changed_tensors(model, source, {})
        save_checkpoint(source, changed, folder, dtype)

    def _teach(self, facts: Sequence[dict[str, Any]], scratch: Path) -> None:
        job, start = self._job, scratch / "start"
        log.info(f"Teaching {len(facts)} fact(s) again.")
        start.mkdir(parents=True)
        save_without_gates(self.source, job.reading, start)
        self._add_step(start, {"cleared_gates": True}, [])
        gc.collect()
        with self._timed("edit"):
            edit_facts(
                facts,
                scratch / "edited",
                model=start,
                settings=EditSettings(system=job.system, on_conflict="both"),
                keeping=KeepSettings(keep_claims=False),  # the training that follows sees to them
                options=job.reading.replace(require=("efficacy>=0",), dtype=job.options.dtype),
            )
        self.source, self._taught = open_checkpoint(scratch / "edited"), len(facts)

    def _train(
        self, source: Checkpoint, entries: Sequence[Entry], folder: Path, attempt: int
    ) -> int:
        # Each round draws other samples, and its learning rate falls to zero.
        options = self._job.options.replace(seed=(self._job.options.seed + attempt - 1) % 2**32)
        job = replace(self._job, search=[*self._job.search, self.source.folder], options=options)
        left = job.steps - self._steps
        allowed = left if attempt == _ROUNDS else min(left, math.ceil(job.steps * attempt / 6))
        log.info(f"Mending {', '.join(e.name for e in entries if e.status == 'broken')}.")
        for entry in entries:
            entry.options = job.reading
        frozen = max(KEEPERS[entry.claim.check].frozen_layers(entry) for entry in entries)
        practices = teachers.from_teachers(job, source, entries, attempt)
        gc.collect()  # one model in memory at a time
        model = load_model(source, job.reading)
        practices |= teachers.from_itself(job, model, entries, attempt)
        plan = mending_plan(source, allowed, frozen)
        steps, strained = mend_checkpoint(model, source, [*practices], plan, job.options, folder)
        tests = (practices[practice] for practice in strained if practice.drill.is_test)
        self._tests |= {(entry.number, entry.claim.check) for entry in tests if entry}
        self._steps += steps
        self.settings = {"steps": self._steps, "replayed_tests": sorted(map(list, self._tests))}
        return steps

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        after = self._latest
        before = {(row["step"], row["check"]): row for row in self._before.details["claims"]}
        claims = [
            {key: row[key] for key in ("step", "check", "status", "then")}
            | {"before": before.get((row["step"], row["check"]), {}).get("now")}
            | {key: row[key] for key in ("now", "note")}
            for row in after.details["claims"]
        ]
        for row in (row for row in claims if row["status"] == "broken"):
            remedy = (
                "Try more --steps" if row["check"] in KEEPERS else "Repair has no way to mend it"
            )
            warn(f"Step {row['step']}'s {row['check']} is still broken. {remedy}.")
        metrics = {name: count for name, count in after.metrics.items() if name != "weights_match"}
        metrics |= {"broken_before": self._before.metrics["broken"]}
        return Findings(
            metrics | {"facts_taught_again": self._taught, "steps": self._steps},
            details={"claims": claims, "stages": self._timed.stages},
            goals=[Requirement("broken", "<=", 0)],
            retirements=self._retirements,
        )
