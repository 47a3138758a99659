"""Write what training changed, as a merged checkpoint or as a PEFT adapter."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.models.loading import (
    load_tokenizer,
    skeleton,
    stored_weights,
    weights_dtype,
)
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.rounding import overlap, round_change
from tllm.ops.core.models.saving import (
    StoredValues,
    changed_parameters,
    declare_ends,
    save_adapter,
    save_checkpoint,
)
from tllm.ops.core.progress import warn
from tllm.ops.core.ranks import wants_sharding
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.loop import DivergedError
from tllm.ops.core.training.parameters import adapter_tensors, lora_config, lora_updates
from tllm.ops.core.training.settings import TrainPlan

_ENOUGH_KEPT = 0.5


@dataclass(frozen=True)
class MergedWeight:
    """A parameter that the source's own adapter changed."""

    weight: Tensor
    checksum: int  # from before training, which may change it in place


def merged_weights(model: Model, source: Checkpoint) -> dict[str, MergedWeight]:
    """Take these before training. Only sharding makes them copies, and only on rank 0."""
    found = {} if ranks.rank() else changed_parameters(model, source, {})
    return {
        name: MergedWeight(weight.detach().cpu() if wants_sharding() else weight, _checksum(weight))
        for name, weight in found.items()
    }


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().float()


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(_on_cpu(tensor).contiguous().numpy().data)


def export(
    job: TrainingJob,
    plan: TrainPlan,
    tuned: Mapping[str, Tensor],
    merged: Mapping[str, MergedWeight],
    folder: Path,
) -> float:
    """Returns the share of the update that survives in the saved number type."""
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
    tallies: dict[str, tuple[float, float, bool]] = {}

    def rounded(name: str) -> Tensor:
        old = weights.read(name).float()
        if name in updates:
            start = _on_cpu(merged[name].weight) if name in merged else old
            new = updates[name].added_to(start)
        else:
            new = _on_cpu(tuned[name] if name in tuned else merged[name].weight)
        kind = weights.dtype(name) if job.options.dtype == "auto" else dtype
        saved = round_change(old, new, getattr(torch, kind))
        same = _checksum(new) == merged[name].checksum if name in merged else new.equal(old)
        tallies[name] = (*overlap(old, new, saved), not same)
        return saved

    names = [name for name in weights.names if name in (updates or tuned) or name in merged]
    save_checkpoint(source, StoredValues(source, names, rounded), folder, job.options.dtype)
    kept, size, moved = map(sum, zip(*tallies.values(), strict=True))
    if kept == 0 or not moved:
        raise _unchanged()
    if kept < _ENOUGH_KEPT * size:
        raise DivergedError(
            f"The update is too small for {dtype}, which kept {kept / size:.0%} of it, so nothing "
            "was saved. Raise --lr, or use --dtype float32 or --adapter."
        )
    _declare_ends(job, folder)
    return min(float(kept / size), 1.0)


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
