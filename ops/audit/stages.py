"""The forms that a model has had, and those of their checkpoints that exist. No torch here."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tllm.ops.core.checkpoints.architectures import UnknownArchitectureError
from tllm.ops.core.checkpoints.files import ModelFiles, open_model_files
from tllm.ops.core.checkpoints.gguf_files import GgufFile, open_to_read
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.models.compression import ROUNDINGS, quantize_like, quantize_model
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.hub import cached_models
from tllm.ops.core.storage.lineage import FILE_NAME, read_json, read_lineage, step_name
from tllm.ops.core.storage.places import remembered_place

_KEPT_SIZES = ("vocab_size", "hidden_size", "n_embd")  # no step changes them


@dataclass(frozen=True)
class Rounding:
    """One of --quantize's ways, or else the type of each tensor of a GGUF file."""

    kind: str
    types: tuple[tuple[str, str], ...] = ()

    @classmethod
    def named(cls, quantize: int | str) -> Self:
        if isinstance(quantize, int):
            return cls(f"int{quantize}")
        import_extra("gguf", "gguf")
        return cls(quantize)

    @classmethod
    def of(cls, file: GgufFile) -> Self | None:
        types = tuple((name, tensor.dtype) for name, tensor in file.by_parameter.items())
        return cls(file.format, types) if file.is_quantized else None

    @property
    def label(self) -> str:
        return f"{self.kind.removeprefix('int')} bits" if self.kind in ROUNDINGS else self.kind

    def apply(self, model: Any) -> None:
        if self.types:
            quantize_like(model.net, dict(self.types))
        else:
            quantize_model(model, self.kind)


@dataclass(frozen=True, eq=False)
class Deployment:
    settings: EndpointSettings
    name: str | None  # its own for the model


@dataclass(frozen=True)
class Stage:
    name: str  # of the change that led to it
    number: int  # of the last step at or before it
    weights: str
    is_step: bool = False
    rounding: Rounding | None = None  # that the change involved
    is_simulated: bool = False  # `weights` are those before it, and audit rounds them itself
    server: Deployment | None = None  # `weights` are those that it is said to run
    is_shipped: bool = False  # a GGUF file or a server, whose weights cannot have a step's hash

    @property
    def is_gap(self) -> bool:
        """Whether another tool changed weights that should have been a step's."""
        return not (self.is_step or self.is_simulated or self.is_shipped)


def list_stages(
    checkpoint: ModelFiles, rounding: Rounding | None, server: Deployment | None = None
) -> list[Stage]:
    """Oldest first. A gap between two hashes is a stage of its own."""
    stages: list[Stage] = []

    def reach(weights: str, number: int) -> None:
        if not stages:
            stages.append(Stage("the start", number, weights))
        elif stages[-1].weights != weights:
            stages.append(Stage(f"a change outside tllm after step {number}", number, weights))

    steps = checkpoint.lineage.steps
    for number, step in enumerate(steps, 1):
        reach(step.weights_before, number - 1)
        stages.append(Stage(step_name(number, step), number, step.weights_after, is_step=True))
    weights, number = checkpoint.weights_hash, len(steps)
    if stages and isinstance(checkpoint, GgufFile):
        name, own = f"conversion to GGUF ({checkpoint.format})", Rounding.of(checkpoint)
        stages.append(Stage(name, number, weights, rounding=own, is_shipped=True))
    reach(weights, number)
    if server:
        known = rounding or stages[-1].rounding
        stages.append(
            Stage("the server", number, weights, rounding=known, server=server, is_shipped=True)
        )
    elif rounding:
        name = f"rounding to {rounding.label}"
        stages.append(Stage(name, number, weights, rounding=rounding, is_simulated=True))
    return stages


def open_any(reference: Place, base: str | None = None) -> ModelFiles:
    """A language model with any patch or adapter, a GGUF file, or a full model of another kind."""
    try:
        checkpoint = open_to_read(reference, base, encoders=True)
        _ = checkpoint.architecture  # which refuses other kinds
        return checkpoint
    except UnknownArchitectureError:
        if base is not None:
            raise
        return open_model_files(reference)


class Shelf:
    """Checkpoints in some folders, found by their weights. A lineage names no paths."""

    def __init__(self, present: ModelFiles, named: Sequence[Path]) -> None:
        beside = [present.lineage_folder.parent, present.folder.parent]
        self._present, self._named = present, named
        self._folders = list(dict.fromkeys([*named, *beside]))

    def _candidates(self, weights: str) -> Iterator[Path]:
        """Hashing takes time, so a folder must say that it has them, or be named by the user."""
        for folder in self._folders:
            for file in [*folder.glob(FILE_NAME), *sorted(folder.glob(f"*/{FILE_NAME}"))]:
                with suppress(InputError, OSError):  # a neighbour's faults are not this audit's
                    if any(
                        s.weights_after == weights for s in read_lineage(file.parent).steps[-1:]
                    ):
                        yield file.parent
        yield from (folder for folder in self._named if not (folder / FILE_NAME).exists())
        if any(step.weights_before == weights for step in self._present.lineage.steps[:1]):
            yield from self._originals(weights)

    def _originals(self, weights: str) -> Iterator[Path]:
        """Where the model before the first step may be. Nothing is downloaded."""
        present = self._present
        if present.kind in {"patch", "adapter"}:
            yield present.base_folder
        if remembered := remembered_place(weights):
            yield remembered
        for folder in cached_models():
            with suppress(InputError):
                config = read_json(folder / "config.json")
                if all(config.get(key) == present.config.get(key) for key in _KEPT_SIZES):
                    yield folder

    def find(self, weights: str) -> ModelFiles | None:
        if weights == self._present.weights_hash:
            return self._present
        for folder in self._candidates(weights):
            with suppress(InputError, OSError):
                if (found := open_any(folder)).weights_hash == weights:
                    return found
        return None
