"""`tllm align modalities`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run, Streamed
from tllm.cli.options import (
    Baselines,
    Force,
    Images,
    Out,
    OutFile,
    check_one_reader,
    resolve_model,
    resolve_path,
)
from tllm.cli.output import show_row
from tllm.ops.align.modalities.settings import Method, ModalitySettings
from tllm.ops.core.results import Result

Adapter = Annotated[
    str, Option(metavar="DIR", help="From `align modalities`, or - for upstream's.")
]
Moved = Annotated[
    str | None, Option(metavar="MODEL", help="The adapter's encoder, if it has moved.")
]
Texts = Annotated[
    str | None, Option(metavar="DATA", help="Records with `text`, or a .txt with one on each line.")
]


def modalities(
    run: Run,
    pairs: Annotated[
        str,
        Option(
            metavar="DATA", help="Rows with image and text; or such arrays, .npz or .safetensors."
        ),
    ],
    image_model: Annotated[
        str | None, Option(metavar="MODEL", help="Default: DINOv2-small.")
    ] = None,
    text_model: Annotated[
        str | None, Option(metavar="MODEL", help="Default: a CLIP's or SigLIP's own, or MiniLM.")
    ] = None,
    unpaired_images: Annotated[
        str | None, Option(metavar="IMAGES", help="Images with no caption.")
    ] = None,
    unpaired_texts: Texts = None,
    out: Out = Path("modality-adapter"),
    method: Annotated[Method, Option(help="cs, or a baseline.")] = ModalitySettings.method,
    weight: Annotated[
        float, Option(help="Of InfoNCE. Lower closes the gap further, and costs recall.")
    ] = ModalitySettings.weight,
    sigma: Annotated[float, Option(help="The kernel's width.")] = ModalitySettings.sigma,
    token_weight: Annotated[
        float, Option(help="Of the divergence between an image's and its caption's tokens.")
    ] = ModalitySettings.token_weight,
    hidden: Annotated[
        int, Option(help="The width of a second layer; 0 keeps the adapter linear.")
    ] = ModalitySettings.hidden,
    epochs: Annotated[float, Option(help="Passes over the pairs.")] = ModalitySettings.epochs,
    lr: Annotated[float, Option(help="The learning rate.")] = ModalitySettings.lr,
    batch_size: Annotated[int, Option(help="Pairs in a step.")] = ModalitySettings.batch_size,
    baselines: Baselines = True,
    force: Force = False,
) -> Result:
    """Fit an adapter that closes the gap between text and image embeddings.

    \b
    Example:
      tllm align modalities --pairs captions.jsonl --out adapter
    where each line of captions.jsonl is like
      {"image": "pictures/1.png", "text": "A red kite."}
    """
    from tllm.ops.align.modalities.job import align_modalities

    check_one_reader(pairs=pairs, image_model=image_model, unpaired_texts=unpaired_texts)
    settings = ModalitySettings(
        method=method,
        weight=weight,
        sigma=sigma,
        token_weight=token_weight,
        hidden=hidden,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        baselines=baselines,
    )
    return align_modalities(
        pairs,
        out,
        image_model=image_model and resolve_model(image_model),
        text_model=text_model,
        unpaired_images=unpaired_images,
        unpaired_texts=unpaired_texts,
        settings=settings,
        options=run.options,
        force=force,
    )


def embed(
    run: Run,
    adapter: Adapter,
    images: Annotated[
        str | None, Option("--images", metavar="IMAGES", help="A folder, or records with paths.")
    ] = None,
    texts: Texts = None,
    out: OutFile = Path("embeddings.safetensors"),
    image_model: Moved = None,
    text_model: Moved = None,
    force: Force = False,
) -> Result:
    """Write images' and texts' vectors in the shared space.

    \b
    Example:
      tllm align modalities embed --adapter adapter --texts queries.txt --out queries.safetensors
    """
    from tllm.ops.align.modalities import job

    check_one_reader(adapter=adapter, images=images, texts=texts)
    return job.embed(
        resolve_path("--adapter", adapter),
        out,
        images=images,
        texts=texts,
        image_model=image_model,
        text_model=text_model,
        options=run.options,
        force=force,
    )


def retrieve(
    run: Run,
    adapter: Adapter,
    images: Images,
    text: Annotated[list[str], Option(help="What to look for. Repeatable.")],
    top: Annotated[int, Option(min=1, help="Images for each text.")] = 5,
    image_model: Moved = None,
    text_model: Moved = None,
) -> Result | Streamed:
    """Find the images nearest to a text. Prints one JSON line for each text.

    \b
    Example:
      tllm align modalities retrieve --adapter adapter --images pictures/ --text "A red kite."
    """
    from tllm.ops.align.modalities import job

    check_one_reader(adapter=adapter, images=images)
    result = job.retrieve(
        resolve_path("--adapter", adapter),
        images,
        text,
        show_row,
        top=top,
        image_model=image_model,
        text_model=text_model,
        options=run.options,
    )
    return result if run.options.dry_run else Streamed(result)
