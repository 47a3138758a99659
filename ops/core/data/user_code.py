"""A function or class from the user's own Python file, which only a flag can ask to run."""

import math
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tllm.ops.core.errors import InputError, RunError, TllmError, first_line


def names_code(reference: str) -> bool:
    """Whether it has the form FILE.py or FILE.py:NAME."""
    return reference.endswith(".py") or reference.rpartition(":")[0].endswith(".py")


def code_file(reference: str) -> Path:
    return Path(reference if reference.endswith(".py") else reference.rpartition(":")[0])


def load_callable(reference: str, default_name: str, arguments: str) -> Callable[..., Any]:
    """`arguments` words the call, for the message when the file lacks it."""
    file = code_file(reference).expanduser()
    name = default_name if reference.endswith(".py") else reference.rpartition(":")[2]
    if not file.is_file():
        raise InputError(f"{file}: no such file.")
    try:
        found: Callable[..., Any] | None = runpy.run_path(str(file)).get(name)
    except Exception as error:
        raise InputError(f"{file} does not run ({first_line(error)}).") from error
    if not callable(found):
        raise InputError(f"{file} has no {name}({arguments}) to call.")
    return found


def call(what: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Tell the user's failures from ours. `what` starts the message."""
    try:
        return function(*arguments)
    except TllmError:
        raise
    except Exception as error:
        raise RunError(f"{what} failed ({type(error).__name__}: {first_line(error)}).") from error


def call_for_number(what: str, function: Callable[..., Any], *arguments: object) -> float:
    value: float = call(what, lambda: float(function(*arguments)))
    if not math.isfinite(value):
        raise RunError(f"{what} gave {value}.")
    return value
