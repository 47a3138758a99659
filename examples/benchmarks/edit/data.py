"""The benchmark's rows, from the public data sets."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from inputs import Row, read

REPORTED_ROWS = 11_000  # defaults were tuned on the CounterFact rows after these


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
    # A neighbour that names an edited subject is meant to change.
    subjects = [f" {_words(_subject(row))} " for row in rows]
    for row in rows:
        worded = {prompt: f" {_words(prompt)} " for prompt in row["neighborhood_prompts"]}
        row["neighborhood_prompts"] = [
            prompt for prompt, words in worded.items() if not any(s in words for s in subjects)
        ]
    return rows


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text))
