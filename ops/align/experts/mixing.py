"""A base model with experts laid over its layers, in any blend and with no reloading."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tllm.ops.align.experts.bundle import WEIGHTS, Blend, Blends, Bundle, BundleManifest
from tllm.ops.align.experts.extraction import Expert, stored_experts
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.decoding import EnsembleMember
from tllm.ops.core.models.loading import load_tensors
from tllm.ops.core.models.model import Model

_LEAST_SUM = 0.05  # scores are divided by their sum, which nothing else keeps from zero
Router = dict[str, Tensor]  # by layer: [members, in + 1], the last column being the bias


def router_tensors(routers: Sequence[Router]) -> dict[str, Tensor]:
    return {
        f"router.{n}.{layer}": t for n, router in enumerate(routers) for layer, t in router.items()
    }


def gates(router: Tensor, x: Tensor) -> Tensor:
    """Each member's share, for each token. Scaling by width lets one rate suit every layer."""
    scores: Tensor = x.to(router) @ router[:, :-1].T * x.shape[-1] ** -0.5 + router[:, -1]
    return scores / scores.sum(-1, keepdim=True).clamp(min=_LEAST_SUM)


@dataclass(frozen=True)
class _Overlay:
    """One layer's experts side by side, so that a blend costs two small products."""

    down: Tensor  # [ranks, in]
    up: Tensor  # [out, ranks]
    fixed: Tensor  # [ranks]
    routed: list[tuple[Tensor, Tensor]]  # a router, and [members, ranks] to spread its gates

    def __call__(self, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        x, shares = inputs[0].to(self.down), self.fixed
        for router, spread in self.routed:
            shares = shares + gates(router, x) @ spread
        return output + ((x @ self.down.T * shares) @ self.up.T).to(output)


@dataclass
class Mixer:
    model: Model
    description: BundleManifest
    experts: Sequence[Expert]
    routers: list[Router]

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for expert in self.experts for layer in expert))

    def _overlay(self, layer: str, blend: Blend) -> _Overlay | None:
        device = self.model.net.get_submodule(layer).weight.device
        members = {
            n: self.description.members(self.description.routers[n]) for n, _ in blend.routers
        }
        fixed = dict(blend.experts)
        active = sorted({*fixed, *(member for group in members.values() for member in group)})
        if not (own := {n: self.experts[n][layer] for n in active if layer in self.experts[n]}):
            return None
        owners = [number for number, factors in own.items() for _ in factors.down]
        routed = []
        for number, share in blend.routers:
            spread = share * (torch.tensor(members[number])[:, None] == torch.tensor(owners))
            routed.append((self.routers[number][layer].to(device), spread.to(device)))
        return _Overlay(
            torch.cat([factors.down for factors in own.values()]).to(device),
            torch.cat([factors.up for factors in own.values()], 1).to(device),
            torch.tensor([fixed.get(owner, 0.0) for owner in owners], device=device),
            routed,
        )

    @contextmanager
    def _applying(self, overlays: Mapping[Any, _Overlay]) -> Iterator[None]:
        with ExitStack() as stack:
            for module, overlay in overlays.items():
                stack.enter_context(module.register_forward_hook(overlay))
            yield

    def ensemble(self, blends: Blends) -> list[EnsembleMember]:
        found: list[EnsembleMember] = []
        for weight, blend in blends:
            overlays = {
                self.model.net.get_submodule(layer): overlay
                for layer in self.layers
                if (overlay := self._overlay(layer, blend))
            }
            found.append((weight, partial(self._applying, overlays)))
        return found


def load_mixer(bundle: Bundle, model: Model) -> Mixer:
    tensors, description = load_tensors(bundle.folder / WEIGHTS), bundle.description
    try:
        mixer = Mixer(model, description, stored_experts(tensors, len(description.experts)), [])
        for layer in mixer.layers:
            model.net.get_submodule(layer)
        for number in range(len(description.routers)):
            mixer.routers.append({n: tensors[f"router.{number}.{n}"] for n in mixer.layers})
    except (KeyError, AttributeError) as error:
        raise InputError(
            f"{bundle.folder / WEIGHTS}: {error} is amiss. Restore the file."
        ) from None
    if not all(mixer.experts):
        raise InputError(f"{bundle.folder / WEIGHTS}: an expert is missing. Restore the file.")
    return mixer
