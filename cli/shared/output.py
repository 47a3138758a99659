"""What reaches the terminal: results on stdout; progress, remarks and errors on stderr."""

import json
import logging
import math
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeGuard

from tllm.ops.core.progress import Advance, listening, log
from tllm.ops.core.results import Result

SCHEMA = 1
_SECONDS_BETWEEN_LINES = 15
_MOST_COLUMNS = 7
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def show_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def show_row(row: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(row)), flush=True)


def show_text(text: str) -> None:
    print(printable(text), flush=True)


def show_result(command: str, result: Result, seconds: float, *, as_json: bool) -> None:
    line = {
        "schema": SCHEMA,
        "command": command,
        "output": str(result.output) if result.output else None,
        "metrics": result.metrics,
        "warnings": result.warnings,
        "seconds": round(seconds, 2),
        "unmet": result.unmet,
        "details": result.details,
    }
    if as_json:
        show_row(line)
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in result.metrics.items():
        if value is not None:
            spread = result.details.get("uncertainty", {}).get(name)
            table.add_row(Text(name), Text(printable(_readable(value)) + _plus_minus(spread)))
    details = {k: v for k, v in result.details.items() if k not in {"stages", "uncertainty"}}
    if result.shown is not None:
        details = {name: details[name] for name in result.shown}
    for name, value in (details | {"output": line["output"], "seconds": line["seconds"]}).items():
        if value:
            shown = _grid(value) if _is_rows(value) else Text(printable(_readable(value)))
            table.add_row(Text(name), shown)
    Console().print(table)


def _is_rows(value: Any) -> TypeGuard[list[Mapping[str, Any]]]:
    """Whether it is mappings with the same few keys."""
    if not isinstance(value, list) or not value:
        return False
    alike = all(isinstance(row, Mapping) and row.keys() == value[0].keys() for row in value)
    return alike and len(value[0]) <= _MOST_COLUMNS


def _grid(rows: list[Mapping[str, Any]]) -> Any:
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, header_style="dim")
    for name in rows[0]:
        grid.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(_readable(row[name]))) for name in rows[0]))
    return grid


def _plus_minus(spread: Mapping[str, Any] | None) -> str:
    if spread is None:
        return ""
    error = spread["standard_error"]
    return ("" if error is None else f" ± {error:.2g}") + f" (n = {spread['n']})"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _named(key: Any, value: Any) -> str:
    if str(key).endswith("memory_bytes") and isinstance(value, int):
        return f"{key.removesuffix('_bytes')} {value / 2**30:.1f} GiB"
    return f"{key} {_readable(value)}"


def _readable(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(_named(key, item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ("\n" if any(isinstance(x, Mapping | list) for x in value) else ", ").join(
            map(_readable, value)
        )
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + printable(record.getMessage()), file=sys.stderr)


@contextmanager
def _bar(task: str, total: int) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    columns = progress.Progress.get_default_columns()
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        bar = bars.add_task(task, total=total)
        yield lambda amount: bars.advance(bar, amount)


@contextmanager
def _lines(task: str, total: int) -> Iterator[Advance]:
    """Progress for a log file: a line now and then."""
    started = shown = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, shown
        done, now = done + amount, time.monotonic()
        if 0 < done < total and now - shown >= _SECONDS_BETWEEN_LINES:
            shown = now
            log.info(f"{task}: {done}/{total}, {(now - started) * (total / done - 1):.0f} s left")

    log.info(f"{task}: 0/{total}")
    yield advance


@contextmanager
def commentary() -> Iterator[None]:
    """Show remarks and progress for the length of the block."""
    handler = _Remarks()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with listening(_bar if sys.stderr.isatty() else _lines):
            yield
    finally:
        log.removeHandler(handler)
