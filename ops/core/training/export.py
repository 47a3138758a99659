"""Write what training changed, as a merged checkpoint or as a PEFT adapter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.loading import read_tensor, skeleton, stored_names, weights_dtype
from tllm.ops.core.progress import warn
from tllm.ops.core.saving import save_adapter, save_checkpoint
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.loop import DivergedError
from tllm.ops.core.training.parameters import adapter_tensors, lora_config, lora_updates
from tllm.ops.core.training.settings import TrainPlan

_ENOUGH_KEPT = 0.9


def export(
    job: TrainingJob,
    plan: TrainPlan,
    tuned: Mapping[str, Tensor],
    merged: Mapping[str, Tensor],
    folder: Path,
) -> float:
    """Returns the share of the update that survives in the saved number type.

    `merged` holds, by stored name, the weights that the source's own adapter changed.
    """
    source, net = job.checkpoint, skeleton(job.checkpoint)
    if job.settings.adapter:
        if not any(value.any() for name, value in tuned.items() if ".lora_B." in name):
            raise _unchanged()
        settings: dict[str, Any] = lora_config(net, source.architecture, plan).to_dict()
        save_adapter(source, adapter_tensors(tuned), settings, folder)
        return 1.0
    tensors, dtype = source.tensors, weights_dtype(source, job.options)
    names, updates = stored_names(net, tensors), lora_updates(tuned, source.architecture)
    changed = dict(merged)
    kept = size = 0.0
    for name in updates or tuned:
        stored = names[name][0]
        old = (merged[stored] if stored in merged else read_tensor(tensors[stored])).float()
        new = updates[name].added_to(old) if updates else tuned[name]
        wanted = (new - old).flatten()
        before, after = (value.to(getattr(torch, dtype)).float() for value in (old, new))
        kept += float((after - before).flatten() @ wanted)
        size += float(wanted @ wanted)
        changed |= dict.fromkeys(names[name], new)
    if kept == 0:
        raise _unchanged()
    if kept < _ENOUGH_KEPT * size:
        warn(
            f"Rounding to {dtype} kept only {kept / size:.0%} of the update. "
            "Use --dtype float32, or --adapter."
        )
    save_checkpoint(source, changed, folder, job.options.dtype)
    return min(kept / size, 1.0)


def _unchanged() -> DivergedError:
    return DivergedError(
        "Training changed no weight, so nothing was saved. Raise --lr, or use --dtype float32."
    )
