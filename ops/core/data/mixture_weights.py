"""Weights over named things, as a user writes them."""

from collections.abc import Mapping, Sequence

from tllm.ops.core.data.numbers import parse_number
from tllm.ops.core.errors import InputError, suggestion

Weights = str | Mapping[str, float] | Sequence[float] | None


def normalised(weights: Sequence[float]) -> tuple[float, ...]:
    total = sum(weights)
    return tuple(weight / total for weight in weights)


def _pairs(flag: str, given: Weights, names: Sequence[str]) -> list[tuple[str, str]]:
    if isinstance(given, Mapping):
        return [(name, str(weight)) for name, weight in given.items()]
    parts = given.split(",") if isinstance(given, str) else map(str, given or ())
    texts = [part.strip() for part in parts if part.strip()]
    if any(parse_number(text) is None for text in texts):
        return [(name.strip(), weight) for name, _, weight in (t.partition("=") for t in texts)]
    if len(texts) != len(names):
        raise InputError(f"--{flag} has {len(texts)} number(s) for these: {', '.join(names)}.")
    return list(zip(names, texts, strict=True))


def parse_weights(flag: str, given: Weights, names: Sequence[str]) -> tuple[float, ...]:
    """From `a=0.7,b=0.3` or `0.7,0.3`, scaled to sum to 1. With none given, all weigh the same."""
    if given is None:
        return normalised([1.0] * len(names))
    weights: dict[str, float] = {}
    known = set(names)
    for name, text in _pairs(flag, given, names):
        if name not in known:
            raise InputError(f"--{flag}: unknown name {name!r}. {suggestion(name, names)}")
        if name in weights:
            raise InputError(f"--{flag}: {name!r} is given twice.")
        if (weight := parse_number(text or "1")) is None or weight < 0:
            raise InputError(f"--{flag}: {name} needs a weight of 0 or more, not {text!r}.")
        weights[name] = weight
    if not any(weights.values()):
        raise InputError(f"--{flag}: give something a weight above 0.")
    return normalised([weights.get(name, 0.0) for name in names])
