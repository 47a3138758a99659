"""The diffusion operation: check the pair and the strengths, then sample."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from tllm.ops.core.data.user_code import call_for_number, load_callable, names_code
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.outputs import (
    Findings,
    Origin,
    Place,
    output_folder,
    planned,
    publish,
)
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.ranks import refuse_ranks
from tllm.ops.core.results import Result, parse_requirements
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.storage.publishing import workspace
from tllm.ops.steer.diffusion.settings import DiffusionSettings
from tllm.ops.steer.diffusion.sources import open_source

_COMMAND = "steer diffusion"
_METRICS = ("images", "reward", "distance", "reward_gain")
_BRIGHTNESS = "brightness"


def realign(
    model: Place,
    anchors: Sequence[Place],
    out: Place,
    *,
    prompts: Sequence[str] = (),
    reward: str | Callable[[Any, str | None], float] | None = None,
    settings: DiffusionSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write to the folder `out` samples from between the pipeline `model` and its `anchors`.

    `reward` is as the flag, or a function of an image and its prompt. The rest are the flags of
    `tllm steer diffusion`.
    """
    settings, options = settings or DiffusionSettings(), options or RunOptions()
    refuse_ranks(_COMMAND)
    requirements = parse_requirements(options.require, _METRICS)
    if not anchors:
        raise InputError("Give an --anchor: a copy of the model that was aligned.")
    points = settings.points(len(anchors))
    if isinstance(reward, str) and names_code(reward):
        reward = load_callable(reward, "reward", "image, prompt")
    elif isinstance(reward, str) and reward != _BRIGHTNESS:
        raise InputError(f"--reward {reward}: write {_BRIGHTNESS}, or FILE.py:FUNCTION.")
    destination = output_folder(out, (model, *anchors), force=force)
    with collecting_warnings() as warnings, recording():
        reference = open_source(model, whole=True)
        sources = [open_source(anchor, whole=False) for anchor in anchors]
        hashes = [source.weights_hash(source.denoiser) for source in (reference, *sources)]
        if hashes[0] in hashes[1:]:
            warn("An anchor has the reference's own weights, so its strength changes nothing.")
        if any(min(1 - sum(point), *point) < -1e-9 for point in points):
            warn(
                "Strengths below 0, or that sum to more than 1, extrapolate and are less reliable."
            )
        import_extra("diffusers", "vision")
        from tllm.ops.steer.diffusion import gallery, sampler  # torch takes seconds to import

        for source in sources:
            sampler.check_pair(reference, source)
        arguments = sampler.check_prompts(reference, bool(prompts), settings)
        asked: Sequence[str | None] = prompts or [None]
        cases = [(text, options.seed + n) for text in asked for n in range(settings.samples)]
        if options.dry_run:
            return planned(
                _METRICS, out=str(destination), strengths=points, images=len(cases) * len(points)
            )
        judge = gallery.brightness if isinstance(reward, str) else reward
        with workspace(destination, force=force) as space:
            table = gallery.write_gallery(
                sampler.Sampler(reference, sources, arguments, settings, options),
                points,
                cases,
                judge and partial(call_for_number, "The reward", judge),
                settings,
                space.staged,
            )
            last = table[-1]
            gain = last["reward"] - table[0]["reward"] if judge and len(table) > 1 else None
            metrics = {"images": len(cases) * len(table), "reward_gain": gain}
            metrics |= {"reward": last["reward"], "distance": last["distance"]}
            result = publish(
                space,
                Origin(hashes[0]),
                Origin(hashes[0]),
                Findings(metrics, [], {"table": table}),
                command=_COMMAND,
                settings=asdict(settings) | {"anchors": hashes[1:]},
                seed=options.seed,
                requirements=requirements,
                files={"grid": gallery.GRID, "csv": gallery.TABLE},
            )
        return replace(result, warnings=warnings)
