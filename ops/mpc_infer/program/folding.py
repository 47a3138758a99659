"""Rewrite a model so that as little as possible is left to do on secret values.

Norms lose their centring, gain and bias, and scores come out in base 2. The function is the same.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.models.model import Model
from tllm.ops.mpc_infer.program.plan import MOST_TOKENS, Layout
from tllm.ops.mpc_infer.program.supported import ACTIVATION_NAMES

Affine = tuple[Tensor, Tensor]  # [outputs, inputs], [outputs]
_VALUE_SIZE = 4.0


@dataclass(frozen=True)
class Folded:
    layout: Layout
    matrices: dict[str, Affine]
    positions: Tensor  # GPT-2's embeddings [context, width], or a rotation [2, context, head width]


def _affine(*modules: Any) -> Affine:
    """The modules' outputs, side by side."""
    weights = [m.weight.T if type(m).__name__ == "Conv1D" else m.weight for m in modules]
    biases = [
        torch.zeros(len(weight)) if getattr(m, "bias", None) is None else m.bias
        for m, weight in zip(modules, weights, strict=True)
    ]
    return torch.cat(weights).float(), torch.cat(biases).float()


def _after(norm: Any, *modules: Any) -> Affine:
    weight, bias = _affine(*modules)
    if getattr(norm, "bias", None) is not None:
        bias += weight @ norm.bias
    return weight.mul_(norm.weight), bias


def _centred(affine: Affine) -> Affine:
    weight, bias = affine
    return weight.sub_(weight.mean(0)), bias - bias.mean()


def _balance(layout: Layout, scaling: float, qkv: Affine, out: Affine) -> None:
    """Share the scores' scale between queries and keys, and give all values one size."""
    shared = layout.shared_heads * layout.head_width
    sizes = (qkv[0][-shared:].norm(dim=1) + qkv[1][-shared:].abs()).clamp(min=1e-6) / _VALUE_SIZE
    scales = torch.full((len(qkv[1]),), math.sqrt(scaling * math.log2(math.e)))
    scales[-shared:] = 1 / sizes
    qkv[0].mul_(scales[:, None])
    qkv[1].mul_(scales)
    by_head = sizes.view(layout.shared_heads, -1)
    out[0].mul_(by_head.repeat_interleave(layout.heads // layout.shared_heads, 0).flatten())


def _layout(model: Model, embedding: Tensor) -> Layout:
    config, shape = model.net.config, model.architecture
    llama, heads = shape.model_type != "gpt2", config.num_attention_heads
    window = getattr(config, "sliding_window", None) or MOST_TOKENS
    return Layout(
        depth=shape.depth,
        width=shape.width,
        heads=heads,
        shared_heads=getattr(config, "num_key_value_heads", heads),
        head_width=getattr(config, "head_dim", None) or shape.width // heads,
        mlp_width=shape.mlp_width,
        vocabulary=shape.vocabulary,
        context=min(shape.context, window, MOST_TOKENS),
        llama=llama,
        activation=ACTIVATION_NAMES[config.hidden_act if llama else config.activation_function],
        epsilon=config.rms_norm_eps if llama else config.layer_norm_epsilon,
        # Twice, for centring.
        embedding_range=max(
            math.frexp(2 * float(torch.stack(embedding.aminmax()).abs().max()))[1], 0
        ),
    )


@torch.no_grad()
def fold(model: Model) -> Folded:
    """The model must be in float32 on the CPU."""
    base, embedding = model.net.base_model, model.net.get_input_embeddings().weight
    layout = _layout(model, embedding)
    # If all that is added to the residual stream has mean zero, LayerNorm is RMSNorm.
    written = (lambda affine: affine) if layout.llama else _centred
    matrices = {"embed": written((embedding.T.clone(), torch.zeros(layout.width)))}
    for i, block in enumerate(base.layers if layout.llama else base.h):
        if layout.llama:
            attention, mlp = block.self_attn, block.mlp
            qkv = _after(
                block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj
            )
            up = _after(block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
            out, down = _affine(attention.o_proj), _affine(mlp.down_proj)
        else:
            attention, mlp = block.attn, block.mlp
            qkv, up = _after(block.ln_1, attention.c_attn), _after(block.ln_2, mlp.c_fc)
            out, down = _affine(attention.c_proj), _affine(mlp.c_proj)
        _balance(layout, attention.scaling, qkv, out)
        parts = {"qkv": qkv, "out": written(out), "up": up, "down": written(down)}
        matrices |= {f"{i}.{name}": affine for name, affine in parts.items()}
    last_norm = base.norm if layout.llama else base.ln_f
    matrices["head"] = _centred(_after(last_norm, model.net.get_output_embeddings()))
    if layout.llama:
        turns = base.rotary_emb(embedding, torch.arange(layout.context)[None])
        return Folded(layout, matrices, torch.cat(turns))
    positions = base.wpe.weight[: layout.context]
    return Folded(layout, matrices, positions - positions.mean(1, keepdim=True))
