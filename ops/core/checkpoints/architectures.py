"""The one table of model families, and the sizes that a config states. No torch here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tllm.ops.core.errors import InputError


@dataclass(frozen=True)
class Family:
    """Where a family keeps its parts."""

    name: str
    blocks: str = "model.layers"
    mlp_output: str = "mlp.down_proj"
    tail: tuple[str, ...] = ("model.norm",)  # from the last residual sum to the head, if present
    mlp_norm: str | None = None  # a norm between the MLP and the residual stream
    # A gated MLP's input matrices. Stacked, their rows are the activation's, then the multiplier's.
    gated_inputs: tuple[str, ...] = ()
    transposed: bool = False  # weights are stored [in, out]
    bias_switch: str | None = None  # a config key that gives every MLP projection a bias
    # An encoder's classifier: the layer before its tanh, and the last. {} is the base's prefix.
    encoder_head: tuple[str, ...] = ()
    mask_head: tuple[str, ...] = ()  # an encoder's modules that, in turn, predict a masked token
    first_position: int = 0

    @property
    def is_encoder(self) -> bool:
        return bool(self.mask_head)


_GATED = ("mlp.gate_proj", "mlp.up_proj")
_OPT_TAIL = ("model.decoder.final_layer_norm", "model.decoder.project_out")

FAMILIES = {
    "gpt2": Family("GPT-2", "transformer.h", "mlp.c_proj", ("transformer.ln_f",), transposed=True),
    "gptj": Family("GPT-J", "transformer.h", "mlp.fc_out", ("transformer.ln_f",)),
    "gpt_neox": Family(
        "GPT-NeoX", "gpt_neox.layers", "mlp.dense_4h_to_h", ("gpt_neox.final_layer_norm",)
    ),
    "opt": Family("OPT", "model.decoder.layers", "fc2", _OPT_TAIL),
    "llama": Family("Llama", gated_inputs=_GATED, bias_switch="mlp_bias"),
    "mistral": Family("Mistral", gated_inputs=_GATED),
    "qwen2": Family("Qwen2", gated_inputs=_GATED),
    "qwen3": Family("Qwen3", gated_inputs=_GATED),
    "gemma2": Family("Gemma 2", gated_inputs=_GATED, mlp_norm="post_feedforward_layernorm"),
    "gemma3_text": Family("Gemma 3", gated_inputs=_GATED, mlp_norm="post_feedforward_layernorm"),
    "phi": Family("Phi", mlp_output="mlp.fc2", tail=("model.final_layernorm",)),
    "phi3": Family("Phi-3", gated_inputs=("mlp.gate_up_proj",)),
}

# They continue no text, so they serve only beneath a classifier, or to fill masks.
_ROBERTA = Family(
    "RoBERTa",
    "roberta.encoder.layer",
    encoder_head=("classifier.dense", "classifier.out_proj"),
    mask_head=("lm_head",),
    first_position=2,
)
ENCODERS = {
    "bert": Family(
        "BERT",
        "bert.encoder.layer",
        encoder_head=("{}pooler.dense", "classifier"),
        mask_head=("cls",),
    ),
    "distilbert": Family(
        "DistilBERT",
        "distilbert.transformer.layer",
        mask_head=("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, name="XLM-RoBERTa"),
}


@dataclass(frozen=True)
class Architecture:
    """A family and its sizes."""

    model_type: str
    family: Family
    depth: int
    width: int
    mlp_width: int
    vocabulary: int
    context: int
    block_norm: str | None = None  # a norm after each block's residual sum, as in OPT-350M

    @property
    def additive(self) -> bool:
        """Whether a change in the MLP's output is the same change in the block's."""
        return self.family.mlp_norm is None and self.block_norm is None

    @property
    def tail(self) -> tuple[str, ...]:
        """Module names on the way from the last residual sum to the head."""
        last = f"{self.family.blocks}.{self.depth - 1}"
        return (f"{last}.{self.block_norm}",) * bool(self.block_norm) + self.family.tail

    def mlp_output(self, layer: int) -> str:
        """Module name of the matrix that writes a layer's MLP into the residual stream."""
        return f"{self.family.blocks}.{layer}.{self.family.mlp_output}"

    def mlp_inputs(self, layer: int) -> list[str]:
        """Module names of the matrices through which a layer's gated MLP reads."""
        return [f"{self.family.blocks}.{layer}.{name}" for name in self.family.gated_inputs]


class UnknownArchitectureError(InputError):
    """The model is of a type that the table lacks."""


def read_architecture(
    config: Mapping[str, Any], where: str, *, encoders: bool = False
) -> Architecture:
    """Look a parsed config.json up in the table. The model's name plays no part."""
    model_type = config.get("model_type")
    families = FAMILIES | ENCODERS if encoders else FAMILIES
    if not isinstance(model_type, str) or model_type not in families:
        raise UnknownArchitectureError(
            f"{where}: model type {model_type!r} is not supported. "
            f"Supported types: {', '.join(families)}."
        )

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key) is not None), default)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{where}: config.json needs a positive whole number for {keys[0]}.")
        return value

    width = size("hidden_size", "n_embd", "dim")
    return Architecture(
        model_type=model_type,
        family=families[model_type],
        depth=size("num_hidden_layers", "n_layer", "n_layers"),
        width=width,
        mlp_width=size("intermediate_size", "n_inner", "ffn_dim", "hidden_dim", default=4 * width),
        vocabulary=size("vocab_size"),
        context=size("max_position_embeddings", "n_positions", default=2048),
        block_norm=None if config.get("do_layer_norm_before", True) else "final_layer_norm",
    )
