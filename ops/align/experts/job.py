"""The experts operations: check everything that can be checked without torch, then work."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from tllm.ops.align.experts.bundle import open_bundle
from tllm.ops.align.experts.objectives import Judge, read_objectives
from tllm.ops.align.experts.preferences import grid
from tllm.ops.align.experts.settings import MIXTURES, ExpertSettings, Mixture, Preference
from tllm.ops.align.experts.sources import check_experts, open_experts, their_base
from tllm.ops.core.data.mixture_weights import parse_weights
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import open_for_output, output_folder
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Flag, ModelName, Place, Plot
from tllm.ops.core.storage.lineage import read_lineage
from tllm.ops.core.storage.provenance import inherit
from tllm.ops.core.storage.state import step_folder

_BUILT = ("experts", "routers", "update_lost", "tchebycheff", "tchebycheff_soup")
_SWEPT = ("hypervolume", "spearman", "tchebycheff")
_PLOTTER = "tllm align experts sweep"


@operation("align experts", _BUILT, records=True, one_process=True)
def bundle_experts(
    experts: Annotated[Mapping[str, Place], Flag("NAME=PATH", name="expert")],
    out: Place,
    *,
    model: ModelName | None = None,
    rewards: Annotated[Mapping[str, str | Judge] | None, Flag("NAME=SOURCE", name="reward")] = None,
    prompts: DataFile | None = None,
    settings: ExpertSettings = ExpertSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write a bundle to `out`. With `rewards`, by objective, it gets routers too.

    Args:
        experts: An adapter or checkpoint tuned for that objective.
        model: The experts' base. Default: the adapters' own.
        rewards: Text to be likely, FILE.py[:FUNCTION], or MODEL[#LABEL]. Once for each objective.
            In Python, a function of a prompt and a response too.
        prompts: Prompts to answer, for a reward model or function.
    """
    inputs = [*experts.values(), *(rewards or {}).values(), prompts]
    output_folder(out, inputs, force=force)
    sources = open_experts(experts, options.base)
    objectives = read_objectives(rewards, prompts, list(sources)) if rewards else None
    named, plain = model or their_base(sources), options.replace(base=None)
    base, destination = open_for_output(named, out, inputs, plain, force=force, resume=resume)
    check_experts(sources, base)
    inherit(step_folder(step) for expert in sources.values() for step in expert.lineage.steps)
    from tllm.ops.align.experts.building import Building  # torch takes seconds to import

    method = Building(base, sources, objectives, settings, options, resume=resume)
    return carry_out(method, destination, options)


@operation("align experts export", ["logit_error"], records=True, one_process=True)
def export_mixture(
    model: Annotated[ModelName, Flag("BUNDLE")],
    preference: Preference,
    out: Place,
    *,
    mixture: Literal["soup", "experts"] = "soup",
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write the bundle `model` at one preference as a plain checkpoint.

    Args:
        model: From `align experts`.
        preference: For a bundle: the objectives' weights. Default: equal.
        mixture: Without the merged experts, or with them.
    """
    bundle = open_bundle(model, options.base)
    point = parse_weights("preference", preference, bundle.description.objectives)
    destination = output_folder(out, [model, bundle.base.folder], force=force)
    inherit(map(step_folder, read_lineage(bundle.folder).steps))
    from tllm.ops.align.experts.folding import Folding
    from tllm.ops.core.training.mending import Protected

    method = Protected(Folding(bundle, point, mixture, options), options)
    return carry_out(method, destination, options)


@operation("align experts sweep", _SWEPT, one_process=True)
def sweep_preferences(
    model: Annotated[ModelName, Flag("BUNDLE")],
    rewards: Annotated[Mapping[str, str | Judge], Flag("NAME=SOURCE", name="reward")],
    *,
    prompts: DataFile | None = None,
    mixtures: Annotated[
        Sequence[Mixture], Field(min_length=1), Flag("A,B,...", commas=True)
    ] = MIXTURES,
    parts: Annotated[int, Field(ge=1, le=100)] = 4,
    plot: Plot | None = None,
    settings: Annotated[
        ExpertSettings, Flag(only=("max_new_tokens", "limit", "chat"))
    ] = ExpertSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Score the bundle `model` over a grid of preferences. The metrics are the first mixture's.

    Args:
        model: From `align experts`.
        rewards: Text to be likely, FILE.py[:FUNCTION], or MODEL[#LABEL]. Once for each objective.
            In Python, a function of a prompt and a response too.
        prompts: Prompts to answer, for a reward model or function.
        mixtures: The mixtures to compare.
        parts: The grid's resolution: preference weights are multiples of 1 / this.
    """
    picture = None if plot is None else plot_file(plot, force, _PLOTTER)
    bundle = open_bundle(model, options.base)
    names = bundle.description.objectives
    objectives, points = read_objectives(rewards, prompts, names), grid(len(names), parts)
    from tllm.ops.align.experts import sweeping
    from tllm.ops.align.experts.mixing import load_mixer
    from tllm.ops.align.experts.scoring import Rewards, Scale
    from tllm.ops.core.models.loading import load_model

    rows = Rewards(objectives, bundle.base, settings).limited(settings.limit)
    if options.dry_run:
        needed = to_read([bundle.base], options)
        return planned(preferences=len(points), mixtures=list(mixtures), estimate=needed)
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
    return Result(None, metrics, details)
