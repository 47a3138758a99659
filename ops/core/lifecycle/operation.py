"""`@operation`: what every public function does before and after its own work. No torch here."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, Literal, ParamSpec, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.ranks import world_size
from tllm.ops.core.results import Requirement, Result, parse_requirements, unmet
from tllm.ops.core.settings import describe, is_settings, shape_of
from tllm.ops.core.storage.provenance import recording

P = ParamSpec("P")

# Arguments that mean the same everywhere. A docstring need not repeat them.
_USUAL = {
    "model": "A hub name, or a model, adapter or patch folder.",
    "out": "The folder to write. It appears whole or not at all.",
    "plot": "Draw the result there.",
    "chat": "Apply the chat template. Default: if the model has one.",
    "emit": "Called with each row of output, in order.",
    "settings": "The method's settings.",
    "training": "The length, learning rate and other settings of training.",
    "keeping": "Whether to keep earlier steps' claims, and what that needs.",
    "options": "The seed, the device, requirements and the other options of every operation.",
    "force": "Replace an output that tllm wrote.",
    "resume": "Continue an interrupted run.",
}


@dataclass(frozen=True)
class Call:
    """The operation that is running, and the bounds that --require puts on its metrics."""

    command: str
    metrics: tuple[str, ...]
    requirements: list[Requirement]
    keeping: KeepSettings


_current: ContextVar[Call] = ContextVar("call")


def current_call() -> Call:
    return _current.get()


def planned(*others: str, **details: object) -> Result:
    """The result of a dry run. `others` are metrics that --require cannot bound."""
    metrics = dict.fromkeys((*others, *current_call().metrics))
    return Result(None, metrics, {"dry_run": True, **details})


def documented(function: Callable[..., Any]) -> dict[str, str]:
    """What the docstring's `Args:` section says of each argument."""
    section = (inspect.getdoc(function) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.M)
    return {name: " ".join(text.split()) for name, text in entries}


def operation(
    command: str,
    metrics: Iterable[str],
    *,
    records: bool = False,
    one_process: bool = False,
    one_device: bool = False,
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """Make a function an operation, which the command line can call.

    Its arguments are checked against their annotations before it runs. Afterwards its result gets
    the warnings that it gave, and the requirements that its metrics fail.

    Args:
        command: What follows `tllm`, and what the lineage calls the step.
        metrics: The names that --require may bound.
        records: Note which records it reads. An operation that writes a step must.
        one_process: Refuse to run under torchrun.
        one_device: Refuse --device-map.
    """
    names = tuple(metrics)

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        signature = inspect.signature(function, eval_str=True)

        @wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Result:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            refuse_all(list(_settle(bound)))
            if one_process and world_size() > 1:
                raise InputError(
                    f"`tllm {command}` runs in one process. Start it without torchrun."
                )
            options: RunOptions = bound.arguments["options"]
            if options.device_map:
                _check_device_map(command, options.device, one_device)
            keeping = bound.arguments.get("keeping", KeepSettings())
            call = Call(command, names, parse_requirements(options.require, names), keeping)
            token = _current.set(call)
            try:
                with collecting_warnings() as warnings, recording() if records else nullcontext():
                    result = function(*bound.args, **bound.kwargs)
            finally:
                _current.reset(token)
            # A plan has nothing to bound, and nor has the result of a rank other than the first.
            measured = result.metrics and not result.details.get("dry_run")
            failures = result.unmet + (unmet(call.requirements, result.metrics) if measured else [])
            warnings += [
                text for text in result.warnings if text not in warnings
            ]  # a nested call's
            return replace(result, warnings=warnings, unmet=list(dict.fromkeys(failures)))

        run.__doc__ = _with_usual(function, list(signature.parameters))
        run.command = command  # type: ignore[attr-defined]
        return run

    return decorate


def _check_device_map(command: str, device: str, one_device: bool) -> None:
    if one_device:
        raise InputError(f"`tllm {command}` runs on one device. Drop --device-map.")
    if world_size() > 1:
        raise InputError("--device-map is for one process. Under torchrun, shard with FSDP.")
    if device == "cpu" or ":" in device:
        raise InputError(f"--device-map uses every GPU, but --device is {device}. Give only one.")


def _with_usual(function: Callable[..., Any], names: Sequence[str]) -> str:
    """The docstring, with every argument in it."""
    texts = _USUAL | documented(function)
    lines = (f"    {name}: {texts[name]}" for name in names if name in texts)
    before, _, rest = (inspect.getdoc(function) or "").partition("\n\nArgs:\n")
    parts = [before, "\n".join(["Args:", *lines]), rest.partition("\n\n")[2]]
    return "\n\n".join(filter(None, parts))


def _settle(bound: inspect.BoundArguments) -> Iterator[str]:
    """Check numbers, choices and settings, and yield what is wrong. Readers check the data."""
    for name, parameter in bound.signature.parameters.items():
        item, value = shape_of(parameter.annotation).item, bound.arguments[name]
        if is_settings(item):
            if value is None and parameter.default is not parameter.empty:
                bound.arguments[name] = parameter.default
            elif not isinstance(value, item):
                yield f"`{name}` must be {item.__name__}(...); it is {value!r}."
        elif item in (int, float, bool) or get_origin(item) is Literal:
            adapter = TypeAdapter(parameter.annotation, config=ConfigDict(allow_inf_nan=False))
            try:
                bound.arguments[name] = adapter.validate_python(value)
            except ValidationError as error:
                yield describe(error.errors()[0], name, parameter.annotation)
