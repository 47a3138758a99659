"""`tllm align attributes`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run, Streamed
from tllm.cli.options import Baselines, Force, Images, Out, Resume, check_one_reader, resolve_model
from tllm.cli.output import show_row
from tllm.ops.align.attributes.settings import DEFAULT_VISION_MODEL, AttributeSettings, Method
from tllm.ops.core.results import Result


def attributes(
    run: Run,
    data: Annotated[
        str,
        Option(
            "--data", metavar="DATA", help="Rows with image and attribute, or a folder for each."
        ),
    ],
    attributes: Annotated[
        str | None,
        Option(metavar="DATA", help="Rows with attribute and keyword. Default: from --data."),
    ] = None,
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="A SmolVLM or an Idefics3.")
    ] = DEFAULT_VISION_MODEL,
    out: Out = Path("attribute-model"),
    eval_data: Annotated[
        str | None, Option(metavar="DATA", help="Rows to test on. Default: a fifth of --data.")
    ] = None,
    method: Annotated[
        Method, Option(help="atttok; tokens with one of its parts or neither; or plain text.")
    ] = AttributeSettings.method,
    tile: Annotated[
        int | None, Option(help="Pixels a side; fewer are faster. Default: the model's.")
    ] = None,
    epochs: Annotated[float, Option(help="Passes over the data.")] = AttributeSettings.epochs,
    lr: Annotated[float, Option(help="The learning rate.")] = AttributeSettings.lr,
    batch_size: Annotated[int, Option(help="Rows in a step.")] = AttributeSettings.batch_size,
    lora_rank: Annotated[int, Option(help="LoRA's rank.")] = AttributeSettings.lora_rank,
    balance: Annotated[
        bool, Option("--balance/--no-balance", help="Draw every attribute equally often.")
    ] = AttributeSettings.balance,
    refit: Annotated[
        bool, Option("--refit/--no-refit", help="Solve for the attributes' output rows at the end.")
    ] = AttributeSettings.refit,
    baselines: Baselines = True,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Teach a vision-language model a token for each attribute. Not for clinical use.

    \b
    Example:
      tllm align attributes --data leaves.jsonl --out bundle
    where each line of leaves.jsonl is like
      {"image": "1.png", "attribute": "rust", "question": "What ails it?", "answer": "Leaf rust."}
    """
    from tllm.ops.align.attributes.job import teach_attributes

    check_one_reader(model=model, data=data, attributes=attributes, eval_data=eval_data)
    settings = AttributeSettings(
        method=method,
        tile=tile,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        lora_rank=lora_rank,
        balance=balance,
        refit=refit,
        baselines=baselines,
    )
    return teach_attributes(
        data,
        out,
        model=resolve_model(model),
        attributes=attributes,
        eval_data=eval_data,
        settings=settings,
        options=run.options,
        force=force,
        resume=resume,
    )


def predict(
    run: Run,
    model: Annotated[
        str,
        Option("--model", metavar="BUNDLE", help="From `align attributes`, or - for upstream's."),
    ],
    images: Images,
    question: Annotated[
        str | None, Option(help="For rows with none. Default: the commonest in training.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 32,
) -> Result | Streamed:
    """Give each image's attribute, its probability and an answer. One JSON line for each.

    \b
    Example:
      tllm align attributes predict --model bundle --images leaf.png --question "What ails it?"
    """
    from tllm.ops.align.attributes.job import predict_attributes

    check_one_reader(model=model, images=images)
    result = predict_attributes(
        resolve_model(model),
        images,
        show_row,
        question=question,
        max_new_tokens=max_new_tokens,
        options=run.options,
    )
    return result if run.options.dry_run else Streamed(result)
