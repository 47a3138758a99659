"""Measure an edit's claims again, from the per-fact file that it left."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from tllm.ops.audit.claims import Entry, Measured
from tllm.ops.core.errors import InputError
from tllm.ops.core.model import Model
from tllm.ops.core.prose import Windows, prefixes
from tllm.ops.core.scoring import top_tokens
from tllm.ops.core.tokens import Encoder
from tllm.ops.edit.evaluation import holds, holds_behind, reworded
from tllm.ops.edit.facts import Fact
from tllm.ops.edit.history import stored_facts
from tllm.ops.edit.texts import SCORED_PREFIXES
from tllm.ops.edit.wordings import Phraser

_OUTCOMES = {
    "edit.efficacy": "held",
    "edit.prefix": "prefix_held",
    "edit.paraphrase": "paraphrases_held",
    "edit.locality": "neighbors_unchanged",
}
_NAMED = 3


def stored_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def stored_windows(path: Path, model: Model) -> Windows:
    windows, shape = [row["tokens"] for row in stored_rows(path)], model.architecture
    if not all(
        1 < len(w) <= shape.context and 0 <= min(w) <= max(w) < shape.vocabulary for w in windows
    ):
        raise InputError("its stored text does not fit this model's tokenizer")
    return windows


def _outcomes(
    entry: Entry, model: Model, rows: Sequence[dict[str, Any]], facts: Sequence[Fact]
) -> list[list[bool]]:
    """For each fact, whether each of its prompts gives what it should."""
    encoder, chat = Encoder(model.tokenizer), entry.settings.get("chat")
    phraser = Phraser(encoder, model.architecture.context, chat)
    phraser.check(facts)
    if entry.claim.check == "edit.efficacy":
        return [[held] for held in holds(model, list(map(phraser.word, facts)), "Facts")]
    if entry.claim.check == "edit.prefix":
        texts = prefixes(stored_windows(entry.files["text"], model), SCORED_PREFIXES, encoder)
        return [[held] for held in holds_behind(model, phraser, facts, texts)]
    pairs = list(zip(facts, rows, strict=True))
    if entry.claim.check == "edit.paraphrase":
        whole = [replace(f, paraphrases=tuple(row["paraphrases"]), chat=None) for f, row in pairs]
        found = iter(holds(model, reworded(phraser, whole), "Paraphrases"))
        return [list(islice(found, len(row["paraphrases"]))) for row in rows]
    prompts = [phraser.ask(prompt) for row in rows for prompt in row["neighbors"]]
    tops = iter(top_tokens(model, prompts, [1] * len(prompts), "Neighbours"))
    return [[next(tops) == [old] for old in row["neighbor_tokens_before"]] for row in rows]


def _listed(outcome: bool | list[bool]) -> list[bool]:
    return outcome if isinstance(outcome, list) else [outcome]


def check_edit(entry: Entry, model: Model, later: Sequence[Entry]) -> Measured:
    """A prompt that a later edit gave a new target was changed on purpose, and is left out."""
    replaced = {
        fact.prompt
        for other in later
        if other.claim.check == "edit.efficacy" and other.status != "not checked"
        for fact in stored_facts(other.files["facts"])
    }
    rows, facts = stored_rows(entry.files["facts"]), stored_facts(entry.files["facts"])
    outcomes = [
        (row["prompt"], then, now)
        for row, found in zip(rows, _outcomes(entry, model, rows, facts), strict=True)
        if row["prompt"] not in replaced
        for then, now in zip(_listed(row[_OUTCOMES[entry.claim.check]]), found, strict=True)
    ]
    if not outcomes:
        raise InputError("later edits replaced all of its facts")
    lost = list(dict.fromkeys(repr(prompt) for prompt, then, now in outcomes if then and not now))
    note = f"changed for {', '.join(lost[:_NAMED])}" * bool(lost)
    note += f" and {len(lost) - _NAMED} more" * (len(lost) > _NAMED)
    _, before, after = zip(*outcomes, strict=True)
    fewer = any(row["prompt"] in replaced for row in rows)
    return Measured(fmean(after), note, then=fmean(before) if fewer else None)
