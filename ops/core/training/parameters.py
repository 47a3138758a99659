"""Choosing what is tuned, and turning the tuned values back into a checkpoint's tensors."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.checkpoints.structure import dense_layers
from tllm.ops.core.errors import InputError, suggestion
from tllm.ops.core.training.settings import TrainPlan

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"
_ROUTED = re.compile(r"\.experts\.")  # a few tokens reach only some of these
_SCALE = 2  # LoRA's alpha / rank


def linear_layers(net: Any, shape: Architecture, ends: tuple[str, ...] = ()) -> list[str]:
    """Names of the blocks' linear layers; with `ends`, of those whose names end so."""
    # PEFT refuses these two of Mamba's, whose weights fused kernels read for themselves.
    fused = [
        n
        for n, module in net.named_modules()
        if hasattr(module, "dt_bias") or hasattr(module, "dt_proj")
    ]
    unseen = {f"{name}.{end}" for name in fused for end in ("out_proj", "dt_proj")}
    names = [name for name in dense_layers(net, shape) if name not in unseen]
    for end in ends:
        if not any(f".{name}".endswith(f".{end}") for name in names):
            known = {name.rpartition(".")[2] for name in names}
            raise InputError(f"--lora-targets: no layer is named '{end}'. {suggestion(end, known)}")
    suffixes = tuple(f".{end}" for end in ends)
    return [name for name in names if not ends or f".{name}".endswith(suffixes)]


def tuned_layers(net: Any, shape: Architecture, plan: TrainPlan) -> list[str]:
    """The plan's linear layers, without the frozen blocks' unless it names no others."""
    names = linear_layers(net, shape, plan.modules)
    frozen = tuple(f"{block}." for block in shape.blocks[: plan.frozen_layers])
    return [name for name in names if not name.startswith(frozen)] or names


def lora_config(net: Any, shape: Architecture, plan: TrainPlan) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        task_type=None if shape.is_encoder else "CAUSAL_LM",
        r=plan.lora_rank,
        lora_alpha=_SCALE * plan.lora_rank,
        target_modules=tuned_layers(net, shape, plan),
        fan_in_fan_out=shape.transposed,
    )


def unfreeze(net: Any, shape: Architecture, plan: TrainPlan, seed: int) -> None:
    """Make the planned parameters trainable, in place. They are float32 whatever the rest is."""
    for parameter in net.parameters():  # fused Adam and FSDP take this layout for granted
        parameter.data = parameter.data.contiguous()
    if plan.lora_rank:
        from peft import inject_adapter_in_model

        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(seed)
            inject_adapter_in_model(lora_config(net, shape, plan), net)
        for parameter in net.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    elif plan.modules:
        for name in tuned_layers(net, shape, plan):
            net.get_submodule(name).weight.requires_grad_()
    else:
        net.requires_grad_()
        _freeze_unused(net, shape.blocks[: plan.frozen_layers])
    net.eval()  # dropout would blur every comparison with the starting model


def _reached(value: Tensor) -> set[int]:
    """The ids of the parameters that it depends on."""
    waiting, seen = [value.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@torch.enable_grad()
def _freeze_unused(net: Any, frozen: Sequence[str]) -> None:
    """What text never reaches, such as a vision tower, must stay as it is: noise would move it.

    So must the `frozen` blocks, and the embeddings that they read.
    """
    tokens = torch.arange(3, 7, device=net.get_input_embeddings().weight.device)[None]
    still = {id(p) for block in frozen for p in net.get_submodule(block).parameters()}

    def note(_: object, inputs: object, output: Any) -> None:
        still.update(_reached(output if isinstance(output, Tensor) else output[0]))

    with net.get_submodule(frozen[-1]).register_forward_hook(note) if frozen else nullcontext():
        used = _reached(net.eval()(input_ids=tokens, use_cache=False).logits)
    for name, parameter in net.named_parameters():
        is_used = id(parameter) in used or bool(_ROUTED.search(name))
        parameter.requires_grad_(is_used and id(parameter) not in still)


def lora_updates(tuned: Mapping[str, Tensor], shape: Architecture) -> dict[str, "LoraUpdate"]:
    """Each adapted weight's two factors, by the weight's name in the plain model."""
    layers = [name.removesuffix(_A) for name in tuned if name.endswith(_A)]
    return {
        f"{layer}.weight": LoraUpdate(tuned[layer + _A], tuned[layer + _B], shape.transposed)
        for layer in layers
    }


class LoraUpdate:
    """A change to one weight, multiplied out only when it is needed."""

    def __init__(self, down: Tensor, up: Tensor, transposed: bool) -> None:
        self._down, self._up, self._transposed = down, up, transposed

    def added_to(self, weight: Tensor) -> Tensor:
        update = _SCALE * self._up.to(weight) @ self._down.to(weight)
        return weight + (update.T if self._transposed else update)


def adapter_tensors(tuned: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tuned values under the names that PEFT stores."""
    return {f"base_model.model.{n.replace('.default.', '.')}": t for n, t in tuned.items()}
