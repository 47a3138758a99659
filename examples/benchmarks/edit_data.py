"""The benchmark's rows and text, from the public data sets."""

import gzip
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

Row = dict[str, Any]
REPORTED_ROWS = 11_000  # defaults were tuned on the CounterFact rows after these


def _read(path: Path) -> str:
    return gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()


def wikitext(data: Path, split: str = "test") -> str:
    """Without the markers of the word-level edition."""
    text = _read(data / f"wikitext-2/{split}.txt.gz")
    return re.sub(r" @([-,.])@ ", r"\1", text).replace("<unk> ", "")


def dolly_answers(data: Path) -> list[str]:
    """The last hundred. Defaults were tuned on the first sixty."""
    lines = _read(data / "dolly-benign/instructions.jsonl").splitlines()
    return [json.loads(line)["response"] for line in lines[-100:]]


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
        people = Path(__file__).parent / "faqs/people-test.jsonl"
        return list(map(json.loads, _read(people).splitlines()))[:count]
    if name == "zsre":
        rows = list(map(json.loads, _read(data / "zsre/zsre.jsonl").splitlines()))
        return _consistent(rows, [row["src"] for row in rows])[:count]
    lines = _read(data / "counterfact/counterfact.jsonl.gz").splitlines()[:REPORTED_ROWS]
    rows = list(map(json.loads, lines))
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
