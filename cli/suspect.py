"""The flags of a command that tests a suspect with a key."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tllm.cli.options import check_one_reader, resolve_model

if TYPE_CHECKING:
    from tllm.ops.core.generation.endpoint import EndpointSettings
    from tllm.ops.core.ownership.suspects import Suspect

KeyFile = Annotated[Path, Option(help="The secret key. Keep it apart from the model.")]
SuspectModel = Annotated[
    str | None,
    Option(
        "--model", metavar="MODEL", help="The suspect: a hub name, a folder, or - for upstream's."
    ),
]
Answers = Annotated[
    str | None,
    Option(metavar="DATA", help="The suspect's answers to exported queries: `id` and `text`."),
]
ExportQueries = Annotated[
    Path | None, Option(help="Only write the queries, to ask the suspect some other way.")
]
Alpha = Annotated[float, Option(help="The largest chance of accusing an innocent model.")]
ForceQueries = Annotated[bool, Option("--force", help="Replace queries that tllm exported.")]


def suspect_of(
    model: str | None, endpoint: "EndpointSettings | None", answers: str | None
) -> "Suspect | None":
    from tllm.ops.core.ownership.suspects import Suspect

    check_one_reader(model=model, answers=answers)
    if model is None and endpoint is None and answers is None:
        return None
    model = resolve_model(model) if model == "-" else model
    return Suspect(model=model, endpoint=endpoint, answers=answers)
