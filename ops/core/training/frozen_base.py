"""How a model is held in training, and how it is scored where only a coarser copy of it fits."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.memory import Footprint
from tllm.ops.core.models.devices import choose_device, compute_dtype, free_memory, placement
from tllm.ops.core.models.loading import (
    check_loadable,
    load_model,
    load_net,
    load_tokenizer,
    skeleton,
    stored_weights,
)
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.probing import examine
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import log, warn
from tllm.ops.core.ranks import wants_sharding
from tllm.ops.core.training.parameters import linear_layers
from tllm.ops.core.training.settings import BaseDtype, TrainPlan

_HEADROOM = 1.2  # over the estimate, for a model to count as fitting


def is_coarse(base: BaseDtype) -> bool:
    """Whether training may see other numbers than scoring does."""
    return base in {"bfloat16", "nf4"}


def check_base(source: Checkpoint, options: RunOptions, base: BaseDtype) -> None:
    if is_coarse(base) and source.kind != "full":
        raise InputError(
            f"--base-dtype {base} needs a full model, and {source.folder} is not one. Drop the "
            f"flag, or make that model again without --{source.kind}."
        )
    if base != "nf4":
        return
    if wants_sharding():
        raise InputError("FSDP cannot shard a 4-bit base. Use --base-dtype bfloat16, or no FSDP.")
    choose_device(options.device)  # which keeps bitsandbytes off the hub
    import_extra("bitsandbytes", "qlora")
    blocks = map(skeleton(source).get_submodule, source.architecture.blocks)
    share = quantised_size(source) / sum(p.numel() for block in blocks for p in block.parameters())
    if not share:
        raise InputError("No layer of this model can be held in nf4. Use --base-dtype bfloat16.")
    if share < 0.5:
        warn(
            f"nf4 saves little here: bitsandbytes takes only {share:.0%} of the blocks' weights, "
            "which are plain linear layers. Routed experts are not."
        )


def _quantised(source: Checkpoint) -> dict[str, Any]:
    """The layers that LoRA can adapt, as far as transformers can swap them for 4-bit ones."""
    net = skeleton(source)
    layers = {name: net.get_submodule(name) for name in linear_layers(net, source.architecture)}
    return {name: layer for name, layer in layers.items() if type(layer) in {nn.Linear, Conv1D}}


def quantised_size(source: Checkpoint) -> int:
    return sum(layer.weight.numel() for layer in _quantised(source).values())


def base_type(options: RunOptions, plan: TrainPlan) -> torch.dtype | None:
    """Of the weights that are not quantised. None leaves it to the device.

    Tuned weights are float32, or small steps would round away. A LoRA's base need not be.
    """
    if not plan.lora_rank:
        return torch.float32
    if plan.base_dtype == "nf4":
        return compute_dtype(choose_device(options.device), "bfloat16", options.dtype)
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(plan.base_dtype)


def load_for_training(source: Checkpoint, options: RunOptions, plan: TrainPlan) -> Model:
    dtype = base_type(options, plan)
    if plan.base_dtype != "nf4":
        return load_model(source, options, dtype)
    check_loadable(source, options)
    chosen, layers = _quantised(source), skeleton(source).named_modules()
    qlora = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[
            name for name, m in layers if isinstance(m, nn.Linear | Conv1D) and name not in chosen
        ],
    )
    devices = placement(skeleton(source), source.dtype, options, dtype)["device_map"] or "cpu"
    net = load_net(source, dtype=dtype, device_map=devices, quantization_config=qlora)
    for name in chosen:
        # Or else some CPUs would repack the weight for a kernel that passes no gradient.
        net.get_submodule(name).support_avx512bf16_for_cpu = False
    return examine(net, load_tokenizer(source), source.architecture, str(source.folder))


def is_streamed(source: Checkpoint, options: RunOptions, base: BaseDtype) -> bool:
    """Whether scoring takes a block at a time. A CPU's free memory is not known, so it does."""
    if not is_coarse(base):
        return False
    free = free_memory(options)
    return free is None or free < _HEADROOM * Footprint(source, options).reading()


def load_for_scoring(checkpoint: Checkpoint, options: RunOptions, base: BaseDtype) -> Model:
    """The files as they are stored, in about the memory that training on such a base took."""
    options = options.replace(dtype="auto")
    if not is_streamed(checkpoint, options, base):
        return load_model(checkpoint, options)
    log.info("Scoring without rounding the base, a block at a time.")
    device, shape = choose_device(options.device), checkpoint.architecture
    stored, dtype = getattr(torch, checkpoint.dtype), compute_dtype(device, checkpoint.dtype)
    net = load_net(replace(checkpoint, adapter=None), dtype=stored)
    weights = stored_weights(checkpoint)
    for name in weights.names if dtype == torch.float32 else ():
        if weights.dtype(name) != checkpoint.dtype:  # which loading has rounded
            net.get_parameter(name).data = weights.read(name)
    if checkpoint.adapter:  # left unmerged, so that the weights stay mapped from their files
        from peft import PeftModel

        PeftModel.from_pretrained(net, checkpoint.adapter, torch_device="cpu")

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.dtype == stored else tensor.dtype)

    blocks = list(map(net.get_submodule, shape.blocks))
    streamed = {module for block in blocks for module in block.modules()}
    _move([module for module in net.modules() if module not in streamed], placed)
    for block in blocks:
        block.forward = partial(_visit, block, block.forward, placed)
    net.eval().requires_grad_(False)
    return examine(net, load_tokenizer(checkpoint), shape, str(checkpoint.folder))


def _move(
    modules: Iterable[nn.Module], placed: Callable[[Tensor], Tensor]
) -> list[tuple[nn.Module, str, Tensor]]:
    """Replace the modules' own tensors, keeping ties. Returns those that they had."""
    had: list[tuple[nn.Module, str, Tensor]] = [
        (module, name, tensor)
        for module in modules
        for name, tensor in chain(
            module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        )
    ]
    moved: dict[int, Tensor] = {}
    for module, name, tensor in had:
        if id(tensor) not in moved:
            value = placed(tensor.detach())
            moved[id(tensor)] = (
                nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
            )
        setattr(module, name, moved[id(tensor)])
    return had


def _visit(
    block: nn.Module,
    forward: Callable[..., Any],
    placed: Callable[[Tensor], Tensor],
    /,
    *arguments: Any,
    **named: Any,
) -> Any:
    """Run a block with its weights on the device for that long."""
    resting = _move(block.modules(), placed)
    try:
        return forward(*arguments, **named)
    finally:
        for module, name, tensor in resting:
            setattr(module, name, tensor)
