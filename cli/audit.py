"""`tllm audit` and `tllm diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tllm.cli.command import Run, Streamed
from tllm.cli.options import Chat, ModelName, check_one_reader, named, resolve_model
from tllm.ops.core.results import Result

_ROWS_ON_A_TERMINAL = 20


def audit(
    run: Run,
    model: ModelName = None,
    given: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="NAME=PATH",
            help="Data or a key that is not where its step found it: forget, retain, watermark, "
            "fingerprint, noise, sft, sft-eval or text. NAME@2 is for step 2 alone. Repeatable.",
        ),
    ] = None,
    lineage: Annotated[
        str | None,
        Option(metavar="DIR", help="Take the claims from there, if another tool made the model."),
    ] = None,
    search: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Look for earlier checkpoints there too. Repeatable."),
    ] = None,
    quantize: Annotated[
        int | None, Option(metavar="8|4", help="Audit the weights as rounded to so many bits.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report as one web page.")
    ] = None,
    card: Annotated[
        bool, Option("--card", help="Print a model card's section, in place of the result.")
    ] = False,
    allow_unchecked: Annotated[
        bool, Option("--allow-unchecked", help="Pass even if some claims could not be checked.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace an --html that tllm wrote.")] = False,
) -> Result | Streamed:
    """Measure every earlier step's claims again, and name the step that broke any.

    \b
    Example:
      tllm audit --model m3 --with forget=forget.jsonl --with watermark=owner.key
    """
    from tllm.ops.audit import job

    supplied = named("with", given)
    check_one_reader(model=model, **{"with": list(supplied.values())})
    result = job.audit(
        resolve_model(model),
        given=supplied,
        lineage=lineage,
        search=search or (),
        quantize=quantize,
        html=html,
        card=card,
        allow_unchecked=allow_unchecked,
        options=run.options,
        force=force,
    )
    return Streamed(result, result.details["card"]) if "card" in result.details else result


def diff(
    run: Run,
    first: Annotated[str, Argument(metavar="A", help="A model, as for --model.")],
    second: Annotated[str, Argument(metavar="B", help="The one to compare with it.")],
    prompts: Annotated[
        str | None, Option(metavar="DATA", help="Also list those that the two answer differently.")
    ] = None,
    top: Annotated[
        int | None,
        Option(help="List only the tensors that changed most. Default: all; 20 on a terminal."),
    ] = None,
    max_new_tokens: Annotated[int, Option(help="The longest answer.")] = 24,
    chat: Chat = None,
) -> Result:
    """Show which tensors changed and by how much, and which answers.

    \b
    Example:
      tllm diff m1 m2 --prompts prompts.jsonl
    """
    from tllm.ops.audit import job

    check_one_reader(model=[first, second], prompts=prompts)
    return job.diff(
        resolve_model(first),
        resolve_model(second),
        prompts=prompts,
        top=_ROWS_ON_A_TERMINAL if top is None and not run.as_json else top,
        max_new_tokens=max_new_tokens,
        chat=chat,
        options=run.options,
    )
