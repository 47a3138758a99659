"""The experts operations: check everything that can be checked without torch, then work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tllm.ops.align.experts.bundle import open_bundle
from tllm.ops.align.experts.objectives import Judge, read_objectives
from tllm.ops.align.experts.preferences import grid
from tllm.ops.align.experts.settings import MIXTURES, ExpertSettings, Mixture
from tllm.ops.align.experts.sources import check_experts, open_experts, their_base
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.data.mixture_weights import Weights, parse_weights
from tllm.ops.core.errors import InputError, check_choice
from tllm.ops.core.lifecycle.outputs import (
    Findings,
    Place,
    open_for_output,
    output_folder,
    planned,
    publish,
)
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.ranks import refuse_ranks
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.lineage import read_lineage
from tllm.ops.core.storage.provenance import inherit, recording
from tllm.ops.core.storage.publishing import workspace
from tllm.ops.core.storage.state import step_folder
from tllm.ops.core.text.prompts import complete

_BUILT = ("experts", "routers", "update_lost", "tchebycheff", "tchebycheff_soup")
_SWEPT = ("hypervolume", "spearman", "tchebycheff")
_PLOTTER = "tllm align experts sweep"


def bundle_experts(
    experts: Mapping[str, Place],
    out: Place,
    *,
    model: Place | None = None,
    rewards: Mapping[str, str | Judge] | None = None,
    prompts: str | None = None,
    settings: ExpertSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write a bundle to `out`. With `rewards`, by objective, it gets routers too.

    A reward is as the flag, or a function of a prompt and a response. The rest are the flags of
    `tllm align experts`.
    """
    settings, options = settings or ExpertSettings(), options or RunOptions()
    refuse_ranks("align experts")
    requirements = parse_requirements(options.require, _BUILT)
    inputs = [*experts.values(), *(rewards or {}).values(), prompts]
    output_folder(out, inputs, force=force)
    with collecting_warnings() as warnings, recording():
        sources = open_experts(experts, options.base)
        objectives = read_objectives(rewards, prompts, list(sources)) if rewards else None
        named, plain = model or their_base(sources), replace(options, base=None)
        base, destination = open_for_output(
            named, out, inputs, plain, requirements, force=force, resume=resume
        )
        check_experts(sources, base)
        inherit(step_folder(step) for expert in sources.values() for step in expert.lineage.steps)
        from tllm.ops.align.experts.building import Building  # torch takes seconds to import

        building = Building(_BUILT, base, sources, objectives, settings, options, destination)
        return replace(building.run(requirements, force, resume), warnings=warnings)


def completer(
    model: Place, preference: Weights, mixture: Mixture, base: str | None
) -> Callable[..., Result]:
    """`complete`, for a bundle at one preference."""
    bundle = open_bundle(model, base)
    described = bundle.description
    blends = described.blends(
        parse_weights("preference", preference, described.objectives), mixture
    )

    def adapt(loaded: Any) -> Any:
        from tllm.ops.align.experts.mixing import load_mixer

        return load_mixer(bundle, loaded).ensemble(blends)

    return partial(complete, bundle.base, adapt=adapt)


def export_mixture(
    model: Place,
    preference: Weights,
    out: Place,
    *,
    mixture: Mixture = "soup",
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write the bundle `model` at one preference as a plain checkpoint."""
    options = options or RunOptions()
    refuse_ranks("align experts export")
    requirements = parse_requirements(options.require, ["logit_error"])
    check_choice("mixture", mixture, ("soup", "experts"))
    bundle = open_bundle(model, options.base)
    base, described = bundle.base, bundle.description
    point = parse_weights("preference", preference, described.objectives)
    settings = {
        "mixture": mixture,
        "preference": dict(zip(described.objectives, point, strict=True)),
    }
    destination = output_folder(out, [model, base.folder], force=force)
    if options.dry_run:
        return planned(["logit_error"], out=str(destination), **settings)
    from tllm.ops.align.experts.folding import fold
    from tllm.ops.core.models.saving import saved_size

    held = workspace(destination, force=force, needed_bytes=saved_size(base, options.dtype))
    with collecting_warnings() as warnings, recording(), held as space:
        inherit(map(step_folder, read_lineage(bundle.folder).steps))
        if described.routers:
            warn("Routers depend on the token, so no checkpoint can hold them. They are left out.")
        error = fold(bundle, described.blends(point, mixture), space.staged, options)
        result = publish(
            space,
            base,
            open_checkpoint(space.staged),
            Findings({"logit_error": error}, [], settings),
            command="align experts export",
            settings=settings,
            seed=options.seed,
            requirements=requirements,
            files={},
        )
        return replace(result, warnings=warnings)


def sweep_preferences(
    model: Place,
    rewards: Mapping[str, str | Judge],
    *,
    prompts: str | None = None,
    mixtures: Sequence[Mixture] = MIXTURES,
    parts: int = 4,
    plot: Place | None = None,
    settings: ExpertSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Score the bundle `model` over a grid of preferences. The metrics are the first mixture's."""
    settings, options = settings or ExpertSettings(), options or RunOptions()
    refuse_ranks("align experts sweep")
    requirements = parse_requirements(options.require, _SWEPT)
    if not mixtures or parts < 1:
        raise InputError("A sweep needs at least one of --mixtures, and --parts of 1 or more.")
    for mixture in mixtures:
        check_choice("mixtures", mixture, MIXTURES)
    picture = None if plot is None else plot_file(plot, force, _PLOTTER)
    bundle = open_bundle(model, options.base)
    names = bundle.description.objectives
    with collecting_warnings() as warnings:
        objectives, points = read_objectives(rewards, prompts, names), grid(len(names), parts)
        from tllm.ops.align.experts import sweeping
        from tllm.ops.align.experts.mixing import load_mixer
        from tllm.ops.align.experts.scoring import Rewards, Scale
        from tllm.ops.core.models.loading import load_model

        rows = Rewards(objectives, bundle.base, settings).limited(settings.limit)
        if options.dry_run:
            return planned(_SWEPT, preferences=len(points), mixtures=list(mixtures))
        mixer = load_mixer(bundle, load_model(bundle.base, options))
        rows.load_judges(mixer.model.device)
        scale = Scale(mixer, rows, options.seed)
        fronts = sweeping.measure_fronts(scale, bundle.description, points, mixtures)
        details = sweeping.summarise(points, fronts)
        details["objectives"] = names
        if picture:
            drawing = sweeping.draw(names, fronts, details["table"], _PLOTTER)
            details["plot"] = str(picture.publish(drawing))
        metrics = {name: details["table"][0][name] for name in _SWEPT}
        return Result(None, metrics, details, warnings, unmet(requirements, metrics))
