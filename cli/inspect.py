"""`tllm inspect`."""

from typing import Annotated

from typer import Argument, Option

from tllm.cli.command import Run
from tllm.cli.options import ModelName, resolve_model
from tllm.ops.core.errors import InputError
from tllm.ops.core.results import Result


def inspect(
    run: Run,
    path: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: ModelName = None,
    verify: Annotated[
        bool, Option("--verify", help="Hash the weights; exit with 3 if the lineage disagrees.")
    ] = False,
) -> Result:
    """Show a checkpoint's architecture, number type and lineage, without loading it.

    \b
    Example:
      tllm inspect --model edited-model
    """
    from tllm.ops.audit.inspection import inspect_checkpoint

    if path is not None and model is not None:
        raise InputError("Name the model once, with or without --model.")
    return inspect_checkpoint(resolve_model(path or model), run.options, verify=verify)
