"""Bytes, rounds and time, by phase and operator."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Cost(NamedTuple):
    bytes: int = 0
    rounds: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


Costs = dict[str, dict[str, Cost]]


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class Meter:
    def __init__(self, traffic: Callable[[], tuple[int, int]] = lambda: (0, 0)) -> None:
        """`traffic` gives the bytes and rounds so far."""
        self._traffic = traffic
        self.phase = "setup"
        self.costs: Costs = {}

    def _reading(self) -> Cost:
        return Cost(*self._traffic(), time.perf_counter(), time.process_time())

    @contextmanager
    def __call__(self, operator: str) -> Iterator[None]:
        before = self._reading()
        yield
        spent = self.costs.setdefault(self.phase, {})
        readings = zip(spent.get(operator, Cost()), self._reading(), before, strict=True)
        spent[operator] = Cost._make(earlier + now - then for earlier, now, then in readings)
