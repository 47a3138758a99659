"""Rankings from records, from a table of scores, or from a PrefLib file."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

from tllm.ops.core.data.grids import ANY_HEADER
from tllm.ops.core.data.labels import refuse_lookalikes
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.data.tables import cell, find_columns, whole, without_totals
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.settings import Data
from tllm.ops.core.storage.text_files import read_text

_PLACE = re.compile(r"(?:rank|choice|place)_?(\d+)")
_PEOPLE = ("respondent", "respondent_id", "user", "user_id", "voter")
_PREFLIB = re.compile(r".*\.[st]o[ci](\.gz)?", re.IGNORECASE)
_TIE = re.compile(r"=|\s~\s")
_MOST_BALLOTS = 5 * 10**6


class Ranking(NamedTuple):
    items: tuple[str, ...]  # best first
    where: str
    respondent: str | None = None
    levels: tuple[float, ...] | None = None  # equal for tied items


def _checked(
    items: Sequence[str], where: str, respondent: str | None = None, levels: Sequence[float] = ()
) -> Ranking:
    names = tuple(sys.intern(item.strip()) for item in items)
    if len(set(names)) < len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise InputError(f"{where}: {repeated!r} is ranked twice. Keep one place for it.")
    return Ranking(
        names, where, respondent, tuple(levels) if len(set(levels)) < len(levels) else None
    )


def _ranking(record: Record) -> Ranking | Record:
    """A record with no ranking comes back as it is, since it may be a row of scores."""
    if "ranking" in record.fields:
        items = record.texts("ranking")
        if len(items) == 1 and isinstance(record.get("ranking"), str):
            marks = next((m for m in (">", r"[|\n]") if re.search(m, items[0])), "[,;]")
            items = list(filter(str.strip, re.split(marks, items[0])))
    else:
        places = sorted(
            (int(m[1]), name) for name in record.fields if (m := _PLACE.fullmatch(name))
        )
        if not places:
            return whole(record)
        items = [text for _, name in places if (text := record.optional_text(name))]
    if not items:
        raise record.refusal("the ranking is empty. Fill it in, or remove the row.")
    respondent = record.optional_text(*_PEOPLE)
    placed = [(level, item) for level, tied in enumerate(items) for item in _TIE.split(tied)]
    if not all(item.strip() for _, item in placed):
        raise record.refusal("a tie needs an item on each side of its '='.")
    levels, names = zip(*placed, strict=True)
    return _checked(names, record.where, respondent and respondent.strip(), levels)


def _from_scores(records: Sequence[Record], chosen: Sequence[str]) -> list[Ranking]:
    """A row is a respondent, and a column an item. Higher is better, and blanks are unranked."""
    columns, rankings, problems = find_columns(records, _PEOPLE, chosen, "items"), [], []
    for record in records:
        try:
            scores = {h: score for h in columns.numeric if (score := cell(record, h)) is not None}
        except InputError as error:
            problems.append(str(error))
            continue
        order, respondent = (
            sorted(scores, key=lambda h: -scores[h]),
            record.optional_text(columns.label),
        )
        rankings.append(_checked(order, record.where, respondent, [scores[h] for h in order]))
    refuse_all(problems)
    if unscored := set(columns.numeric).difference(*(ranking.items for ranking in rankings)):
        raise records[0].refusal(f"{min(unscored)!r} has no score in any row. Remove its column.")
    return rankings


def _from_preflib(name: str) -> list[Ranking]:
    """Lines such as `12: 3,{1,2},4`, beneath comments that name the alternatives."""
    names: dict[str, str] = {}
    rankings: list[Ranking] = []
    problems = []
    for number, line in enumerate(read_text(name).splitlines(), 1):
        where, text = f"{name}:{number}", line.strip()
        if named := re.fullmatch(r"#\s*ALTERNATIVE\s+NAME\s+(\d+):\s*(.+)", text, re.IGNORECASE):
            if named[2] in names.values():
                problems.append(f"{where}: two alternatives are named {named[2]!r}. Rename one.")
            names[named[1]] = named[2]
        elif text and not text.startswith("#"):
            try:
                if not (ballot := re.fullmatch(r"(\d{1,9})\s*:([\d\s,{}]+)", text)):
                    raise InputError(f"{where}: expected a count and an order, such as 12: 3,1,2.")
                if len(rankings) + int(ballot[1]) > _MOST_BALLOTS:
                    raise InputError(f"{where}: more than {_MOST_BALLOTS:,} ballots. Use a part.")
                groups = enumerate(re.findall(r"\{[^{}]*\}|\d+", ballot[2]))
                placed = [(level, n) for level, group in groups for n in re.findall(r"\d+", group)]
                items, levels = [names.get(n, n) for _, n in placed], [level for level, _ in placed]
                rankings += [_checked(items, where, None, levels)] * int(ballot[1])
            except InputError as error:
                problems.append(str(error))
    refuse_all(problems)
    if not rankings:
        raise InputError(f"{name}:1: the file holds no ballots.")
    return rankings


def read_rankings(source: Data, items: Sequence[str] = ()) -> list[Ranking]:
    if isinstance(source, str | PathLike) and _PREFLIB.fullmatch(str(source)):
        return _from_preflib(str(source))
    rows = read_records(source, _ranking, ("ranking", "respondent", "rank1", "rank_1", ANY_HEADER))
    records = [row for row in rows if isinstance(row, Record)]
    if len(records) == len(rows):
        return _from_scores(without_totals(records), items)
    refuse_all([f"{record.where}: 'ranking' is missing." for record in records])
    if items:
        raise InputError("--items chooses the columns of a table of scores, and this has rankings.")
    rankings = [row for row in rows if isinstance(row, Ranking)]
    refuse_lookalikes((item, row.where) for row in rankings for item in row.items)
    return rankings
