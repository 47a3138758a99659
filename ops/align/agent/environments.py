"""The protocol that an environment follows, and checks on what it returns."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tllm.ops.align.agent.textworld import PREFIX, TextWorld
from tllm.ops.core.data.user_code import call, code_file, load_callable, names_code
from tllm.ops.core.errors import InputError


@dataclass(frozen=True)
class State:
    observation: str
    actions: tuple[str, ...]  # none, if the agent may write anything
    reward: float  # of the episode so far
    done: bool


class Environment:
    """Wraps an object with `reset(seed)` and `step(action)`; see docs/align-agent.md."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        for name in ("reset", "step"):
            if not callable(getattr(inner, name, None)):
                raise InputError(f"--env: the environment has no {name}() method.")

    def reset(self, seed: int) -> tuple[str, State]:
        """The task's instruction, and the first state."""
        found = call("The environment's reset()", self._inner.reset, seed)
        state = _state(found, "reset")
        if not isinstance(instruction := found.get("instruction"), str) or not instruction.strip():
            raise InputError("--env: reset() must return an 'instruction' that is text.")
        if state.done:
            raise InputError(f"--env: the task of seed {seed} is done before its first step.")
        return instruction.strip(), state

    def step(self, action: str) -> State:
        return _state(call("The environment's step()", self._inner.step, action), "step")

    def solution(self) -> list[str]:
        """An expert's actions for the task at hand."""
        if not hasattr(self._inner, "solution"):
            raise InputError("--policy solution: the environment has no solution() method.")
        return list(map(str, call("The environment's solution()", self._inner.solution)))


def _state(found: object, method: str) -> State:
    if not isinstance(found, Mapping) or not isinstance(found.get("observation"), str):
        raise InputError(f"--env: {method}() must return a mapping with an 'observation' text.")
    reward, actions = (
        found.get("reward", 0 if method == "reset" else None),
        found.get("actions") or [],
    )
    if not isinstance(reward, Real) or not 0 <= float(reward) <= 1:
        raise InputError(f"--env: {method}() gave the 'reward' {reward!r}. It must be from 0 to 1.")
    if isinstance(actions, str) or not all(isinstance(a, str) and a.strip() for a in actions):
        raise InputError(f"--env: {method}() must give 'actions' as a list of texts.")
    ordered = tuple(sorted(set(actions)))  # a run must not depend on the order of a set
    return State(found["observation"].strip(), ordered, float(reward), bool(found.get("done")))


def named_environment(source: object) -> object:
    """Check how it is named, and run none of it."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    if isinstance(source, str) and not source.startswith(PREFIX):
        if not names_code(source):
            raise InputError(f"{source} is no environment: write {PREFIX}GAME, or FILE.py:CLASS.")
        if not (file := code_file(source).expanduser()).is_file():
            raise InputError(f"{file}: no such file.")
    return source


@contextmanager
def open_environment(source: object) -> Iterator[Environment]:
    """`textworld:GAME`, FILE.py:CLASS, or an object, which stays open for its owner."""
    if not isinstance(source := named_environment(source), str):
        yield Environment(source)
        return
    if source.startswith(PREFIX):
        inner: Any = TextWorld(source)
    else:
        inner = call("Making the environment", load_callable(source, "Environment", ""))
    try:
        yield Environment(inner)
    finally:
        getattr(inner, "close", lambda: None)()
