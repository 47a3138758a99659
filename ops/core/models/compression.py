"""What people do to weights to make them small: rounding and pruning."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args

from tllm.ops.core.errors import import_extra

if TYPE_CHECKING:  # `eval` names its metrics after ROUNDINGS before it needs torch
    from torch import Tensor, nn

ROUNDINGS = {"int8": (8, None), "int4": (4, 64)}  # bits, and weights that share a scale
GgufFormat = Literal["q8_0", "q4_0"]
GGUF_FORMATS = get_args(GgufFormat)

_WRITTEN = {"F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"}  # by the gguf package
_SEARCHED = 0.9  # K-quants search for their scales, which leaves this share of the error
_BLOCK, _SUPER_BLOCK = 32, 256
_ROUTER = re.compile(r"\.(gate|router)\.weight$")
_LAYER = re.compile(r"\.\d+\.")


def rounded(weight: "Tensor", bits: int, group: int | None) -> "Tensor":
    """[out, in] rounded to the nearest of a symmetric grid, scaled for each row or group in it."""
    from torch import nn

    rows, width = weight.shape
    size = group or width
    groups = nn.functional.pad(weight.float(), (0, -width % size)).reshape(rows, -1, size)
    step: Tensor = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).view(rows, -1)[:, :width]


def _own_matrices(module: "nn.Module") -> Iterator["Tensor"]:
    """Writable [out, ...] views of a linear or convolutional layer, or of each expert."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    from tllm.ops.core.checkpoints.structure import is_experts

    if isinstance(module, nn.Linear | nn.Conv2d | Conv1D):
        yield module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    elif is_experts(module):
        for stack in (p.data for p in module.parameters(recurse=False) if p.dim() == 3):
            yield from stack.mT if getattr(module, "is_transposed", False) else stack


def _matrices(net: "nn.Module") -> Iterator["Tensor"]:
    return (weight for module in net.modules() for weight in _own_matrices(module))


def round_weights(net: "nn.Module", bits: int, group: int | None = None) -> None:
    for weight in _matrices(net):
        weight.copy_(rounded(weight.flatten(1), bits, group).reshape(weight.shape))


def quantize(blocks: Iterable["nn.Module"], kind: str) -> None:
    """Round in one of the ways of ROUNDINGS. Embeddings and heads are left, as is usual."""
    for block in blocks:
        round_weights(block, *ROUNDINGS[kind])


def ggml_rounded(weight: "Tensor", kind: str) -> "Tensor":
    """[out, in] as it is read back from a GGUF tensor of that type, such as Q4_0.

    The gguf package cannot write K-quants, so they get the error of a plain grid, scaled down to
    their own. Types below Q4_K are taken for that, so their harm is understated.
    """
    import torch

    if kind == "F32":
        return weight
    if weight.shape[1] % _BLOCK and kind != "BF16":
        kind = "F16"  # llama-quantize's own last resort
    if kind not in _WRITTEN:
        plain = "Q5_1" if kind == "Q5_K" else "Q4_1"
        near = rounded(weight, 6, 16) if kind == "Q6_K" else ggml_rounded(weight, plain)
        return weight.float().lerp(near.to(weight.device), _SEARCHED)
    gguf = import_extra("gguf", "gguf")
    stored = gguf.GGMLQuantizationType[kind]
    packed = gguf.quantize(weight.float().cpu().contiguous().numpy(), stored)
    return torch.from_numpy(gguf.dequantize(packed, stored))


def _round_as(module: "nn.Module", kind: str) -> None:
    from torch import nn

    is_table = isinstance(module, nn.Embedding)
    for weight in [module.get_parameter("weight").data] if is_table else _own_matrices(module):
        weight.copy_(ggml_rounded(weight.flatten(1), kind).reshape(weight.shape))


def quantize_model(model: Any, kind: str) -> None:
    """Round in one of the ways of ROUNDINGS, or as llama-quantize does for one of GGUF_FORMATS."""
    if kind in ROUNDINGS:
        return quantize(model.blocks, kind)
    kind = kind.upper()
    for block in model.blocks:
        for name, module in block.named_modules():
            if not _ROUTER.search(f".{name}.weight"):
                _round_as(module, kind)
    if not hasattr(model, "architecture"):  # no language model, so it has no head
        return None
    table, head = model.net.get_input_embeddings(), model.net.get_output_embeddings()
    if table.weight is not head.weight:
        _round_as(table, kind)
    fits = kind != "Q8_0" and head.weight.shape[1] % _SUPER_BLOCK == 0
    return _round_as(head, "Q6_K" if fits else "Q8_0")


def quantize_like(net: "nn.Module", types: Mapping[str, str]) -> None:
    """Give each matrix the type that a GGUF file of a related model has, by parameter name."""
    # One of the two may be deeper, or have its head tied where the other has not.
    by_role = {_LAYER.sub(".", name): kind for name, kind in types.items()}
    done = set()
    for name, module in reversed(list(net.named_modules())):  # a tied head's type is the one used
        kind = types.get(f"{name}.weight") or by_role.get(_LAYER.sub(".", f"{name}.weight"))
        if kind and id(weight := module.weight) not in done:
            done.add(id(weight))
            _round_as(module, kind)


def prune_weights(net: "nn.Module", share: float) -> None:
    """Zero that share of each row: its smallest weights."""
    for weight in _matrices(net):
        rows = weight.flatten(1)
        smallest = rows.abs().topk(int(share * rows.shape[1]), largest=False, sorted=False).indices
        weight.copy_(rows.scatter(1, smallest, 0).reshape(weight.shape))
