"""The profile operations: check everything that can be checked without torch, then work."""

from collections.abc import Collection, Sequence
from os import PathLike
from typing import Annotated

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.lifecycle.outputs import open_for_output, output_file
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Flag, MainModel, ModelName, Place
from tllm.ops.core.storage.provenance import inherit
from tllm.ops.core.text.samples import read_samples
from tllm.ops.steer import control_vector
from tllm.ops.steer.inputs import FitJob
from tllm.ops.steer.pairs import read_pairs
from tllm.ops.steer.profiles import Profile, is_profile, read_profiles
from tllm.ops.steer.settings import FitSettings, Profiles, Strengths, Topics

FIT_METRICS = ("avoidance", "harm", "gate_hit_rate", "gate_false_rate", "topics", "pairs")
BAKE_METRICS = ("logit_error", "avoidance", "loss_rise")
EXPORT_METRICS = ("layers",)


@operation("steer fit", FIT_METRICS, records=True)
def fit_profile(
    pairs: Annotated[Data | Sequence[Place], Flag(repeatable=True)],
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    eval_text: Data | None = None,
    settings: FitSettings = FitSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to the file `out` a profile that steers `model` away from the pairs' topics.

    Args:
        pairs: Rows with `with`, `without` and a `topic`.
        out: The file to write. It appears whole or not at all.
        eval_text: Ordinary text or exchanges to protect. Default: built in.
    """
    given = [pairs] if isinstance(pairs, str | PathLike) else list(pairs)
    paths = [item for item in given if isinstance(item, str | PathLike)]
    rows = [item for item in given if not isinstance(item, str | PathLike)]
    topics = read_pairs([*paths, rows] if rows or not paths else paths)
    ordinary = None if eval_text is None else read_samples(eval_text)
    file = output_file(out, [*paths, eval_text], is_profile, force=force)
    checkpoint = open_checkpoint(model, options.base)
    job = FitJob(
        topics=topics,
        ordinary=ordinary,
        checkpoint=checkpoint,
        layers=settings.layers(checkpoint.architecture),
        settings=settings,
        options=options,
        file=file,
    )
    from tllm.ops.steer.fitting import fit  # torch takes seconds to import

    return fit(job)


@operation("steer bake", BAKE_METRICS, records=True)
def bake_profiles(
    profiles: Profiles,
    out: Place,
    *,
    model: ModelName | None = None,
    strengths: Strengths = (),
    topics: Topics = (),
    gate: bool = True,
    eval_text: Data | None = None,
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to `out` a checkpoint that needs no hook. `model` defaults to the profile's.

    Args:
        profiles: A profile: a file of steering vectors from `steer fit`.
        model: A hub name or a folder. Default: the profiles' own.
        strengths: A factor on the fitted strength, for all profiles or for each. Default: 1.
        topics: Use only this topic.
        gate: Obey a profile's gate, or steer every prompt.
        eval_text: Ordinary text or exchanges to measure the cost on. Default: built in.
    """
    chosen = _ungated(profiles, strengths, topics, gate)
    ordinary = None if eval_text is None else read_samples(eval_text)
    source, destination = open_for_output(
        model or chosen[0].model_reference, out, [*profiles, eval_text], options, force=force
    )
    for profile in chosen:
        profile.check_model(source)
        inherit(direction.state_folder for direction in profile.directions)
    from tllm.ops.core.training.mending import Protected
    from tllm.ops.steer.baking import Baking

    baking = Baking(source, chosen, ordinary, options)
    return carry_out(Protected(baking, options), destination, options)


@operation("steer export", EXPORT_METRICS)
def export_profiles(
    profiles: Profiles,
    out: Place,
    *,
    strengths: Strengths = (),
    topics: Topics = (),
    gate: bool = True,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to the file `out` a control vector for llama.cpp.

    Args:
        profiles: A profile: a file of steering vectors from `steer fit`.
        out: The file to write. It appears whole or not at all.
        strengths: A factor on the fitted strength, for all profiles or for each. Default: 1.
        topics: Use only this topic.
        gate: Obey a profile's gate, or steer every prompt.
    """
    chosen = _ungated(profiles, strengths, topics, gate)
    file = output_file(out, profiles, control_vector.is_control_vector, force=force)
    return control_vector.export(chosen, file, dry_run=options.dry_run)


def _ungated(
    sources: Sequence[Place], strengths: Sequence[float], topics: Collection[str], gate: bool
) -> list[Profile]:
    if not (profiles := read_profiles(sources, strengths, topics, gate=gate)):
        raise InputError("Give at least one --profile.")
    for profile in profiles:
        if any(direction.centre is not None for direction in profile.directions):
            raise InputError(
                f"{profile.path} has a gate, which only `tllm generate` can apply: fixed numbers "
                "cannot depend on the prompt. Add --no-gate to steer every prompt."
            )
    if not any(direction.scale for profile in profiles for direction in profile.directions):
        raise InputError("--strength 0 changes nothing, so there is nothing to write.")
    return profiles
