"""The forms that a model has had. No torch here."""

from dataclasses import dataclass
from typing import Any, Self

from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.checkpoints.gguf_files import GgufFile
from tllm.ops.core.errors import import_extra
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.models.compression import ROUNDINGS, quantize_like, quantize_model
from tllm.ops.core.storage.lineage import step_name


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
