"""`tllm steer diffusion`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Force, Out, numbers, resolve_model
from tllm.ops.core.results import Result
from tllm.ops.steer.diffusion.settings import DiffusionSettings, Method, Scheduler


def diffusion(
    run: Run,
    model: Annotated[str, Option("--model", metavar="MODEL", help="The reference pipeline.")],
    anchor: Annotated[
        list[str], Option(metavar="MODEL", help="An aligned copy, or its UNet. Repeatable.")
    ],
    strength: Annotated[
        list[float] | None,
        Option(help="λ, once for each anchor: 0 is the reference and 1 the anchor."),
    ] = None,
    sweep: Annotated[
        str | None, Option(metavar="0,0.5,1", help="Sample at each of these times --strength.")
    ] = None,
    prompt: Annotated[list[str] | None, Option(help="For text-to-image. Repeatable.")] = None,
    out: Out = Path("samples"),
    reward: Annotated[
        str | None, Option(metavar="FILE.py", help="With reward(image, prompt); or brightness.")
    ] = None,
    method: Annotated[
        Method, Option(help="deradiff, or the baseline that interpolates weights.")
    ] = DiffusionSettings.method,
    scheduler: Annotated[
        Scheduler, Option(help="The pipeline's own, or DDIM, which needs fewer steps.")
    ] = DiffusionSettings.scheduler,
    steps: Annotated[int, Option(help="Denoising steps.")] = DiffusionSettings.steps,
    samples: Annotated[int, Option(help="Seeds for each prompt.")] = DiffusionSettings.samples,
    batch_size: Annotated[int, Option(help="Images made together.")] = DiffusionSettings.batch_size,
    guidance: Annotated[float | None, Option(help="Default: the pipeline's.")] = None,
    size: Annotated[int | None, Option(help="Pixels a side. Default: the pipeline's.")] = None,
    force: Force = False,
) -> Result:
    """Sample a diffusion model at any strength of alignment, with no training.

    \b
    Example:
      tllm steer diffusion --model base --anchor aligned --sweep 0,0.5,1 --out samples
    """
    from tllm.ops.steer.diffusion.job import realign

    settings = DiffusionSettings(
        strength=tuple(strength or ()),
        sweep=numbers("sweep", sweep),
        method=method,
        scheduler=scheduler,
        steps=steps,
        samples=samples,
        batch_size=batch_size,
        guidance=guidance,
        size=size,
    )
    return realign(
        resolve_model(model),
        anchor,
        out,
        prompts=prompt or (),
        reward=reward,
        settings=settings,
        options=run.options,
        force=force,
    )
