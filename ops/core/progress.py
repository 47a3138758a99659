"""How operations report without printing: progress goes to a listener, remarks to a logger."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

log = logging.getLogger("tllm")
log.addHandler(logging.NullHandler())

Advance = Callable[[int], None]
Listener = Callable[[str, int], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_muted = ContextVar("muted", default=False)
_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send progress to the listener for the length of the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def silent(task: str, total: int) -> AbstractContextManager[Advance]:
    """A listener for small jobs inside a larger one."""
    return nullcontext(lambda _: None)


def progress(task: str | None, total: int) -> AbstractContextManager[Advance]:
    """Announce a task, if it has a name. Call the function that it yields with each amount done."""
    listener = _listener.get()
    return listener(task, total) if listener and task and total else silent("", 0)


@contextmanager
def one_line(task: str, costs: Mapping[str, float]) -> Iterator[None]:
    """Show the block's tasks as one, in percent. Each has an expected cost, and counts once."""
    waiting, whole, done = dict(costs), sum(costs.values()) or 1, 0.0

    with progress(task, 100) as advance:

        @contextmanager
        def listener(part: str, total: int) -> Iterator[Advance]:
            left = share = 100 * waiting.pop(part, 0) / whole

            def gain(percent: float) -> None:
                nonlocal done, left
                percent = min(percent, left)
                advance(int(done + percent + 1e-9) - int(done + 1e-9))
                done, left = done + percent, left - percent

            yield lambda amount: gain(share * amount / total)
            gain(left)

        with listening(listener):
            yield
        advance(100 - int(done + 1e-9))


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Gather the block's warnings, for its result."""
    collected: list[str] = []
    token = _warnings.set(collected)
    try:
        yield collected
    finally:
        _warnings.reset(token)


def warnings_so_far() -> list[str]:
    return list(_warnings.get() or ())


@contextmanager
def without_warnings() -> Iterator[None]:
    """For reading again what the user has had the warnings about."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def warn(message: str) -> None:
    """Tell the user now, and again in the result."""
    if _muted.get():
        return
    collected = _warnings.get()
    if collected is not None:
        if message in collected:
            return
        collected.append(message)
    log.warning(message)


class Stopwatch:
    """Wall and CPU seconds by stage."""

    def __init__(self) -> None:
        self.stages: dict[str, dict[str, float]] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        spent = self.stages.setdefault(stage, {"seconds": 0.0, "cpu_seconds": 0.0})
        spent["seconds"] = round(spent["seconds"] + time.perf_counter() - wall, 2)
        spent["cpu_seconds"] = round(spent["cpu_seconds"] + time.process_time() - cpu, 2)
