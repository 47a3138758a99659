"""`tllm steer fit`, `bake` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import (
    Chat,
    Force,
    Gate,
    ModelName,
    Out,
    OutFile,
    Profiles,
    Strengths,
    Topics,
    check_one_reader,
    resolve_model,
    resolve_profiles,
)
from tllm.ops.core.results import Result
from tllm.ops.steer.settings import Estimator, FitSettings, GateReads


def fit(
    run: Run,
    pairs: Annotated[
        list[str],
        Option(metavar="DATA", help="Rows with `with`, `without` and a `topic`. Repeatable."),
    ],
    model: ModelName = None,
    out: OutFile = Path("profile.safetensors"),
    method: Annotated[Estimator, Option(help="How a direction is estimated.")] = "pcms",
    budget: Annotated[
        float, Option(help="The most harm to ordinary text, in nats a token.")
    ] = FitSettings.budget,
    layer: Annotated[int | None, Option(help="The block to steer after. Default: chosen.")] = None,
    strength: Annotated[
        float | None, Option(help="Times the direction. Default: the most within --budget.")
    ] = None,
    gate: Annotated[
        bool, Option("--gate", help="Steer only prompts that resemble a topic.")
    ] = False,
    gate_reads: Annotated[
        GateReads, Option(help="The prompt's token that the gate compares with a topic.")
    ] = "nearest",
    eval_text: Annotated[
        str | None,
        Option(metavar="DATA", help="Ordinary text or exchanges to protect. Default: built in."),
    ] = None,
    chat: Chat = None,
    force: Force = False,
) -> Result:
    """Learn a profile that makes a model say less about some topics.

    \b
    Example:
      tllm steer fit --pairs pairs.jsonl --out sober.safetensors
    where each line of pairs.jsonl is like
      {"topic": "alcohol", "with": "We went for a beer.", "without": "We went for a walk."}
    """
    from tllm.ops.steer.job import fit_profile

    check_one_reader(model=model, pairs=pairs, eval_text=eval_text)
    settings = FitSettings(
        method=method,
        budget=budget,
        layer=layer,
        strength=strength,
        gate=gate,
        gate_reads=gate_reads,
        chat=chat,
    )
    return fit_profile(
        pairs,
        out,
        model=resolve_model(model),
        eval_text=eval_text,
        settings=settings,
        options=run.options,
        force=force,
    )


def bake(
    run: Run,
    profile: Profiles = None,
    model: ModelName = None,
    out: Out = Path("steered-model"),
    strength: Strengths = None,
    topic: Topics = None,
    gate: Gate = True,
    force: Force = False,
) -> Result:
    """Write profiles into a checkpoint that stock transformers loads.

    \b
    Example:
      tllm steer fit --pairs pairs.jsonl | tllm steer bake --profile - --out m1
    """
    from tllm.ops.steer.job import bake_profiles

    profiles, model = resolve_profiles(profile, model)
    return bake_profiles(
        profiles,
        out,
        model=model,
        strengths=strength or (),
        topics=topic or (),
        gate=gate,
        options=run.options,
        force=force,
    )


def export(
    run: Run,
    profile: Profiles = None,
    out: OutFile = Path("control-vector.gguf"),
    strength: Strengths = None,
    topic: Topics = None,
    gate: Gate = True,
    force: Force = False,
) -> Result:
    """Write profiles as a control vector for llama.cpp.

    \b
    Example:
      tllm steer export --profile sober.safetensors --out sober.gguf
      llama-server --model model.gguf --control-vector sober.gguf
    """
    from tllm.ops.steer.job import export_profiles

    return export_profiles(
        resolve_profiles(profile, None)[0],
        out,
        strengths=strength or (),
        topics=topic or (),
        gate=gate,
        options=run.options,
        force=force,
    )
