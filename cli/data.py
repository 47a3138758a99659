"""The flags of every command that reads data or words a prompt."""

import json
from typing import Annotated, Any

from typer import Option

from tllm.cli.options import named
from tllm.ops.core.reading import DecimalMark, Format, Join, ReadOptions, SpecialTokens

DATA_FLAGS = {
    "column": (
        Annotated[
            list[str] | None,
            Option(metavar="ROLE=NAME", help="Read the column NAME as ROLE. Repeatable."),
        ],
        None,
    ),
    "ignore_column": (
        Annotated[
            list[str] | None, Option(metavar="NAME", help="Leave this field out. Repeatable.")
        ],
        None,
    ),
    "encoding": (
        Annotated[str | None, Option(help="Of data that is not Unicode, such as windows-1252.")],
        None,
    ),
    "format": (
        Annotated[Format | None, Option(help="Of the data, where its content leaves a doubt.")],
        None,
    ),
    "decimal": (
        Annotated[DecimalMark | None, Option(help="The decimal mark, which settles 1,287.")],
        None,
    ),
    "template_arg": (
        Annotated[
            list[str] | None,
            Option(
                metavar="NAME=VALUE",
                help="For the chat template, such as enable_thinking=true. Repeatable.",
            ),
        ],
        None,
    ),
    "special_tokens": (
        Annotated[
            SpecialTokens | None,
            Option(help="Where data holds a special token: use it as one, or spell it as text."),
        ],
        None,
    ),
    "join": (
        Annotated[
            Join, Option(help="What joins a plain prompt to its reply, if neither has a space.")
        ],
        "space",
    ),
}


def _value(text: str) -> Any:
    """JSON, or else the text itself."""
    try:
        return json.loads(text.lower() if text in {"True", "False"} else text)
    except (ValueError, RecursionError):
        return text


def take_read_options(flags: dict[str, Any]) -> ReadOptions:
    """The flags leave `flags`. A command that has none gets the defaults."""
    given = {flag: flags.pop(flag, default) for flag, (_, default) in DATA_FLAGS.items()}
    arguments = named("template-arg", given.pop("template_arg"))
    return ReadOptions(
        columns=named("column", given.pop("column")),
        ignored=tuple(given.pop("ignore_column") or ()),
        template_args={name: _value(text) for name, text in arguments.items()},
        **given,
    )
