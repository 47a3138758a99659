"""Prints docs/reference.md from the commands' own help. `make reference` runs it."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import typer

from tllm.cli.app import app
from tllm.cli.data import DATA_FLAGS
from tllm.cli.options import RUN_FLAGS, SHELL_FLAGS
from tllm.cli.training import TRAINING_FLAGS

SHARED = RUN_FLAGS | SHELL_FLAGS


def commands(command: Any = None, name: str = "tllm") -> Iterator[tuple[str, Any]]:
    """Every command and group, by its full name."""
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def flag_table(command: Any, flags: Iterable[Any]) -> str:
    context = typer.Context(command)
    records = [flag.get_help_record(context) for flag in flags]
    cells = [[" ".join(text.split()).replace("|", "\\|") for text in row] for row in records if row]
    rows = [f"| `{name}` | {text.replace('<', '&lt;')} |" for name, text in cells]
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows]) if rows else ""


def section(name: str, command: Any) -> list[str]:
    summary, _, example = inspect.cleandoc(command.help).partition("\b")
    trains = TRAINING_FLAGS.keys() <= {flag.name for flag in command.params}
    reads = DATA_FLAGS.keys() <= {flag.name for flag in command.params}
    common = SHARED | (TRAINING_FLAGS if trains else {}) | (DATA_FLAGS if reads else {})
    taken = ["[training flags](#training-flags)"] * trains + ["[data flags](#data-flags)"] * reads
    return [
        f"## `{name}`",
        summary.strip() + f" It takes the {' and the '.join(taken)}." * bool(taken),
        f"```\n{example.strip()}\n```",
        flag_table(command, (flag for flag in command.params if flag.name not in common)),
    ]


def reference() -> str:
    every = dict(commands())
    parts = ["# Command reference", "Generated from `--help` by `make reference`."]
    sft = every["tllm align sft"]
    groups = {"Flags of every command": SHARED, "Data flags": DATA_FLAGS}
    for title, names in (groups | {"Training flags": TRAINING_FLAGS}).items():
        parts += [f"## {title}", flag_table(sft, (f for f in sft.params if f.name in names))]
    parts += [part for name in sorted(every) for part in section(name, every[name])]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(reference())
