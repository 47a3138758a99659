"""Prints docs/reference.md from the commands' own help. `make reference` runs it."""

from collections.abc import Iterable, Iterator
from typing import Any

import typer

from tllm.cli.app import app
from tllm.cli.shared.help import DATA, EVERY, MAIN, MORE, TRAINING, flags_by_heading

SHARED = (EVERY, DATA, TRAINING)


def commands(command: Any = None, name: str = "tllm") -> Iterator[tuple[str, Any]]:
    """Every command and group, by its full name."""
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def flags(command: Any) -> dict[str, list[tuple[str, str]]]:
    return flags_by_heading(command, typer.Context(command))


def table(records: Iterable[tuple[str, str]]) -> str:
    cells = [[" ".join(text.split()).replace("|", "\\|") for text in row] for row in records]
    rows = [f"| `{name}` | {text.replace('<', '&lt;')} |" for name, text in cells]
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows]) if rows else ""


def section(name: str, command: Any) -> list[str]:
    summary, _, example = command.help.partition("\b")
    found = flags(command)
    groups = (heading.lower() for heading in (TRAINING, DATA) if heading in found)
    taken = [f"[{group}](#{group.replace(' ', '-')})" for group in groups]
    return [
        f"## `{name}`",
        summary.strip() + f" It takes the {' and the '.join(taken)}." * bool(taken),
        f"```\n{example.strip()}\n```",
        table([*found.get(MAIN, ()), *found.get(MORE, ())]),
    ]


def reference() -> str:
    every = dict(commands())
    parts = ["# Command reference", "Generated from `--help` by `make reference`."]
    shared = flags(every["tllm unlearn"])  # none of its main flags is a shared one
    for heading in SHARED:
        parts += [f"## {heading}", table(shared[heading])]
    parts += [part for name in sorted(every) for part in section(name, every[name])]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(reference())
