"""Find the models that a fingerprint is made from or tested on, and check them. No torch here."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints.files import (
    Checkpoint,
    ModelFiles,
    find_model,
    open_checkpoint,
    open_model_files,
)
from tllm.ops.core.checkpoints.weight_files import read_tensors
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import read_json
from tllm.ops.fingerprint.key import models_needed
from tllm.ops.fingerprint.settings import ALPHA, Kind

_HEADS: dict[str, Kind] = {
    "ForSequenceClassification": "text-classifier",
    "ForImageClassification": "image-classifier",
}
_MARKERS = ("config.json", "adapter_config.json", "tllm-patch.json")


@dataclass(frozen=True)
class ModelSource:
    name: str
    kind: Kind
    folder: Path
    labels: list[str]  # a classifier's, in its own order
    checkpoint: Checkpoint | None = None  # a causal model's

    @cached_property
    def files(self) -> ModelFiles:
        return self.checkpoint or open_model_files(self.folder)

    @property
    def weights_hash(self) -> str:
        return self.files.weights_hash

    @property
    def ancestry(self) -> set[str]:
        """Its own weights, and all that it is known to come from."""
        earlier = (step.weights_before for step in self.files.lineage.steps)
        return {self.weights_hash, self.files.base_hash, *earlier}

    @property
    def snapshots(self) -> list["ModelSource"]:
        """The checkpoints that a Trainer leaves inside its output."""
        folders = sorted(filter(_is_model, self.folder.glob("checkpoint-*")))
        return [open_subject(folder) for folder in folders]

    def check_like(self, kind: Kind, labels: Sequence[str]) -> None:
        if self.kind != kind:
            raise InputError(
                f"{self.name} is of the kind '{self.kind}', but the key's is '{kind}'."
            )
        if missing := sorted(set(labels) - set(self.labels)):
            raise InputError(
                f"{self.name} has no label '{missing[0]}'. Labels are matched by name, so give "
                "every model the same ones in its config's id2label."
            )


@dataclass(frozen=True)
class Population:
    protected: ModelSource
    snapshots: list[ModelSource]
    fitting: list[ModelSource]
    calibrating: list[ModelSource]
    base: str | None  # if there is one, all that calibrate are fine-tunes of it
    unlike: list[ModelSource]  # those that are not comparable with the protected one


def split(
    peers: list[ModelSource], seed: int, spare: int = 0
) -> tuple[list[ModelSource], list[ModelSource]]:
    """Models to fit on, beside `spare` others, and models to calibrate on.

    A p-value comes first, if one is in reach.
    """
    extra = len(peers) - models_needed(ALPHA)
    count = min(extra, len(peers) // 4) if extra > -bool(spare) else len(peers) // 2
    count = max(count, not spare)
    shuffled = random.Random(seed).sample(peers, len(peers))
    return shuffled[:count], shuffled[count:]


def _is_model(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in _MARKERS)


def _labels(config: dict[str, Any], where: str) -> list[str]:
    # Configs leave out the two labels that transformers assumes.
    named = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    try:
        labels = [str(named[str(index)]) for index in range(len(named))]
    except (KeyError, TypeError):
        raise InputError(f"{where}: id2label must name the labels 0, 1, 2 and so on.") from None
    if len(labels) < 2:
        raise InputError(f"{where} has one output. A classifier needs at least two labels.")
    return [f"{label} #{at}" if label in labels[:at] else label for at, label in enumerate(labels)]


def open_subject(reference: Place, base: str | None = None) -> ModelSource:
    name, folder = os.fspath(reference), find_model(reference)
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    classes = str(config.get("architectures"))
    if (kind := next((kind for head, kind in _HEADS.items() if head in classes), None)) is None:
        checkpoint = open_checkpoint(reference, base)
        return ModelSource(name, "causal", checkpoint.folder, [], checkpoint)
    read_tensors(folder)
    return ModelSource(name, kind, folder, _labels(config, name))


def open_all(references: Sequence[Place]) -> list[ModelSource]:
    """A folder that is no model stands for the models in it."""
    found = []
    for reference in references:
        folder = Path(reference).expanduser()
        inside = [] if _is_model(folder) else sorted(filter(_is_model, folder.glob("[!.]*")))
        found += [open_subject(place) for place in inside] or [open_subject(reference)]
    return found


def check_independent(protected: ModelSource, others: Sequence[ModelSource]) -> None:
    """A relative among them would blunt the key, and a repeat would overstate the p-value."""
    seen: dict[str, str] = {}
    for other in others:
        if protected.weights_hash in other.ancestry:
            raise InputError(f"--independent {other.name} is, or comes from, the protected model.")
        if other.weights_hash in seen:
            raise InputError(
                f"--independent {other.name} has the same weights as {seen[other.weights_hash]}. "
                "Each must come from its own training run."
            )
        seen[other.weights_hash] = other.name
