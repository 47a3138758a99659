"""The contract that every command keeps, written once: shared flags, output and exit status."""

import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from tllm.cli.shared import flags
from tllm.cli.shared.command import Command, Invocation, Streamed
from tllm.cli.shared.config import apply_config
from tllm.cli.shared.help import DATA, EVERY, MAIN, MORE, TRAINING
from tllm.cli.shared.output import commentary, show_error, show_result, show_text
from tllm.cli.shared.streams import Forgiving, ReaderGoneError, outliving_readers
from tllm.cli.shared.upstream import resolve
from tllm.ops.core.errors import InputError, TllmError, first_line
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ranks import rank
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.settings import Flag, Settings
from tllm.ops.core.training.settings import TrainSettings

FAILED, CHECK_SAID_NO, INTERRUPTED = 1, 3, 130


class ShellOptions(Settings):
    """Flags that no operation sees."""

    as_json: Annotated[bool, Flag(name="json")] = False
    """Print JSON on a terminal too."""
    quiet: bool = False
    """Only errors on stderr."""
    debug: bool = False
    """Show tracebacks."""


_HEADINGS = {TrainSettings: TRAINING, ReadOptions: DATA, RunOptions: EVERY, ShellOptions: EVERY}
_CONFIG = typer.Option(
    "--config",
    callback=apply_config,
    is_eager=True,
    help="YAML file of flags. Flags win.",
    rich_help_panel=EVERY,
)


class Executor:
    """A command with its operation imported."""

    def __init__(self, command: Command) -> None:
        module, _, name = str(command.operation).partition(":")
        self._command, self._operation = command, getattr(import_module(module), name)
        self._arguments = flags.of_operation(self._operation, command.defaults)
        self._reading, self._shell = flags.of_settings(ReadOptions), flags.of_settings(ShellOptions)
        shared = [self._reading] * command.reads_data + [self._shell]
        self.settings = [
            setting for part in (self._arguments, *shared) for setting in part.settings
        ]

    def callback(self, *, is_group: bool) -> Callable[..., None]:
        """The function that typer calls, with a parameter for each flag."""
        main = self._command.main.split()
        by_name = {setting.name: setting for setting in self.settings}
        # The parser would demand a group's required flags even of its subcommands.
        required = [s for s in self.settings if is_group and s.default is flags.REQUIRED]
        by_name |= {setting.name: replace(setting, default=None) for setting in required}

        def invoke(context: typer.Context, config: Path | None, **values: Any) -> None:
            sources = {key: context.get_parameter_source(key) for key in values}
            given = {k[:-1]: values[k] for k, s in sources.items() if s and s.name != "DEFAULT"}
            if context.invoked_subcommand:
                if given or config:
                    context.fail(f"Put the flags after '{context.invoked_subcommand}'.")
                return
            if missing := [setting for setting in required if setting.key not in given]:
                context.fail(f"Missing option '--{missing[0].name}'.")
            # Rows that nobody reads need not be made, unless a check or a file depends on them.
            needed = "require" in given or "out" in given or "out" in self._command.defaults
            with outliving_readers(stops=not needed) as stdout:
                raise typer.Exit(self._execute(given, stdout))

        named = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter("context", named, annotation=typer.Context)]
        for name in dict.fromkeys([*main, *by_name]):
            owner = by_name[name].owner
            heading = MAIN if name in main else _HEADINGS.get(owner or Settings, MORE)
            parameters += by_name[name].parameters(heading)
        config = Annotated[Path | None, _CONFIG]
        parameters.append(inspect.Parameter("config", named, annotation=config, default=None))
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return invoke

    def _invocation(self, given: dict[str, Any], as_json: bool) -> Invocation:
        for setting in self.settings:
            needs, twin = setting.shape.flag.needs, f"{setting.key}_argument"
            if needs and setting.key in given and needs not in given:
                raise InputError(f"--{setting.name} goes with --{needs}. Add that, or drop it.")
            if twin in given:
                if setting.key in given:
                    raise InputError(f"Give the {setting.name} once, with or without its flag.")
                given[setting.key] = given.pop(twin)
        resolved = resolve(self.settings, given, self._command.uses_model(given))
        arguments = {**self._command.defaults, **self._arguments.value(resolved)}
        return Invocation(self._operation, arguments, given, as_json)

    def _execute(self, given: dict[str, Any], stdout: Forgiving) -> int:
        started, shell = time.perf_counter(), self._shell.value(given)
        as_json = shell.as_json or not sys.stdout.isatty()
        _settle_libraries(quiet=shell.quiet, debug=shell.debug)
        try:
            with (
                nullcontext() if shell.quiet or rank() else commentary(),
                reading(self._reading.value(given)),
            ):
                outcome = self._command.run(self._invocation(given, as_json))
            result = outcome.result if isinstance(outcome, Streamed) else outcome
            stdout.stops = False  # the exit status is still to be told
            if isinstance(outcome, Streamed):
                if outcome.text:
                    show_text(outcome.text)
            elif rank() == 0:
                seconds = time.perf_counter() - started
                show_result(self._command.name, result, seconds, as_json=as_json)
        except ReaderGoneError:
            return 0
        except KeyboardInterrupt:
            resumable = any(setting.name == "resume" for setting in self.settings)
            show_error("interrupted." + " Add --resume to continue." * resumable)
            return INTERRUPTED
        except Exception as error:
            if shell.debug:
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
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # operators that MPS lacks
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then faults fewer pages in
    if not debug:
        for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
            os.environ.setdefault(name, "error")
    if quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
