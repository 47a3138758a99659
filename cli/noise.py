"""`tllm align noise`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Force, ModelName, Out, Resume, check_one_reader, listed, resolve_model
from tllm.ops.align.noise.settings import KINDS, NoiseLoss, NoiseSettings
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings


def noise(
    run: Run,
    training: TrainSettings,
    data: Annotated[
        str, Option("--data", metavar="DATA", help="Rows with instruction, input, target and task.")
    ],
    model: ModelName = None,
    out: Out = Path("tolerant-model"),
    eval_data: Annotated[
        str | None, Option(metavar="DATA", help="Rows to test on. Default: a fifth of --data.")
    ] = None,
    loss: Annotated[
        NoiseLoss, Option(help="The first three are forms of CoIPO; the others are baselines.")
    ] = NoiseSettings.loss,
    kinds: Annotated[str, Option(help="The kinds of noise.")] = ",".join(KINDS),
    strength: Annotated[
        float, Option(help="The share of words changed. It also scales the clutter.")
    ] = NoiseSettings.strength,
    protect: Annotated[
        bool, Option("--protect/--no-protect", help="Leave the words of a task's labels whole.")
    ] = NoiseSettings.protect,
    mu: Annotated[float, Option(help="The weight of the KL terms.")] = NoiseSettings.mu,
    cap: Annotated[
        float, Option(help="Nats beyond which an unrelated prompt is far enough.")
    ] = NoiseSettings.cap,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Tune a model to tolerate typos and clutter in its instructions.

    \b
    Example:
      tllm align noise --data tasks.jsonl --out m1
    where each line of tasks.jsonl is like
      {"task": "size", "instruction": "Is it big or small?", "input": "An ant", "target": "small"}
    """
    from tllm.ops.align.noise.job import tolerate_noise

    check_one_reader(model=model, data=data, eval_data=eval_data)
    return tolerate_noise(
        data,
        out,
        model=resolve_model(model),
        eval_data=eval_data,
        settings=NoiseSettings(
            loss=loss, kinds=listed(kinds), strength=strength, protect=protect, mu=mu, cap=cap
        ),
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )
