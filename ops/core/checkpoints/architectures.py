"""What tllm knows of a language model's shape. `structure` finds it out. No torch here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tllm.ops.core.errors import InputError

_UNLIMITED_CONTEXT = 2**17  # for a model that states none, as recurrent ones do
_SIZE_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "decoder_layers"),
    "width": ("hidden_size", "n_embd", "d_model", "dim", "emb_dim"),
    "mlp_width": ("intermediate_size", "n_inner", "ffn_dim", "hidden_dim"),
    "vocabulary": ("vocab_size",),
    "context": (
        "max_position_embeddings",
        "n_positions",
        "max_seq_len",
        "max_target_positions",
        "context_length",
    ),
}


@dataclass(frozen=True)
class Projection:
    """The dense matrix through which a block writes into the residual stream, at every token.

    It is the MLP's output if there is one. Routed experts see only some tokens, so beside them it
    is the shared expert's output, or else that of the mixer: attention, or what stands in for it.
    """

    name: str
    kind: Literal["mlp", "shared expert", "mixer"]
    inputs: int
    # A gated MLP's input matrices. Stacked, their rows are the activation's, then the multiplier's.
    gated_inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Architecture:
    """A model's sizes, and the module names of its parts."""

    model_type: str
    width: int
    vocabulary: int
    context: int
    blocks: tuple[str, ...]
    projections: tuple[Projection | None, ...]
    transposed: bool  # weights are stored [in, out]
    # Whether a change in a projection's output looks to be the same change in its block's. That
    # is read from the norms and the config, so check it on the model before relying on it.
    additive: bool
    has_experts: bool
    is_encoder: bool  # it continues no text, so it serves beneath a classifier or to fill masks

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def mlp_width(self) -> int:
        """The most inputs that any projection has."""
        return max((found.inputs for found in self.projections if found), default=self.width)

    def projection(self, layer: int) -> Projection:
        if (found := self.projections[layer]) is None:
            raise InputError(
                f"Layer {layer} of this {self.model_type} model has no dense matrix that writes "
                "into the residual stream."
            )
        return found

    def mlp_output(self, layer: int) -> str:
        return self.projection(layer).name

    def mlp_inputs(self, layer: int) -> list[str]:
        """Module names of the matrices through which a layer's gated MLP reads."""
        return list(self.projection(layer).gated_inputs)


class UnknownArchitectureError(InputError):
    """The model is not a language model that transformers runs."""


def stated_sizes(config: Mapping[str, Any]) -> dict[str, int | None]:
    """The language model's sizes, as far as a config gives them."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    return {
        size: next(
            (text[key] for key in keys if type(text.get(key)) is int and text[key] > 0), None
        )
        for size, keys in _SIZE_KEYS.items()
    }


def stated_context(config: Mapping[str, Any]) -> int:
    return stated_sizes(config)["context"] or _UNLIMITED_CONTEXT
