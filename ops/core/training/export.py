"""Write what training changed, as a merged checkpoint or as a PEFT adapter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.models.loading import (
    load_tokenizer,
    skeleton,
    stored_weights,
    weights_dtype,
)
from tllm.ops.core.models.rounding import overlap, round_change
from tllm.ops.core.models.saving import declare_ends, save_adapter, save_checkpoint
from tllm.ops.core.progress import warn
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.loop import DivergedError
from tllm.ops.core.training.parameters import adapter_tensors, lora_config, lora_updates
from tllm.ops.core.training.settings import TrainPlan

_ENOUGH_KEPT = 0.5


def export(
    job: TrainingJob,
    plan: TrainPlan,
    tuned: Mapping[str, Tensor],
    merged: Mapping[str, Tensor],
    folder: Path,
) -> float:
    """Returns the share of the update that survives in the saved number type.

    `merged` holds the weights that the source's own adapter changed.
    """
    source, net = job.checkpoint, skeleton(job.checkpoint)
    if job.settings.adapter:
        if not any(value.any() for name, value in tuned.items() if ".lora_B." in name):
            raise _unchanged()
        settings: dict[str, Any] = lora_config(net, source.architecture, plan).to_dict()
        save_adapter(source, adapter_tensors(tuned), settings, folder)
        _declare_ends(job, folder)
        return 1.0
    dtype = weights_dtype(source, job.options)
    weights, updates = stored_weights(source), lora_updates(tuned, source.architecture)
    changed: dict[str, Tensor] = {}
    kept = size = 0.0
    moved = False
    for name in weights.names:
        if name not in (updates or tuned) and name not in merged:
            continue
        old = weights.read(name).float()
        new = start = merged.get(name, old).float()
        if name in (updates or tuned):
            new = updates[name].added_to(start) if updates else tuned[name]
        kind = weights.dtype(name) if job.options.dtype == "auto" else dtype
        saved = round_change(old, new, getattr(torch, kind))
        part, whole = overlap(old, new, saved)
        kept, size, moved = kept + part, size + whole, moved or not new.equal(start)
        changed[name] = saved
    if kept == 0 or not moved:
        raise _unchanged()
    if kept < _ENOUGH_KEPT * size:
        raise DivergedError(
            f"The update is too small for {dtype}, which kept {kept / size:.0%} of it, so nothing "
            "was saved. Raise --lr, or use --dtype float32 or --adapter."
        )
    save_checkpoint(source, weights.as_stored(changed), folder, job.options.dtype)
    _declare_ends(job, folder)
    return min(kept / size, 1.0)


def _declare_ends(job: TrainingJob, folder: Path) -> None:
    if job.checkpoint.architecture.is_encoder:
        return
    encoder = Encoder(load_tokenizer(job.checkpoint))
    taught = encoder.end + (encoder.turn_end if job.settings.chat is not False else [])
    if declare_ends(job.checkpoint, taught, folder) and job.settings.adapter:
        warn(
            "The base does not stop at the end token that was taught. With PEFT, load the "
            "adapter's generation_config.json too."
        )


def _unchanged() -> DivergedError:
    return DivergedError(
        "Training changed no weight, so nothing was saved. Raise --lr, or use --dtype float32."
    )
