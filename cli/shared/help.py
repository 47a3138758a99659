"""Help pages: commands grouped by job, and a command's main flags first."""

import inspect
import textwrap
from typing import Any

import typer
from typer.core import TyperCommand

from tllm.cli.shared.command import Command

MAIN, MORE = "Main flags", "More flags"
TRAINING, DATA, EVERY = "Training flags", "Data flags", "Flags of every command"
HEADINGS = (MAIN, MORE, TRAINING, DATA, EVERY)


def help_text(command: Command) -> str:
    """The \\b keeps the parser from wrapping the example."""
    example = textwrap.indent(inspect.cleandoc(command.example), "  ")
    return f"{command.summary}\n\n\b\nExample:\n{example}"


def flags_by_heading(command: Any, context: typer.Context) -> dict[str, list[tuple[str, str]]]:
    found: dict[str, list[tuple[str, str]]] = {heading: [] for heading in HEADINGS}
    for flag in command.get_params(context):
        if row := flag.get_help_record(context):
            found[getattr(flag, "rich_help_panel", None) or EVERY].append(row)
    return {heading: rows for heading, rows in found.items() if rows}


def write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl(rows)


class SectionedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_sections(formatter, flags_by_heading(self, ctx))
