"""The diffusion operation: check the pair and the strengths, then sample."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from tllm.ops.core.data.user_code import call_for_number, load_callable, names_code
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.lifecycle.outputs import output_folder
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Flag, ModelName, Place
from tllm.ops.steer.diffusion.settings import DiffusionSettings
from tllm.ops.steer.diffusion.sources import open_source

_METRICS = ("images", "reward", "distance", "reward_gain")
_BRIGHTNESS = "brightness"


@operation("steer diffusion", _METRICS, records=True, one_process=True, one_device=True)
def realign(
    model: ModelName,
    anchors: Annotated[Sequence[Place], Flag("MODEL", name="anchor")],
    out: Place,
    *,
    prompts: Annotated[Sequence[str], Flag(name="prompt")] = (),
    reward: Annotated[str | Callable[[Any, str | None], float] | None, Flag("FILE.py")] = None,
    settings: DiffusionSettings = DiffusionSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to the folder `out` samples from between the pipeline `model` and its `anchors`.

    Args:
        model: The reference pipeline.
        anchors: An aligned copy, or its UNet.
        prompts: A prompt, for a text-to-image pipeline.
        reward: A file that defines reward(image, prompt), or the word brightness.
            In Python, such a function too.
    """
    if not anchors:
        raise InputError("Give an --anchor: a copy of the model that was aligned.")
    points = settings.points(len(anchors))
    if isinstance(reward, str) and names_code(reward):
        reward = load_callable(reward, "reward", "image, prompt")
    elif isinstance(reward, str) and reward != _BRIGHTNESS:
        raise InputError(f"--reward {reward}: write {_BRIGHTNESS}, or FILE.py:FUNCTION.")
    destination = output_folder(out, (model, *anchors), force=force)
    reference = open_source(model, whole=True)
    sources = [open_source(anchor, whole=False) for anchor in anchors]
    hashes = [source.weights_hash(source.denoiser) for source in (reference, *sources)]
    if hashes[0] in hashes[1:]:
        warn("An anchor has the reference's own weights, so its strength changes nothing.")
    if any(min(1 - sum(point), *point) < -1e-9 for point in points):
        warn("Strengths below 0, or that sum to more than 1, extrapolate and are less reliable.")
    import_extra("diffusers", "vision")
    from tllm.ops.core.models.devices import choose_device  # torch takes seconds to import
    from tllm.ops.steer.diffusion import gallery, sampler

    choose_device(options.device)  # before diffusers' models import bitsandbytes
    for source in sources:
        sampler.check_pair(reference, source)
    arguments = sampler.check_prompts(reference, bool(prompts), settings)
    asked: Sequence[str | None] = prompts or [None]
    cases = [(text, options.seed + n) for text in asked for n in range(settings.samples)]
    judge = gallery.brightness if isinstance(reward, str) else reward
    method = gallery.Gallery(
        partial(sampler.Sampler, reference, sources, arguments, settings, options),
        hashes,
        points,
        cases,
        judge and partial(call_for_number, "The reward", judge),
        settings,
    )
    return carry_out(method, destination, options)
