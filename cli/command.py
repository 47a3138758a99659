"""The contract that every command keeps, written once: shared flags, output and exit status."""

import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from tllm.cli.data import DATA_FLAGS, take_read_options
from tllm.cli.options import RUN_FLAGS, SHELL_FLAGS
from tllm.cli.output import commentary, show_error, show_result, show_text
from tllm.cli.streams import Forgiving, ReaderGoneError, outliving_readers
from tllm.cli.training import TRAINING_FLAGS
from tllm.ops.core.errors import TllmError, first_line
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ranks import rank
from tllm.ops.core.reading import reading
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

FAILED, CHECK_SAID_NO, INTERRUPTED = 1, 3, 130


@dataclass(frozen=True)
class Run:
    """The shared flags of one invocation. A command's first parameter."""

    options: RunOptions
    as_json: bool


@dataclass(frozen=True)
class Streamed:
    """The result of a command that has printed rows, so that no result line follows them."""

    result: Result
    text: str | None = None  # to be printed in its place


Command = Callable[..., Result | Streamed]


def register(
    app: typer.Typer, name: str, command: Command, *, default: bool = False, data: bool = True
) -> None:
    """Add `command(run, **its own flags)` to the app, with the shared flags.

    `name` is what follows `tllm`. A `training` parameter stands for the training flags. With
    `default`, it is what the app does when no subcommand is named. Without `data`, it reads none.
    """
    own = dict(list(inspect.signature(command).parameters.items())[1:])
    trains = own.pop("training", None) is not None
    shared: dict[str, Any] = (TRAINING_FLAGS if trains else {}) | (DATA_FLAGS if data else {})
    shared |= RUN_FLAGS | SHELL_FLAGS
    # The parser would demand a group's required flags even of its subcommands.
    required = [flag for flag, p in own.items() if default and p.default is p.empty]
    own |= {flag: own[flag].replace(default=None) for flag in required}
    parameters = [*own.values()] + [
        inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=value)
        for flag, (kind, value) in shared.items()
    ]

    def call(run: Run, **flags: Any) -> Result | Streamed:
        if trains:
            flags["training"] = TrainSettings(**{flag: flags.pop(flag) for flag in TRAINING_FLAGS})
        return command(run, **flags)

    def invoke(context: typer.Context, **flags: Any) -> None:
        if not context.invoked_subcommand:
            if missing := [flag for flag in required if flags[flag] is None]:
                context.fail(f"Missing option '--{missing[0].replace('_', '-')}'.")
            # Rows that nobody reads need not be made, unless a check or a file depends on them.
            with outliving_readers(stops=not (flags["require"] or flags.get("out"))) as stdout:
                raise typer.Exit(_execute(name, call, flags, stdout))
        if any(getattr(context.get_parameter_source(f), "name", "") != "DEFAULT" for f in flags):
            context.fail(f"Put the flags after '{context.invoked_subcommand}'.")

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters.insert(0, inspect.Parameter("context", kind, annotation=typer.Context))
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    text, short = command.__doc__, first_sentence(command.__doc__)
    if default:
        app.callback(invoke_without_command=True, help=text, short_help=short)(invoke)
    else:
        app.command(name.split()[-1], help=text, short_help=short)(invoke)


def first_sentence(text: str | None) -> str:
    """For lists of commands, where the parser would cut it off after a few words."""
    return (text or "").partition("\n")[0].partition(". ")[0].rstrip(".") + "."


def _execute(name: str, command: Command, flags: dict[str, Any], stdout: Forgiving) -> int:
    started = time.perf_counter()
    shell = {flag: flags.pop(flag) for flag in SHELL_FLAGS}
    flags["require"] = tuple(flags["require"] or ())
    options = RunOptions(**{flag: flags.pop(flag) for flag in RUN_FLAGS})
    run = Run(options, as_json=shell["json"] or not sys.stdout.isatty())
    _settle_libraries(quiet=shell["quiet"], debug=shell["debug"])
    try:
        with (
            nullcontext() if shell["quiet"] or rank() else commentary(),
            reading(take_read_options(flags)),
        ):
            outcome = command(run, **flags)
        result = outcome.result if isinstance(outcome, Streamed) else outcome
        stdout.stops = False  # the exit status is still to be told
        if isinstance(outcome, Streamed):
            if outcome.text:
                show_text(outcome.text)
        elif rank() == 0:
            show_result(name, result, time.perf_counter() - started, as_json=run.as_json)
    except ReaderGoneError:
        return 0
    except KeyboardInterrupt:
        show_error("interrupted." + (" Add --resume to continue." if "resume" in flags else ""))
        return INTERRUPTED
    except Exception as error:
        if shell["debug"]:
            traceback.print_exc()
        show_error(_message(error))
        return error.exit_status if isinstance(error, TllmError) else FAILED
    for failure in result.unmet:
        show_error(failure)
    return CHECK_SAID_NO if result.unmet else 0


def _message(error: Exception) -> str:
    if isinstance(error, TllmError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
    return f"{type(error).__name__}: {first_line(error)} (--debug shows the traceback)"


def _settle_libraries(*, quiet: bool, debug: bool) -> None:
    """The libraries read these when first imported."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then faults fewer pages in
    if not debug:
        for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
            os.environ.setdefault(name, "error")
    if quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
