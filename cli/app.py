"""The `tllm` command and its subcommands."""

import atexit
import gc
import pkgutil
import signal
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import tllm.cli
from tllm.cli.shared.command import Command
from tllm.cli.shared.tree import group_class


def registered() -> list[Command]:
    """The `COMMANDS` of every module in this folder."""
    names = (module.name for module in pkgutil.iter_modules(tllm.cli.__path__))
    modules = (import_module(f"tllm.cli.{n}") for n in names if n not in {"app", "__main__"})
    return [command for module in modules for command in getattr(module, "COMMANDS", ())]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tllm {version('tllm')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Change, protect and check language models. A checkpoint goes in and one comes out.

    \b
    Example:
      tllm edit --facts facts.jsonl --out m1 | tllm audit --model -
    """


def make_app(commands: Sequence[Command]) -> typer.Typer:
    app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(cls=group_class(commands), no_args_is_help=True)(_root)
    return app


app = make_app(registered())


def main() -> None:
    # Full collections would search torch's and transformers' objects again and again as they are
    # imported, and once more on the way out.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    # A scheduler's SIGTERM and a closed terminal get the same tidy exit as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    app(prog_name="tllm")
