"""The options that every operation takes."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HeadMode = Literal["cls", "spatial", "whole"]  # where a head's output is zeroed
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where and how an operation runs. Each field is the flag of the same name."""

    seed: int = 0
    device: str = "auto"
    device_map: Literal["auto"] | None = None
    dtype: Dtype = "auto"
    base: str | None = None
    dry_run: bool = False
    require: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. A temperature of zero is greedy decoding."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    stop_at_end: bool = True
    repetition_penalty: float = 1.0
