"""Mend a saved checkpoint with a merged LoRA, for steps that have no loop to replay claims in."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.generation.own_text import sampled_replies, sampled_text
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.keeping.practice import Practice, reader
from tllm.ops.core.keeping.protection import Protection
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.lifecycle.method import Findings, Method
from tllm.ops.core.lifecycle.outputs import Destination
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import log
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.training.export import export, merged_weights
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.rehearsal import mend
from tllm.ops.core.training.settings import Defaults, TrainPlan, TrainSettings, make_plan
from tllm.ops.core.training.trainable import TrainableModel

Practices = dict[Practice, Entry | None]  # each with the claim that it serves
MENDING_STEPS = 200
_DEFAULTS = Defaults(lr=1e-5, batch_size=1, epochs=1, schedule="linear")
_RANK, _ANCHORS, _SEED = 32, 36, 2_000


def mending_plan(
    source: Checkpoint, steps: int, frozen_layers: int, rank: int = _RANK
) -> TrainPlan:
    settings = TrainSettings(steps=steps, lora_rank=rank or None)
    return replace(
        make_plan(settings, _DEFAULTS, source.architecture, 1), frozen_layers=frozen_layers
    )


def practised(model: Model, drills: Sequence[tuple[Entry | None, Drill]]) -> Practices:
    return {Practice(reader(model), drill): entry for entry, drill in drills if drill.examples}


def slipped_in(model: Model, practices: Practices) -> list[Entry | None]:
    return [entry for practice, entry in practices.items() if practice.slipped(reader(model))]


def anchors(model: Model, seed: int, *, text: bool = True) -> list[Drill]:
    """They hold the model's ordinary behaviour still, which is all that shows of unknown data."""
    makers = (sampled_replies, *[sampled_text] * text)
    return [Drill("same", make(model, _ANCHORS, _SEED + seed)) for make in makers]


def mend_checkpoint(
    model: Model,
    source: Checkpoint,
    practices: Sequence[Practice],
    plan: TrainPlan,
    options: RunOptions,
    folder: Path,
) -> tuple[int, set[Practice]]:
    """Takes over `model`, the loaded `source`. Gives the steps, and the drills that needed them.

    With no steps, nothing is written.
    """
    with torch.enable_grad():
        merged, trainable = merged_weights(model, source), TrainableModel(model, plan, options.seed)
        rows, strained = mend(trainable, practices, plan, options.seed)
        tuned = trainable.tuned()
        trainable.close()
    if rows:
        out = Destination(folder, force=False, resume=False)
        job = TrainingJob(checkpoint=source, settings=TrainSettings(), options=options, out=out)
        export(job, plan, tuned, merged, folder)
    return len(rows), strained


class Mendable(Method[Checkpoint]):
    """A method that writes a language model without the training loop."""

    source: Checkpoint
    own_checks: str | None = None  # how the names begin of those that it keeps by its own means

    @property
    def lessons(self) -> Lessons:
        return Lessons()

    def own_drills(self, saved: Model) -> list[Drill]:
        """What it achieved, for mending to leave alone."""
        return []

    def freeze(self, layers: int) -> None:
        """Leave the lowest layers alone, if it has the choice."""

    def frozen_layers(self) -> int:
        """Those that its own result needs untouched."""
        return 0


class Protected(Method[Checkpoint]):
    """The method, and then mending, if its saved weights have let an earlier claim slip."""

    def __init__(self, inner: Mendable, options: RunOptions) -> None:
        self._inner, self._options = inner, options
        self.protection = Protection(inner.source, options, inner.lessons, inner.own_checks)
        inner.freeze(self.protection.frozen_layers)
        self.source, self.needed_bytes = inner.source, inner.needed_bytes
        self._slipped: list[Entry | None] = []
        self._steps = 0

    def plan(self) -> dict[str, Any]:
        return self._inner.plan() | self.protection.details()

    def run(self, space: Workspace) -> Checkpoint | None:
        saved = self._inner.run(space)
        if saved is None or not self.protection:
            return saved
        log.info("Checking the earlier claims.")
        model = self._load(self._inner.source)
        practices = practised(model, self.protection.drills(model))
        del model
        self._slipped = slipped_in(model := self._load(saved), practices)
        # An adapter or a patch has no place for the change, and other ranks have left.
        if not self._slipped or saved.kind != "full" or ranks.world_size() > 1:
            return saved
        log.info(f"Mending {', '.join(dict.fromkeys(e.name for e in self._slipped if e))}.")
        own = [*self._inner.own_drills(model), *anchors(model, self._options.seed)]
        held = [*practices, *practised(model, [(None, drill) for drill in own])]
        self._rewrite(model, saved, held, space.scratch)
        del model
        saved = open_checkpoint(space.staged)
        self._slipped = slipped_in(self._load(saved), practices)
        return saved

    def _load(self, checkpoint: Checkpoint) -> Model:
        gc.collect()  # one model in memory at a time
        return load_model(checkpoint, self._options.replace(dtype="auto"))

    def _rewrite(
        self, model: Model, saved: Checkpoint, held: list[Practice], scratch: Path
    ) -> None:
        frozen = max(self.protection.frozen_layers, self._inner.frozen_layers())
        plan, options = (
            mending_plan(saved, MENDING_STEPS, frozen),
            self._options.replace(dtype="auto"),
        )
        scratch.mkdir()
        self._steps, _ = mend_checkpoint(model, saved, held, plan, options, scratch)
        for path in scratch.glob("*.safetensors"):
            path.replace(saved.folder / path.name)

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        found = self.protection.report(self._inner.measure(saved, space), self._slipped)
        mended = {"mending_steps": self._steps} if self._steps else {}
        self.settings = self._inner.settings | mended
        return replace(found, details=found.details | mended)
