"""Run claims' checks on one form of a model."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tllm.ops.audit.stages import Rounding, Stage
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.lifecycle.checks import CHECKS, Case, Measured, SupersededError
from tllm.ops.core.lifecycle.entries import DAMAGE, Entry, worded_as_then
from tllm.ops.core.progress import log

Work = Callable[[Any, Case], Any]


class Failure(str):
    """Why a check gave no result."""


def attempt(
    work: Work, model: Any, entry: Entry, source: ModelFiles, memo: dict[Any, Any] | None = None
) -> Any:
    try:
        with torch.no_grad(), worded_as_then(entry):
            return work(model, replace(entry, source=source, memo=memo))
    except SupersededError as error:
        entry.status, entry.note = "superseded", str(error)
        return Failure(error)
    except DAMAGE as error:
        cause = first_line(error)
        return Failure(
            cause if isinstance(error, InputError) else f"its record is damaged ({cause})"
        )


def on_model(
    source: ModelFiles, rounding: Rounding | None, works: dict[Entry, Work]
) -> dict[Entry, Any]:
    """Each result or `Failure`. The model is loaded once for each way of loading it."""
    found: dict[Entry, Any] = {}
    for load in dict.fromkeys(CHECKS[entry.claim.check].load for entry in works):
        own = [entry for entry in works if CHECKS[entry.claim.check].load is load]
        gc.collect()  # one model in memory at a time
        model = load(source, own[0].options.replace(dtype="auto"))
        if rounding and not hasattr(model, "blocks"):
            found |= dict.fromkeys(own, Failure("--quantize cannot round this kind of model"))
        else:
            if rounding:
                rounding.apply(model)
            memo: dict[Any, Any] = {}
            found |= {entry: attempt(works[entry], model, entry, source, memo) for entry in own}
        del model
    return found


class Measurer:
    """Each claim's value at a stage, or why it has none. Nothing is measured twice."""

    def __init__(self) -> None:
        self._known: dict[Stage, dict[Entry, Measured | str]] = {}

    def __call__(
        self, source: ModelFiles, stage: Stage, wanted: Sequence[Entry]
    ) -> list[Measured | str]:
        known = self._known.setdefault(stage, {})
        if works := {e: CHECKS[e.claim.check].measure for e in wanted if e not in known}:
            log.info(f"Measuring {len(works)} claim(s) after {stage.name}.")
            rounding = stage.rounding if stage.is_simulated else None
            for entry, x in on_model(source, rounding, works).items():
                known[entry] = x if isinstance(x, Measured | str) else Measured(float(x))
        return [known[entry] for entry in wanted]

    def take(self, stage: Stage, found: dict[Entry, Measured | str]) -> None:
        """Values that were measured some other way."""
        self._known.setdefault(stage, {}).update(found)

    def known(self, stage: Stage, entry: Entry) -> Measured:
        found = self._known[stage][entry]
        assert isinstance(found, Measured)
        return found
