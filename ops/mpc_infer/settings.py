"""The settings of private inference, and which models it takes. No torch here."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.checkpoints import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError, check_choice, check_range
from tllm.ops.core.options import RunOptions

Protocol = Literal["soal", "baseline"]
File = str | os.PathLike[str]

DEALER_ADDRESS, SERVER_ADDRESS = "127.0.0.1:7461", "127.0.0.1:7462"
MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2")
ACTIVATION_NAMES: dict[str, Literal["gelu", "gelu_tanh", "silu"]] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """The owner's choices. Each field is the flag of the same name."""

    protocol: Protocol = "soal"
    calibration: File | None = None
    margin: float = 2.0
    exact: bool = False
    release_logits: bool = False

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, get_args(Protocol))
        check_range(self, "margin", least=1, most=1000)


@dataclass(frozen=True, kw_only=True)
class QuerySettings:
    """The client's choices."""

    max_new_tokens: int = 32
    chat: bool | None = None
    system: str | None = None
    pad_answer: bool = False
    score: bool = False

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", least=1)
        if self.system and self.chat is False:
            raise InputError("--system needs the chat template. Drop it, or drop --no-chat.")


@dataclass(frozen=True, kw_only=True)
class Network:
    """How a process connects. With no `identity` there is no TLS, and only loopback."""

    identity: File | None = None
    timeout: float = 120.0

    def __post_init__(self) -> None:
        check_range(self, "timeout", above=0, most=86400)


def open_supported(model: File, options: RunOptions) -> Checkpoint:
    checkpoint = open_checkpoint(model, options.base)
    kind, config = checkpoint.architecture.model_type, checkpoint.config
    if kind not in MODEL_TYPES:
        raise InputError(
            f"{model}: mpc-infer takes the model types {', '.join(MODEL_TYPES)}, not {kind}."
        )
    activation = config.get("activation_function" if kind == "gpt2" else "hidden_act", "silu")
    if activation not in ACTIVATION_NAMES:
        raise InputError(f"{model}: private inference has GELU and SiLU, but not {activation}.")
    return checkpoint
