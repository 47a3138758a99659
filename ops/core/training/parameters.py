"""Choosing what is tuned, and turning the tuned values back into a checkpoint's tensors."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError, suggestion
from tllm.ops.core.training.settings import TrainPlan

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"
_SCALE = 2  # LoRA's alpha / rank


def linear_layers(net: Any, shape: Architecture, ends: tuple[str, ...] = ()) -> list[str]:
    """Names of the blocks' linear layers; with `ends`, of those whose names end so."""
    names = [
        name
        for name, module in net.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and name.startswith(f"{shape.family.blocks}.")
    ]
    for end in ends:
        if not any(f".{name}".endswith(f".{end}") for name in names):
            known = {name.rpartition(".")[2] for name in names}
            raise InputError(f"--lora-targets: no layer is named '{end}'. {suggestion(end, known)}")
    suffixes = tuple(f".{end}" for end in ends)
    return [name for name in names if not ends or f".{name}".endswith(suffixes)]


def lora_config(net: Any, shape: Architecture, plan: TrainPlan) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        task_type=None if shape.family.is_encoder else "CAUSAL_LM",
        r=plan.lora_rank,
        lora_alpha=_SCALE * plan.lora_rank,
        target_modules=linear_layers(net, shape, plan.modules),
        fan_in_fan_out=shape.family.transposed,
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
        for name in linear_layers(net, shape, plan.modules):
            net.get_submodule(name).weight.requires_grad_()
    else:
        net.requires_grad_()
    net.eval()  # dropout would blur every comparison with the starting model


def lora_updates(tuned: Mapping[str, Tensor], shape: Architecture) -> dict[str, "LoraUpdate"]:
    """Each adapted weight's two factors, by the weight's name in the plain model."""
    layers = [name.removesuffix(_A) for name in tuned if name.endswith(_A)]
    return {
        f"{layer}.weight": LoraUpdate(tuned[layer + _A], tuned[layer + _B], shape.family.transposed)
        for layer in layers
    }


class LoraUpdate:
    """A change to one weight, multiplied out only when it is needed."""

    def __init__(self, down: Tensor, up: Tensor, transposed: bool) -> None:
        self._down, self._up, self._transposed = down, up, transposed

    def added_to(self, weight: Tensor) -> Tensor:
        update = _SCALE * self._up @ self._down
        return weight + (update.T if self._transposed else update)


def adapter_tensors(tuned: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tuned values under the names that PEFT stores."""
    return {f"base_model.model.{n.replace('.default.', '.')}": t for n, t in tuned.items()}
