"""A stock pipeline with its anchors, checked against each other and sampled at any strengths."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import diffusers
import torch

from tllm.ops.core.data.images import Image
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.lineage import read_json
from tllm.ops.steer.diffusion.mixing import LEARNED, MixedDenoiser
from tllm.ops.steer.diffusion.settings import DiffusionSettings
from tllm.ops.steer.diffusion.sources import PipelineFiles

_SHAPE = ("_class_name", "in_channels", "out_channels", "sample_size", "cross_attention_dim")
_NEAR = 0.02  # of the reference's norm; this close, mixed weights did as well as DeRaDiff


def _stock_class(source: PipelineFiles, name: object) -> Any:
    if not isinstance(name, str) or not hasattr(diffusers, name):
        raise InputError(f"{source.name}: diffusers has no class {name!r}.")
    return getattr(diffusers, name)


def _schedule(source: PipelineFiles) -> dict[str, Any]:
    """What two models must share, whichever sampler each was saved with."""
    config = read_json(source.part("scheduler") / "scheduler_config.json")
    scheduler = _stock_class(source, config.get("_class_name")).from_config(config)
    levels = getattr(scheduler, "alphas_cumprod", None)
    variance = config.get("variance_type")
    return {
        "noise schedule": scheduler.sigmas if levels is None else levels,
        "prediction type": scheduler.config.get("prediction_type"),
        "learned variance": variance if variance in LEARNED else None,
    }


def _differ(first: Any, second: Any) -> bool:
    if not isinstance(first, torch.Tensor):
        return bool(first != second)
    return first.shape != second.shape or not first.allclose(second, rtol=1e-4)


def check_pair(reference: PipelineFiles, anchor: PipelineFiles) -> None:
    ours, theirs = (read_json(s.part(s.denoiser) / "config.json") for s in (reference, anchor))
    odd = [key for key in _SHAPE if ours.get(key) != theirs.get(key)]
    if anchor.index:
        schedules = zip(_schedule(reference).items(), _schedule(anchor).values(), strict=True)
        odd += [name for (name, first), second in schedules if _differ(first, second)]
    else:
        warn(f"{anchor.name} has no scheduler, so it is taken to share the reference's.")
    if odd:
        raise InputError(
            f"The anchor {anchor.name} and the reference differ in their {odd[0].strip('_')}, so "
            "their steps cannot be mixed. Give an anchor that was tuned from this reference."
        )
    for part in set(anchor.text_encoders) & set(reference.text_encoders):
        if anchor.weights_hash(part) != reference.weights_hash(part):
            warn(f"{anchor.name} stores another {part}. The reference's is used for both.")


def check_prompts(
    reference: PipelineFiles, prompted: bool, settings: DiffusionSettings
) -> dict[str, Any]:
    """The pipeline's own arguments for the settings."""
    kind = _stock_class(reference, reference.index["_class_name"])
    accepted = inspect.signature(kind.__call__).parameters
    if prompted != ("prompt" in accepted):
        needs = "takes no --prompt" if prompted else "is text-to-image, so give a --prompt"
        raise InputError(f"{reference.name} {needs}.")
    if settings.scheduler == "ddim" and _schedule(reference)["learned variance"]:
        raise InputError(f"{reference.name} learns its variance, which DDIM has no use for.")
    given = {"guidance_scale": settings.guidance, "height": settings.size, "width": settings.size}
    if any(value is not None and name not in accepted for name, value in given.items()):
        raise InputError(f"{reference.name} takes no --guidance or --size.")
    if settings.guidance is None and "guidance_scale" in accepted:
        given["guidance_scale"] = accepted["guidance_scale"].default
    return {name: value for name, value in given.items() if value is not None}


def _load(kind: Any, source: PipelineFiles, folder: Any, device: torch.device) -> Any:
    try:
        return kind.from_pretrained(folder, use_safetensors=True).to(device)
    except Exception as error:
        raise InputError(f"{source.name} does not load ({first_line(error)}).") from error


@torch.no_grad()
def _is_near(reference: torch.nn.Module, anchor: torch.nn.Module) -> bool:
    ours, theirs = (dict(net.named_parameters()) for net in (reference, anchor))
    if {n: w.shape for n, w in ours.items()} != {n: w.shape for n, w in theirs.items()}:
        return False
    moved = math.hypot(*(float((theirs[name] - weight).norm()) for name, weight in ours.items()))
    return moved <= _NEAR * math.hypot(*(float(weight.norm()) for weight in ours.values()))


class Sampler:
    """The pipeline keeps every part that it came with, a safety checker too."""

    def __init__(
        self,
        reference: PipelineFiles,
        anchors: Sequence[PipelineFiles],
        arguments: dict[str, Any],
        settings: DiffusionSettings,
        options: RunOptions,
    ) -> None:
        diffusers.utils.logging.set_verbosity_error()
        diffusers.utils.logging.disable_progress_bar()
        device = choose_device(options.device)
        self.pipeline = _load(diffusers.DiffusionPipeline, reference, reference.folder, device)
        self.pipeline.set_progress_bar_config(disable=True)
        if settings.scheduler == "ddim":
            config = self.pipeline.scheduler.config
            self.pipeline.scheduler = diffusers.DDIMScheduler.from_config(config)
        self._denoiser = getattr(self.pipeline, reference.denoiser)
        self._anchors = [
            _load(type(self._denoiser), a, a.part(a.denoiser), device) for a in anchors
        ]
        self._arguments, self.method = arguments, settings.method
        if self.method is None:
            between = all(
                min(1 - sum(point), *point) >= 0 for point in settings.points(len(anchors))
            )
            near = between and all(_is_near(self._denoiser, net) for net in self._anchors)
            self.method = "weights" if near else "deradiff"

    @contextmanager
    def _mixed(self, strengths: Sequence[float]) -> Iterator[None]:
        forwards = [net.forward for net in (self._denoiser, *self._anchors)]
        guided = self._arguments.get("guidance_scale", 0) > 1
        self._denoiser.forward = MixedDenoiser(forwards, strengths, self.pipeline.scheduler, guided)
        try:
            yield
        finally:
            del self._denoiser.forward

    @contextmanager
    def _interpolated(self, strengths: Sequence[float]) -> Iterator[None]:
        own = {name: weight.data for name, weight in self._denoiser.named_parameters()}
        try:
            for name, start in own.items():
                pairs = zip(strengths, self._anchors, strict=True)
                moves = (strength * (net.get_parameter(name) - start) for strength, net in pairs)
                self._denoiser.get_parameter(name).data = sum(moves, start)
            yield
        finally:
            for name, start in own.items():
                self._denoiser.get_parameter(name).data = start

    @torch.no_grad()
    def __call__(
        self, strengths: Sequence[float], cases: Sequence[tuple[str | None, int]], steps: int
    ) -> list[Image]:
        """An image for each prompt and seed. Each has its own generator, whatever the batch."""
        prompts = [prompt for prompt, _ in cases]
        wanted = {"batch_size": len(cases)} if prompts[0] is None else {"prompt": prompts}
        generators = [torch.Generator().manual_seed(seed) for _, seed in cases]
        with (self._mixed if self.method == "deradiff" else self._interpolated)(strengths):
            made = self.pipeline(
                generator=generators, num_inference_steps=steps, **wanted, **self._arguments
            )
        return list(made.images)
