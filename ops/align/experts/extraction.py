"""Experts as low-rank updates: read from adapters, cut from full checkpoints, or merged."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tllm.ops.align.experts.preferences import Preference
from tllm.ops.align.experts.settings import ExpertSettings
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.loading import load_tensors, skeleton, stored_weights
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.storage.lineage import read_json
from tllm.ops.core.training.parameters import linear_layers

_EXACT_SIDE = 512  # larger matrices get a randomised SVD
_SAMPLED = 2**16  # entries of each matrix that go into a quantile
_UNRELATED = 0.7  # of the base's length; tuning moves weights far less


@dataclass(frozen=True)
class Factors:
    """The update is up @ down."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]

    @property
    def dense(self) -> Tensor:
        return self.up @ self.down


Expert = dict[str, Factors]  # by layer


def compress(update: Tensor, rank: int) -> Factors:
    if min(update.shape) <= max(_EXACT_SIDE, 2 * rank):
        left, values, right = torch.linalg.svd(update, full_matrices=False)
    else:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            left, values, right = torch.svd_lowrank(update, 2 * rank + 8, niter=4)
        right = right.T
    roots = values[:rank].sqrt()
    return Factors(roots[:, None] * right[:rank], left[:, :rank] * roots)


def _sample(values: Tensor) -> Tensor:
    flat = values.flatten()
    if len(flat) <= _SAMPLED:
        return flat
    return flat[torch.randint(len(flat), (_SAMPLED,), generator=torch.Generator().manual_seed(0))]


def from_adapter(name: str, adapter: Checkpoint) -> Expert:
    config = read_json(adapter.folder / "adapter_config.json")
    stored = load_tensors(adapter.folder / "adapter_model.safetensors")
    net, expert = skeleton(adapter), {}
    for layer in linear_layers(net, adapter.architecture):
        down, up = (stored.pop(f"base_model.model.{layer}.lora_{x}.weight", None) for x in "AB")
        if down is None and up is None:
            continue
        shape = net.get_submodule(layer).weight.shape
        outputs, inputs = shape[::-1] if adapter.architecture.transposed else shape
        if (
            down is None
            or up is None
            or (*up.shape, *down.shape) != (outputs, len(down), len(down), inputs)
        ):
            raise InputError(f"The expert {name!r} does not match its base, at {layer}.")
        divisor = math.sqrt(len(down)) if config.get("use_rslora") else len(down)
        expert[layer] = Factors(down, up * (config.get("lora_alpha", 8) / divisor))
    if stored:
        raise InputError(
            f"The expert {name!r} changes {min(stored)}, which is not a linear layer of a block."
        )
    return expert


def _updates(
    tuned: Checkpoint, base: Checkpoint
) -> tuple[list[str], Callable[[str], tuple[Tensor, Tensor]]]:
    """The parameters' names, and a reader of one's old value and its change."""
    old, new = stored_weights(base), stored_weights(tuned)

    def read(parameter: str) -> tuple[Tensor, Tensor]:
        before = old.read(parameter).float()
        return before, new.read(parameter).float() - before

    return list(old.names), read


def from_checkpoint(
    name: str, tuned: Checkpoint, base: Checkpoint, settings: ExpertSettings
) -> tuple[Expert, float]:
    """Also gives the share of the whole update's squared length that is lost."""
    parameters, read = _updates(tuned, base)
    layers = {
        f"{layer}.weight": layer for layer in linear_layers(skeleton(base), base.architecture)
    }
    sizes, samples, base_size = {}, [], 0.0
    for parameter in parameters:
        before, update = read(parameter)
        sizes[parameter] = float(update.square().sum())
        if parameter in layers:
            base_size += float(before.square().sum())
        if parameter in layers and sizes[parameter]:
            # An equal share of each matrix, so that the threshold is the whole model's.
            samples.append(update.flatten()[:: base.parameters // 2**22 | 1].abs())
    linear, total = sum(sizes[parameter] for parameter in layers), sum(sizes.values())
    if not 0 < linear < _UNRELATED**2 * base_size:
        cause = "has the linear layers of" if linear == 0 else "is too far to have been tuned from"
        raise InputError(f"The expert {name!r} {cause} the base {base.folder}.")
    threshold = torch.cat(samples).quantile(settings.prune) if settings.prune else -1
    expert, lost = {}, total - linear
    with progress(f"Extracting {name}", len(layers)) as advance:
        for parameter, layer in layers.items():
            if sizes[parameter]:
                update = read(parameter)[1]
                update = update.T if base.architecture.transposed else update
                expert[layer] = compress(update * (update.abs() > threshold), settings.rank)
                lost += float((update - expert[layer].dense).square().sum())
            advance(1)
    if dropped := [p for p, size in sizes.items() if size and p not in layers]:
        warn(
            f"The expert {name!r} also changes {len(dropped)} tensor(s) that are left out, such "
            f"as {max(dropped, key=sizes.__getitem__)}. They hold {1 - linear / total:.0%} of its "
            "squared update."
        )
    return expert, lost / total


def _unit_range(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values - low) / (high - low).clamp(min=1e-30)


def pcb(updates: Sequence[Tensor]) -> Tensor:
    """Parameter competition balancing. The paper takes quantiles over the model; we, per matrix."""
    total = torch.stack(list(updates)).sum(0)
    merged, shares = torch.zeros_like(total), torch.zeros_like(total)
    for update in updates:
        low, high = _sample(update.abs()).quantile(torch.tensor([0.01, 0.99]))
        size = update.abs().clamp(low, high)
        score = (len(updates) * _unit_range(size) ** 2).exp() * (update * total).tanh()
        share = _unit_range(score.clamp(min=_sample(score).quantile(0.1)))
        merged += share * update.sign() * size
        shares += share
    return merged / shares.clamp(min=1e-12)


def merge(experts: Sequence[Expert], preference: Preference, rank: int) -> Expert:
    """The expert for a preference between the objectives."""
    used = [(weight, expert) for weight, expert in zip(preference, experts, strict=True) if weight]
    merged = {}
    for layer in dict.fromkeys(layer for _, expert in used for layer in expert):
        own = [(weight, expert[layer]) for weight, expert in used if layer in expert]
        update = pcb([len(own) * weight * factors.dense for weight, factors in own])
        merged[layer] = compress(update, min(rank, sum(len(factors.down) for _, factors in own)))
    return merged


def expert_tensors(experts: Sequence[Expert]) -> dict[str, Tensor]:
    return {
        f"expert.{number}.{layer}.{side}": getattr(factors, side)
        for number, expert in enumerate(experts)
        for layer, factors in expert.items()
        for side in ("down", "up")
    }


def stored_experts(tensors: Mapping[str, Tensor], count: int) -> list[Expert]:
    def one(prefix: str) -> Expert:
        downs = [n for n in tensors if n.startswith(prefix) and n.endswith(".down")]
        names = [name.removesuffix(".down") for name in downs]
        return {
            name.removeprefix(prefix): Factors(tensors[f"{name}.down"], tensors[f"{name}.up"])
            for name in names
        }

    return [one(f"expert.{number}.") for number in range(count)]
