"""The tree of commands. A branch is built when it is entered, so `--help` imports little."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import typer
from typer.core import TyperGroup

from tllm.cli.shared.command import Command, Purpose
from tllm.cli.shared.help import (
    EVERY,
    MAIN,
    SectionedCommand,
    flags_by_heading,
    help_text,
    write_sections,
)


class _Branches(Mapping[str, Any]):
    """The commands directly below one."""

    def __init__(self, commands: Sequence[Command], parent: str) -> None:
        self._all, self._built = commands, dict[str, Any]()
        named = ((*command.name.rpartition(" "), command) for command in commands)
        self.own = {word: command for above, _, word, command in named if above == parent}

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)

    def __getitem__(self, word: str) -> Any:
        if word not in self._built:
            self._built[word] = _build(self.own[word], self._all)
        return self._built[word]


def group_class(commands: Sequence[Command], parent: str = "") -> type[TyperGroup]:
    branches = _Branches(commands, parent)

    class Group(TyperGroup):
        def __init__(self, **given: Any) -> None:
            super().__init__(**given)
            self.commands = branches  # type: ignore[assignment]

        def list_commands(self, ctx: Any) -> list[str]:
            return list(branches)

        def format_options(self, ctx: Any, formatter: Any) -> None:
            lists: dict[str, list[tuple[str, str]]] = {purpose.value: [] for purpose in Purpose}
            for word, command in branches.own.items():
                heading = command.purpose.value if command.purpose else "Commands"
                lists.setdefault(heading, []).append((word, command.first_sentence))
            flags = flags_by_heading(self, ctx)
            if MAIN not in flags:
                flags = {"Flags": flags[EVERY]}
            sections = {MAIN: flags.pop(MAIN, [])} | lists | flags
            write_sections(formatter, {name: rows for name, rows in sections.items() if rows})

    return Group


def _command_class(bare: Mapping[str, str]) -> type[SectionedCommand]:
    """The parser has no flags whose value is optional, so those in `bare` are given theirs."""

    class Leaf(SectionedCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            filled = [
                f"{word}={bare[word]}" if word in bare and following.startswith("-") else word
                for word, following in pairwise([*args, "-"])
            ]
            return super().parse_args(ctx, filled)

    return Leaf


def _build(command: Command, commands: Sequence[Command]) -> Any:
    is_group = any(other.name.startswith(f"{command.name} ") for other in commands)
    callback, bare = None, {}
    if command.operation:
        from tllm.cli.shared.execute import Executor

        executor = Executor(command)
        callback = executor.callback(is_group=is_group)
        bare = {f"--{s.name}": s.shape.flag.bare for s in executor.settings if s.shape.flag.bare}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    name = command.name.rpartition(" ")[2]
    texts: dict[str, Any] = {"help": help_text(command), "short_help": command.first_sentence}
    if callback and not is_group:
        app.command(name, cls=_command_class(bare), **texts)(callback)
    else:
        app.callback(
            cls=group_class(commands, command.name),
            invoke_without_command=callback is not None,
            no_args_is_help=True,
            subcommand_metavar="[COMMAND]" if callback else None,
            **texts,
        )(callback or (lambda: None))
    built = typer.main.get_command(app)
    built.name = name
    return built
