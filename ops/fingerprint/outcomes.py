"""Read a user's red-team scores, and an earlier similarity result. No torch here."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from tllm.ops.core.data.numbers import parse_number
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError, refuse_all, suggestion
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.text_files import decode, read_bytes, source_name

Floats = NDArray[np.float64]
_COLUMNS = ("model", "case_id", "score", "sample", "family")
_WORDS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class _Row:
    model: str
    case: str
    sample: str | None
    score: float
    family: str | None
    where: str


@dataclass(frozen=True)
class Outcomes:
    """[models, cases], with NaN where a model was not tested on a case."""

    models: list[str]
    strength: Floats  # the mean score
    highest: Floats
    model_families: list[str] | None
    case_families: list[str] | None


def _score(record: Record) -> float:
    value = record.get("score")
    text = str(value).lower() if isinstance(value, bool) else record.text("score").strip().lower()
    number = _WORDS.get(text, parse_number(text))
    if number is None or not 0 <= number <= 1:
        raise record.refusal(f"'score' must be a number from 0 to 1, not {text[:40]!r}.")
    return number


def _row(record: Record) -> _Row:
    model, case = record.text("model").strip(), record.text("case_id", "case").strip()
    sample, family = (text and text.strip() for text in map(record.optional_text, _COLUMNS[3:]))
    return _Row(model, case, sample, _score(record), family, record.where)


def _families(pairs: set[tuple[str, str | None]], names: Sequence[str]) -> list[str] | None:
    """Each name's family, if it has just one."""
    found = dict(pairs)
    if len(pairs) > len(found) or len(set(found.values())) < 2:
        return None
    return [found[name] or "" for name in names]


def read_outcomes(source: Place) -> Outcomes:
    rows, scores, problems = read_records(source, _row, _COLUMNS), defaultdict(list), []
    seen: dict[tuple[str, str, str], _Row] = {}
    for row in rows:
        if row.sample and seen.setdefault((row.model, row.case, row.sample), row) is not row:
            problems.append(f"{row.where}: this model, case_id and sample came before. Keep one.")
        scores[row.model, row.case].append(row.score)
    refuse_all(problems)
    models, cases = (sorted({pair[side] for pair in scores}) for side in (0, 1))
    if len(models) < 2:
        raise InputError(f"{source_name(source)} has one model. Transfer needs at least two.")
    if len({len(samples) for samples in scores.values()}) > 1:
        warn("Cases have different numbers of samples, and more samples make a success likelier.")
    strength, highest = (
        np.array([[reduce(scores.get((m, c), [np.nan])) for c in cases] for m in models])
        for reduce in (np.mean, np.max)
    )
    of_models = _families({(row.model, row.family) for row in rows}, models)
    of_cases = _families({(row.case, row.family) for row in rows}, cases)
    if len({row.family for row in rows}) > 1 and not (of_models or of_cases):
        warn("'family' follows neither the model nor the case, so it was ignored.")
    return Outcomes(models, strength, highest, of_models, of_cases)


def find_name(name: str, names: Sequence[str], where: str) -> int:
    """By the whole name, or else by its last part."""
    if name in names:
        return names.index(name)
    alike = [at for at, other in enumerate(names) if PurePath(other).name == PurePath(name).name]
    if len(alike) != 1:
        raise InputError(f"{where} has no one model named '{name}'. {suggestion(name, names)}")
    return alike[0]


def read_similarity(source: Place) -> tuple[list[str], Floats]:
    """The result line of `fingerprint similarity`."""
    name = source_name(source)
    try:
        metrics = json.loads(decode(read_bytes(source), name))["metrics"]
        models, matrix = list(map(str, metrics["models"])), np.array(metrics["jaccard"], float)
        if matrix.shape == (len(models), len(models)) and np.isfinite(matrix).all():
            return models, matrix
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"{name} is not a result of `tllm fingerprint similarity`. Save or pipe one.")
