"""A module under Accelerate: mixed precision on a GPU, and replicated or sharded over ranks."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from torch import Tensor, nn

from tllm.ops.core import ranks
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.devices import autocast


def local(tensor: Any) -> Tensor:
    """This rank's part of a parameter or gradient, sharing its memory."""
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part.detach()


def whole(tensor: Any) -> Tensor:
    """All of a parameter, on the CPU. Every rank must ask."""
    full: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full.detach().cpu()


class Parallel:
    """Runs a module whose gradients end up summed over the ranks."""

    def __init__(self, module: nn.Module, blocks: Sequence[nn.Module], device: torch.device):
        self.sharded = ranks.wants_sharding()
        self._accelerator = _accelerator(device)
        self._module, self._device = module, device
        if self.sharded:
            _shard(module, blocks, device)
        elif ranks.world_size() > 1:
            self._module = self._accelerator.prepare_model(module, device_placement=False)

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        """Replicas exchange gradients after the last micro-batch; shards, after each."""
        with nullcontext() if last or self.sharded else self._accelerator.no_sync(self._module):
            yield

    def __call__(self, *arguments: Any) -> Any:
        with autocast(self._device):
            output = self._module(*arguments)
        if self.sharded and not torch.is_grad_enabled():
            # No backward pass will drop the gathered weights, and they are about to go stale.
            for part in self._module.modules():
                if hasattr(part, "reshard"):
                    part.reshard()  # type: ignore[operator]
        return output

    def backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss * ranks.world_size())  # the exchange takes a mean

    def close(self) -> None:
        """Let go of the process group, before that is destroyed.

        If DDP is its last owner, it frees the group while holding the GIL, and can deadlock with
        a gloo thread that needs the GIL to finish.
        """
        del self._module, self._accelerator
        gc.collect()


def _accelerator(device: torch.device) -> Accelerator:
    # `_shard` applies the FSDP settings, because Accelerate itself does so only on GPUs.
    hidden = {"accelerate_use_fsdp": "false", "accelerate_gradient_accumulation_steps": "1"}
    if ranks.world_size() == 1:  # schedulers export rank variables to lone processes too
        hidden |= {"local_rank": "-1", "pmi_size": "1", "accelerate_torch_device": str(device)}
    AcceleratorState._reset_state(reset_partial_state=True)  # one process may train twice
    with patch_environment(**hidden):
        return Accelerator(
            cpu=device.type == "cpu",
            device_placement=False,
            mixed_precision="no",  # the device layer decides
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
        )


def _shard(module: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if os.environ.get("FSDP_VERSION", "2") != "2":
        raise InputError("tllm shards with FSDP2. Set fsdp_version: 2 in Accelerate's config.")
    if os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true":
        raise InputError("tllm does not offload shards. Set fsdp_offload_params: false.")
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False)
    mesh = init_device_mesh(device.type, (ranks.world_size(),))
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=bool(plugin.reshard_after_forward))
    fully_shard(module, mesh=mesh)
