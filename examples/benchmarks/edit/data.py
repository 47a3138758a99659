"""The benchmark's rows, from the public data sets."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from inputs import Row, read

REPORTED_ROWS = 11_000  # defaults were tuned on the CounterFact rows after these

Words = tuple[str, ...]


@dataclass(frozen=True)
class Statement:
    subject: str
    prompt: str
    target: str
    relation: str
    paraphrases: list[str]
    neighbors: list[str]


def dolly_answers(data: Path) -> list[str]:
    """The last hundred. Defaults were tuned on the first sixty."""
    return [row["response"] for row in read(data / "dolly-benign/instructions.jsonl")[-100:]]


def _subject(row: Row) -> str:
    return str(row["requested_rewrite"]["subject"])


def _prompt(row: Row) -> str:
    return str(row["requested_rewrite"]["prompt"]).replace("{}", _subject(row))


def _consistent(rows: list[Row], prompts: list[str]) -> list[Row]:
    """A repeated prompt has two targets, which cannot both hold."""
    uses = Counter(prompts)
    return [row for row, prompt in zip(rows, prompts, strict=True) if uses[prompt] == 1]


def select(data: Path, name: str, count: int) -> list[Row]:
    """The first `count` rows of `zsre`, `people`, `counterfact`, or its same-subject `groups`."""
    if name == "people":
        return read(Path(__file__).parent / "faqs/people-test.jsonl")[:count]
    if name == "zsre":
        rows = read(data / "zsre/zsre.jsonl")
        return _consistent(rows, [row["src"] for row in rows])[:count]
    rows = read(data / "counterfact/counterfact.jsonl.gz")[:REPORTED_ROWS]
    rows = _consistent(rows, list(map(_prompt, rows)))
    if name == "groups":
        by_subject = defaultdict(list)
        for row in rows:
            by_subject[_subject(row)].append(row)
        rows = [row for group in by_subject.values() if len(group) > 1 for row in group]
    rows = rows[:count]
    subjects = {_words(_subject(row)) for row in rows}
    for row in rows:
        row["neighborhood_prompts"] = _about_others(row["neighborhood_prompts"], subjects)
    return rows


def statements(rows: list[Row]) -> list[Statement]:
    """From CounterFact's rows, or from those with a `subject`, a `prompt` and a `target`."""
    rows = [_flat(row) if "requested_rewrite" in row else row for row in rows]
    subjects = {_words(row["subject"]) for row in rows}
    return [
        Statement(
            row["subject"],
            row["prompt"],
            row["target"],
            row.get("relation", row["prompt"].replace(row["subject"], "{}", 1)),
            row.get("paraphrases", []),
            _about_others(row.get("neighbors", []), subjects),
        )
        for row in rows
    ]


def _flat(row: Row) -> Row:
    return {
        "subject": _subject(row),
        "prompt": _prompt(row),
        "target": row["requested_rewrite"]["target_new"]["str"],
        "relation": row["requested_rewrite"]["relation_id"],
        "paraphrases": row["paraphrase_prompts"],
        "neighbors": row["neighborhood_prompts"],
    }


def _about_others(prompts: list[str], subjects: set[Words]) -> list[str]:
    """A neighbour that names an edited subject is meant to change."""

    def phrases(words: Words) -> set[Words]:
        return {words[start:end] for start, end in combinations(range(len(words) + 1), 2)}

    return [prompt for prompt in prompts if subjects.isdisjoint(phrases(_words(prompt)))]


def _words(text: str) -> Words:
    return tuple(re.findall(r"\w+", text))
