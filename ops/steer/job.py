"""The profile operations: check everything that can be checked without torch, then work."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.data.records import Data
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.outputs import Place, open_for_output
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.results import Requirement, Result, parse_requirements
from tllm.ops.core.storage.provenance import inherit, recording
from tllm.ops.core.storage.publishing import OutputFile
from tllm.ops.core.text.samples import Sample, read_samples
from tllm.ops.steer import control_vector
from tllm.ops.steer.pairs import Pair, read_pairs
from tllm.ops.steer.profiles import Profile, is_profile, read_profiles
from tllm.ops.steer.settings import FitSettings

FIT_METRICS = ("avoidance", "harm", "gate_hit_rate", "gate_false_rate", "topics", "pairs")
BAKE_METRICS = ("logit_error", "avoidance")
EXPORT_METRICS = ("layers",)


@dataclass(frozen=True, kw_only=True)
class FitJob:
    """Checked inputs."""

    topics: dict[str, list[Pair]]
    ordinary: list[Sample] | None
    checkpoint: Checkpoint
    layers: list[int]
    settings: FitSettings
    options: RunOptions
    requirements: list[Requirement]
    file: OutputFile


def fit_profile(
    pairs: Data | Sequence[Place],
    out: Place,
    *,
    model: Place = DEFAULT_MODEL,
    eval_text: Data | None = None,
    settings: FitSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write to the file `out` a profile that steers `model` away from the pairs' topics.

    `pairs` is a path, a list of paths or a list of mappings. The rest are `steer fit`'s flags.
    """
    settings, options = settings or FitSettings(), options or RunOptions()
    with collecting_warnings() as warnings, recording():
        requirements = parse_requirements(options.require, FIT_METRICS)
        given = [pairs] if isinstance(pairs, str | PathLike) else list(pairs)
        paths = [item for item in given if isinstance(item, str | PathLike)]
        rows = [item for item in given if not isinstance(item, str | PathLike)]
        topics = read_pairs([*paths, rows] if rows or not paths else paths)
        ordinary = None if eval_text is None else read_samples(eval_text)
        file = OutputFile(Path(out).expanduser().resolve(), force, is_profile)
        file.check([*paths, eval_text])
        checkpoint = open_checkpoint(model, options.base)
        job = FitJob(
            topics=topics,
            ordinary=ordinary,
            checkpoint=checkpoint,
            layers=settings.layers(checkpoint.architecture),
            settings=settings,
            options=options,
            requirements=requirements,
            file=file,
        )
        from tllm.ops.steer.fitting import fit  # torch takes seconds to import

        return replace(fit(job), warnings=warnings)


def bake_profiles(
    profiles: Sequence[Place],
    out: Place,
    *,
    model: Place | None = None,
    strengths: Sequence[float] = (),
    topics: Collection[str] = (),
    gate: bool = True,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write to `out` a checkpoint that needs no hook. `model` defaults to the profile's."""
    options = options or RunOptions()
    with collecting_warnings() as warnings, recording():
        requirements = parse_requirements(options.require, BAKE_METRICS)
        chosen = _ungated(profiles, strengths, topics, gate)
        source, destination = open_for_output(
            model or chosen[0].model_reference, out, profiles, options, requirements, force=force
        )
        for profile in chosen:
            profile.check_model(source)
            inherit(direction.state_folder for direction in profile.directions)
        from tllm.ops.steer.baking import bake

        result = bake(source, chosen, destination, options, requirements, force=force)
        return replace(result, warnings=warnings)


def export_profiles(
    profiles: Sequence[Place],
    out: Place,
    *,
    strengths: Sequence[float] = (),
    topics: Collection[str] = (),
    gate: bool = True,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write to the file `out` a control vector for llama.cpp."""
    options = options or RunOptions()
    with collecting_warnings() as warnings:
        requirements = parse_requirements(options.require, EXPORT_METRICS)
        chosen = _ungated(profiles, strengths, topics, gate)
        file = OutputFile(Path(out).expanduser().resolve(), force, control_vector.is_control_vector)
        file.check(profiles)
        result = control_vector.export(chosen, file, requirements, dry_run=options.dry_run)
        return replace(result, warnings=warnings)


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
