"""Flags that commands share, so that they are spelt and explained once."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tllm.cli.config import apply_config
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import DEFAULT_MODEL, Dtype
from tllm.ops.core.progress import log
from tllm.ops.core.ranks import world_size

ModelName = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A hub name; a model, adapter or patch folder; or - for the upstream command's output."
        f" Default: $TLLM_MODEL, then {DEFAULT_MODEL}.",
    ),
]
Out = Annotated[Path, Option(help="The folder to write. It appears whole or not at all.")]
OutFile = Annotated[Path, Option(help="The file to write. It appears whole or not at all.")]
Force = Annotated[bool, Option("--force", help="Replace an --out that tllm wrote.")]
Resume = Annotated[bool, Option("--resume", help="Continue an interrupted run of this command.")]
Plot = Annotated[Path | None, Option(metavar="FILE.png", help="Draw the result there.")]
Images = Annotated[
    str,
    Option("--images", metavar="IMAGES", help="A folder per class, or records with image paths."),
]
Baselines = Annotated[
    bool, Option("--baselines/--no-baselines", help="Measure the baselines beside it.")
]
Chat = Annotated[
    bool | None,
    Option("--chat/--no-chat", help="Apply the chat template. Default: if the model has one."),
]
Holdout = Annotated[
    str | None,
    Option(metavar="DATA", help="Like the forget set, but never seen: for membership inference."),
]
Reference = Annotated[
    str | None, Option(metavar="MODEL", help="A model that never saw the forget set, to compare.")
]
Profiles = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="A profile from `steer fit`, or - for upstream's. Repeatable."),
]
Strengths = Annotated[
    list[float] | None,
    Option(help="Times the fitted strength: once for all profiles, or once for each. Default: 1."),
]
Topics = Annotated[list[str] | None, Option(help="Use only this topic. Repeatable.")]
Gate = Annotated[
    bool, Option("--gate/--no-gate", help="Obey a profile's gate, or steer every prompt.")
]

# Flags that every command gets without declaring them: name -> (annotation, default).
RUN_FLAGS = {
    "base": (
        Annotated[str | None, Option(metavar="MODEL", help="The base of a patch or an adapter.")],
        None,
    ),
    "seed": (Annotated[int, Option(min=0, max=2**32, help="Seed for every random choice.")], 0),
    "device": (Annotated[str, Option(help="auto, cpu, cuda, cuda:1, ...")], "auto"),
    "device_map": (
        Annotated[Literal["auto"] | None, Option(help="Spread a large model over all GPUs.")],
        None,
    ),
    "dtype": (
        Annotated[
            Dtype,
            Option(
                help="Type to save weights in; auto keeps the input's. CPUs compute in float32."
            ),
        ],
        "auto",
    ),
    "dry_run": (
        Annotated[bool, Option("--dry-run", help="Check the inputs and print the plan.")],
        False,
    ),
    "require": (
        Annotated[
            list[str] | None,
            Option(metavar="CHECK", help="Exit with 3 unless, say, 'efficacy>=0.9'. Repeatable."),
        ],
        None,
    ),
}
SHELL_FLAGS = {
    "config": (
        Annotated[
            Path | None,
            Option(callback=apply_config, is_eager=True, help="YAML file of flags. Flags win."),
        ],
        None,
    ),
    "json": (Annotated[bool, Option("--json", help="Print JSON on a terminal too.")], False),
    "quiet": (Annotated[bool, Option("--quiet", help="Only errors on stderr.")], False),
    "debug": (Annotated[bool, Option("--debug", help="Show tracebacks.")], False),
}


def listed(text: str | None) -> tuple[str, ...]:
    """The items of a flag such as --labels a,b,c."""
    return tuple(filter(None, map(str.strip, (text or "").split(","))))


def numbers(flag: str, text: str | None) -> tuple[float, ...]:
    try:
        return tuple(map(float, listed(text)))
    except ValueError:
        raise InputError(f"--{flag} {text!r}: write numbers with commas between.") from None


def named(flag: str, given: list[str] | None) -> dict[str, str]:
    """The values of a repeated flag such as --expert NAME=PATH."""
    found: dict[str, str] = {}
    for text in given or []:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"--{flag} {text!r}: write a name, = and its value.")
        if name in found:
            raise InputError(f"--{flag}: the name {name!r} is given twice.")
        found[name] = value
    return found


def resolve_model(given: str | None, default: str = DEFAULT_MODEL) -> str:
    """The model that --model, the environment or the upstream command names."""
    if given == "-":
        return _upstream("--model")
    if given is not None:
        return given
    model = os.environ.get("TLLM_MODEL") or default
    log.info(f"Using the model {model}. Choose another with --model.")
    return model


def resolve_path(flag: str, given: str) -> str:
    """The path itself, or for - what the upstream command wrote."""
    return _upstream(flag) if given == "-" else given


def resolve_profiles(given: list[str] | None, model: str | None) -> tuple[list[str], str | None]:
    """The profiles' paths, and the model if the user names one. Else it is the profiles' own."""
    check_one_reader(model=model, profile=given)
    paths = [resolve_path("--profile", path) for path in given or []]
    return paths, None if model is None else resolve_model(model)


def check_one_reader(**flags: object) -> None:
    """Standard input can be read only once, by one process."""
    readers = [
        f"--{name.replace('_', '-')}"
        for name, values in flags.items()
        for value in (values if isinstance(values, list) else [values])
        if value == "-"
    ]
    if len(readers) > 1:
        raise InputError(f"{' and '.join(readers)} cannot both read stdin. Give one a path.")
    if readers and world_size() > 1:
        raise InputError(f"{readers[0]} cannot read stdin under torchrun. Give a path.")


def _upstream(flag: str) -> str:
    if sys.stdin.isatty():
        raise InputError(f"{flag} - reads an upstream command's result, but nothing is piped in.")
    lines = os.fsdecode(sys.stdin.buffer.read(2**24)).strip().splitlines()
    if not lines:
        raise InputError(f"{flag} -: the upstream command failed or printed nothing; stopping.")
    last = lines[-1].strip()
    if not last.startswith("{"):
        return last
    try:
        result = json.loads(last)
    except (ValueError, RecursionError):
        raise InputError(f"{flag} -: stdin is neither a tllm result nor a path.") from None
    if result.get("unmet"):
        raise InputError(f"{flag} -: the upstream command failed its checks: {result['unmet']}.")
    if not isinstance(output := result.get("output"), str):
        raise InputError(f"{flag} -: the upstream command wrote no checkpoint; stopping.")
    return output
