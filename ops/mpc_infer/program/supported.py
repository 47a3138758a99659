"""Which models private inference takes. No torch here."""

from typing import Literal

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import RunOptions
from tllm.ops.core.settings import Place

MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2")
ACTIVATION_NAMES: dict[str, Literal["gelu", "gelu_tanh", "silu"]] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}


def open_supported(model: Place, options: RunOptions) -> Checkpoint:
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
