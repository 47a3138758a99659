"""Failures that a user can act on. The command line turns each into a message and a status."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any

__all__ = ["InputError", "RunError", "TllmError"]

_PROBLEMS_SHOWN = 50


class TllmError(Exception):
    """Base of the errors that tllm raises on purpose."""

    exit_status = 1


class InputError(TllmError):
    """The input is wrong. The message gives the place, the cause and a remedy."""

    exit_status = 2


class RunError(TllmError):
    """The input was acceptable, but the work failed."""


def refuse_all(problems: Sequence[str]) -> None:
    """Raise one error for all the problems, so that the user mends them in one go."""
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        shown = list(problems[:_PROBLEMS_SHOWN])
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise InputError("\n  ".join([f"{len(problems)} problems:", *shown]))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    choices = sorted(known)
    close = get_close_matches(word, choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."


def check_choice(flag: str, value: str, known: Collection[str]) -> None:
    """For choices that come from the data. Fixed ones are a `Literal` in the settings."""
    if value not in known:
        raise InputError(f"--{flag} {value!r}: {suggestion(value, known)}")


def import_extra(module: str, extra: str) -> Any:
    """A library that only some commands need."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}. In tllm's source folder, run: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
