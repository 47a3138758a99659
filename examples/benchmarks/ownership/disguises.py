"""What a thief might do to hide a GPT-2's weights. Each function changes the model in place."""

from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.models.compression import prune_weights, round_weights


def prune(net: Any) -> None:
    prune_weights(net.transformer.h, 0.3)


def four_bits(net: Any) -> None:
    round_weights(net.transformer.h, 4, 64)


def shuffle_units(net: Any) -> None:
    """The MLPs' units and the attention heads."""
    width, heads = net.config.n_embd, net.config.n_head
    for block in net.transformer.h:
        units = torch.randperm(block.mlp.c_fc.nf)
        channels = torch.arange(width).view(heads, -1)[torch.randperm(heads)].flatten()
        fused = torch.cat([channels + part * width for part in range(3)])
        for into, out, inputs, outputs in (
            (block.mlp.c_fc, block.mlp.c_proj, units, units),
            (block.attn.c_attn, block.attn.c_proj, fused, channels),
        ):
            into.weight.data, into.bias.data = into.weight[:, inputs], into.bias[inputs]
            out.weight.data = out.weight[outputs]


def _readers(net: Any) -> list[tuple[Any, Any]]:
    return [p for b in net.transformer.h for p in ((b.ln_1, b.attn.c_attn), (b.ln_2, b.mlp.c_fc))]


def rescale_units(net: Any) -> None:
    """By factors of 1/4 to 4: each MLP unit, which GELU does not quite allow, and each gain."""

    def factors(count: int) -> Tensor:
        return 4 ** (2 * torch.rand(count) - 1)

    for block in net.transformer.h:
        scale = factors(block.mlp.c_fc.nf)
        block.mlp.c_fc.weight.data *= scale
        block.mlp.c_fc.bias.data *= scale
        block.mlp.c_proj.weight.data /= scale[:, None]
    for norm, reader in _readers(net):
        scale = factors(net.config.n_embd)
        norm.weight.data *= scale
        norm.bias.data *= scale
        reader.weight.data /= scale[:, None]


def _turn(net: Any, basis: Tensor) -> None:
    body = net.transformer
    writers = [module.c_proj for block in body.h for module in (block.attn, block.mlp)]
    for tensor in (body.wte.weight, body.wpe.weight, *(p for w in writers for p in w.parameters())):
        tensor.data = tensor @ basis
    for _, reader in _readers(net):
        reader.weight.data = basis.T @ reader.weight


def shuffle_stream(net: Any) -> None:
    basis = torch.eye(net.config.n_embd)[torch.randperm(net.config.n_embd)]
    _turn(net, basis)
    for norm in (net.transformer.ln_f, *(norm for norm, _ in _readers(net))):
        norm.weight.data, norm.bias.data = norm.weight @ basis, norm.bias @ basis


def rotate_stream(net: Any) -> None:
    """The matrices as QuaRot leaves them. The norms are not converted, so this one cannot run."""
    for norm, reader in _readers(net):
        reader.weight.data *= norm.weight[:, None]
    _turn(net, torch.linalg.qr(torch.randn(net.config.n_embd, net.config.n_embd)).Q)


def drop_layers(net: Any) -> None:
    """Every third, from the second on."""
    net.transformer.h = torch.nn.ModuleList(
        b for n, b in enumerate(net.transformer.h) if n % 3 != 1
    )
    net.config.n_layer = len(net.transformer.h)


def new_vocabulary(net: Any) -> None:
    """Fewer tokens, whose embeddings start afresh."""
    net.resize_token_embeddings(net.config.vocab_size * 3 // 4)
    net.transformer.wte.weight.data.normal_(0, 0.02)
