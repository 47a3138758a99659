"""`tllm steer heads`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run, Streamed
from tllm.cli.options import Baselines, Force, Images, Out, check_one_reader, listed, resolve_model
from tllm.cli.output import show_row
from tllm.ops.core.options import HeadMode
from tllm.ops.core.results import Result
from tllm.ops.steer.heads.settings import DEFAULT_IMAGE_TEXT_MODEL, HeadSettings, Ranking

Model = Annotated[
    str, Option("--model", metavar="MODEL", help="A CLIP or SigLIP, or - for upstream's.")
]
Template = Annotated[str, Option(help="The text that stands for a class.")]


def heads(
    run: Run,
    images: Images,
    model: Model = DEFAULT_IMAGE_TEXT_MODEL,
    out: Out = Path("defended-model"),
    eval_images: Annotated[
        str | None, Option(metavar="IMAGES", help="Images to test on. Default: half of --images.")
    ] = None,
    ranking: Annotated[
        Ranking | None, Option(help="Default: attention for CLIP, gradient for SigLIP.")
    ] = None,
    mode: Annotated[
        HeadMode | None,
        Option(help="Where a head is off. Default: whole, the one that stock loaders get."),
    ] = None,
    template: Template = HeadSettings.template,
    budget: Annotated[
        float, Option(help="The clean accuracy that may be lost.")
    ] = HeadSettings.budget,
    patience: Annotated[
        int, Option(help="Stop after this many useless heads.")
    ] = HeadSettings.patience,
    first_layer: Annotated[
        int | None, Option(help="The lowest layer to search. Default: the middle one.")
    ] = None,
    ranking_images: Annotated[
        int, Option(help="Images that score the heads.")
    ] = HeadSettings.ranking_images,
    baselines: Baselines = True,
    force: Force = False,
) -> Result:
    """Stop an image-text model from obeying words printed in the picture.

    \b
    Example:
      tllm steer heads --images photos/ --out m1
    where photos/ has a folder of images for each class.
    """
    from tllm.ops.steer.heads.job import silence_heads

    check_one_reader(model=model, images=images, eval_images=eval_images)
    settings = HeadSettings(
        ranking=ranking,
        mode=mode,
        template=template,
        budget=budget,
        patience=patience,
        first_layer=first_layer,
        ranking_images=ranking_images,
        baselines=baselines,
    )
    return silence_heads(
        images,
        out,
        model=resolve_model(model),
        eval_images=eval_images,
        settings=settings,
        options=run.options,
        force=force,
    )


def classify(
    run: Run,
    images: Images,
    model: Model = DEFAULT_IMAGE_TEXT_MODEL,
    classes: Annotated[
        str | None, Option(metavar="A,B,...", help="Default: the images' own labels.")
    ] = None,
    template: Template = HeadSettings.template,
) -> Result | Streamed:
    """Classify images, with the model's circuit applied. Prints one JSON line for each.

    \b
    Example:
      tllm steer heads classify --model m1 --images photo.jpg --classes cat,dog
    """
    from tllm.ops.steer.heads.job import classify_images

    check_one_reader(model=model, images=images)
    result = classify_images(
        images,
        show_row,
        model=resolve_model(model),
        classes=listed(classes),
        template=template,
        options=run.options,
    )
    return result if run.options.dry_run else Streamed(result)
