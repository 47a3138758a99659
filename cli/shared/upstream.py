"""What the shell adds to flags: - for standard input, and $TLLM_MODEL."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from tllm.cli.shared.flags import Setting
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import unnamed_model
from tllm.ops.core.ranks import world_size


def resolve(settings: Sequence[Setting], given: dict[str, Any], uses_model: bool) -> dict[str, Any]:
    """The given flags, with the model or file that - or an absent --model stands for."""
    found = dict(given)
    readers = [s for s in settings if s.shape.flag.stdin for _ in _dashes(s, given)]
    if len(readers) > 1:
        names = " and ".join(f"--{reader.name}" for reader in readers)
        raise InputError(f"{names} cannot both read stdin. Give one a path.")
    for reader in readers:
        if world_size() > 1:
            raise InputError(f"--{reader.name} cannot read stdin under torchrun. Give a path.")
        if reader.shape.flag.stdin == "upstream":
            path, typed = _upstream(f"--{reader.name}"), given[reader.key]
            found[reader.key] = (
                [path if x == "-" else x for x in typed] if reader.repeatable else path
            )
    for setting in settings:
        wanted = uses_model and setting.shape.flag.environment and setting.key not in given
        if wanted and (model := os.environ.get("TLLM_MODEL") or setting.default):
            found[setting.key] = unnamed_model(model)
    return found


def _dashes(setting: Setting, given: dict[str, Any]) -> list[str]:
    typed = given.get(setting.key)
    values: list[Any] = (typed or []) if setting.repeatable else [typed]
    if dict in setting.shape.containers:
        values = [text.partition("=")[2].strip() for text in values]
    return [value for value in values if value == "-"]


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
