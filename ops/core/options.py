"""The options that every operation takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from tllm.ops.core.progress import log
from tllm.ops.core.settings import DataFile, Flag, Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HeadMode = Literal["cls", "spatial", "whole"]  # where a head's output is zeroed
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def unnamed_model(model: str = DEFAULT_MODEL) -> str:
    """The model that stands in where the user has named none. They are told which."""
    log.info(f"Using the model {model}. Choose another with --model.")
    return model


class RunOptions(Settings):
    """Where and how an operation runs."""

    base: Annotated[str | None, Flag("MODEL")] = None
    """The base of a patch or an adapter, or in `fingerprint` of any fine-tune."""
    seed: Annotated[int, Field(ge=0, le=2**32)] = 0
    """Seed for every random choice."""
    device: str = "auto"
    """Where to compute: auto, cpu, cuda, cuda:1, mps, ..."""
    device_map: Literal["auto"] | None = None
    """Spread a large model over all GPUs."""
    dtype: Dtype = "auto"
    """Type to save weights in; auto keeps the input's. By default, CPUs compute in float32."""
    dry_run: bool = False
    """Check the inputs and print the plan."""
    require: Annotated[tuple[str, ...], Flag("CHECK")] = ()
    """Exit with 3 unless, say, 'efficacy>=0.9'."""


class KeepSettings(Settings):
    """What an operation that changes weights does about earlier steps' claims."""

    keep_claims: bool = True
    """Keep earlier facts, forgetting, steering and watermarks, unless new data contradicts them."""
    given: Annotated[Mapping[str, DataFile] | None, Flag("NAME=PATH", name="with")] = None
    """Data or a key that keeping a claim needs, if it has moved. The names are audit's."""


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. A temperature of zero is greedy decoding."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    stop_at_end: bool = True
    repetition_penalty: float = 1.0
