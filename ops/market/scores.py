"""A table of scores as a spreadsheet saves it, and the game that it sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tllm.ops.core.data.grids import ANY_HEADER
from tllm.ops.core.data.mixture_weights import parse_weights
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.data.tables import cell, find_columns, whole, without_totals
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Data
from tllm.ops.market.game import Game
from tllm.ops.market.settings import MarketSettings

_LABELS = ("model", "name")
_ODD_SCALE = 10


@dataclass(frozen=True)
class Scores:
    models: list[str]
    types: list[str]
    values: Sequence[Sequence[float]]
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> list[dict[str, Any]]:
        pairs = zip(self.models, self.values, strict=True)
        return [{"model": name} | dict(zip(self.types, row, strict=True)) for name, row in pairs]

    def game(self, settings: MarketSettings) -> Game:
        weights = np.array(parse_weights("weights", settings.weights, self.types))
        # So that 7% and 0.07 tie, though they differ in their last bit.
        values = np.array([[float(f"{value:.12g}") for value in row] for row in self.values])
        game = Game(
            self.models, self.types, values, weights, settings.platforms, settings.temperature
        )
        return game.among(
            sorted(np.argsort(-game.averages, kind="stable")[: settings.top].tolist())
        )


def _score(record: Record, heading: str) -> float:
    if (value := cell(record, heading)) is None:
        raise record.refusal(
            f"the score for '{heading}' is missing. Fill it in, or remove the row."
        )
    if value < 0:
        raise record.refusal(f"the score for '{heading}' is {value:g}. Scores must be 0 or more.")
    return value


def read_scores(source: Data, types: Sequence[str]) -> Scores:
    records = without_totals(read_records(source, whole, (*_LABELS, ANY_HEADER)))
    columns = find_columns(records, _LABELS, types, "types")
    places: dict[str, str] = {}
    values, problems = [], []
    for record in records:
        try:
            if (name := record.text(columns.label).strip()) in places:
                raise record.refusal(f"the name {name!r} is at {places[name]} too. Rename one.")
            places[name] = record.where
            values.append([_score(record, heading) for heading in columns.numeric])
        except InputError as error:
            problems.append(str(error))
    refuse_all(problems)
    tops = np.max(values, 0)
    if not types and tops.max() > _ODD_SCALE * np.sort(tops)[(len(tops) - 1) // 2] > 0:
        warn(
            f"The column '{columns.numeric[tops.argmax()]}' is on a far larger scale than the "
            "others, so it dominates. If it is not a score, name the scores with --types."
        )
    return Scores(list(places), columns.numeric, values, {"ignored_columns": columns.ignored})
