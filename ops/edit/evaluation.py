"""What an edit achieved and what it cost. Nothing here feeds back into fitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

from tllm.ops.core.generation import generate
from tllm.ops.core.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import progress
from tllm.ops.core.prose import Windows
from tllm.ops.core.scoring import mean_loss, top_tokens
from tllm.ops.edit.facts import Fact
from tllm.ops.edit.wordings import Phraser, Wording

_FEW_FACTS = 200  # up to here, answers run a few words past the target, to be easier to read
_EXTRA_TOKENS = 7
_ANSWERS_AT_ONCE = 64


@dataclass(frozen=True)
class Observation:
    """What is compared between the model before and after."""

    answers: list[list[int]]  # greedy continuations of the prompts
    neighbors: list[list[int]]  # each fact's neighbours' top tokens
    loss: float


def observe(model: Model, phraser: Phraser, facts: Sequence[Fact], text: Windows) -> Observation:
    prompts = [phraser.ask(prompt) for fact in facts for prompt in fact.neighbors]
    tops = iter(top_tokens(model, prompts, [1] * len(prompts), "Neighbours"))
    return Observation(
        answers=_answers(model, [phraser.word(fact) for fact in facts]),
        neighbors=[[top for (top,) in islice(tops, len(fact.neighbors))] for fact in facts],
        loss=mean_loss(model, text),
    )


def _answers(model: Model, wordings: Sequence[Wording]) -> list[list[int]]:
    extra = _EXTRA_TOKENS if len(wordings) <= _FEW_FACTS else 0
    order = sorted(
        range(len(wordings)), key=lambda i: (len(wordings[i].target), len(wordings[i].prompt))
    )
    answers: list[list[int]] = [[] for _ in wordings]
    with progress("Answers", len(wordings)) as advance:
        for start in range(0, len(order), _ANSWERS_AT_ONCE):
            batch = order[start : start + _ANSWERS_AT_ONCE]
            sampling = Sampling(len(wordings[batch[-1]].target) + extra)
            prompts = [wordings[i].prompt for i in batch]
            found = generate(model, prompts, sampling, batch_size=len(batch))
            for index, answer in zip(batch, found, strict=True):
                answers[index] = answer[: len(wordings[index].target) + extra]
            advance(len(batch))
    return answers


def holds(model: Model, wordings: Sequence[Wording], task: str) -> list[bool]:
    """Whether greedy decoding would give each whole target."""
    counts = [len(wording.target) for wording in wordings]
    tops = top_tokens(model, [wording.tokens for wording in wordings], counts, task)
    return [top == wording.target for top, wording in zip(tops, wordings, strict=True)]


def holds_behind(
    model: Model, phraser: Phraser, facts: Sequence[Fact], prefixes: Sequence[str]
) -> list[bool]:
    wordings = [phraser.word(fact, prefixes[i % len(prefixes)]) for i, fact in enumerate(facts)]
    return holds(model, wordings, "Behind other text")


def reworded(phraser: Phraser, facts: Sequence[Fact]) -> list[Wording]:
    """Every fact's paraphrases, in order."""
    return [
        phraser.word(replace(fact, prompt=prompt, span=(0, len(prompt))))
        for fact in facts
        for prompt in fact.paraphrases
    ]


def fact_rows(
    model: Model,
    phraser: Phraser,
    facts: Sequence[Fact],
    prefixes: Sequence[str],
    before: Observation,
    after: Observation,
) -> list[dict[str, Any]]:
    """One row of the per-fact file for each fact. The file can be read as facts again."""
    paraphrases = iter(holds(model, reworded(phraser, facts), "Paraphrases"))
    prefixed = holds_behind(model, phraser, facts, prefixes)
    rows = []
    for index, fact in enumerate(facts):
        wording = phraser.word(fact)
        neighbors = zip(before.neighbors[index], after.neighbors[index], strict=True)
        rows.append(
            {
                "prompt": fact.prompt,
                "subject": fact.subject,
                "subject_start": fact.span[0],
                "target": fact.target,
                "chat": phraser.is_chat(fact.prompt),
                "before": phraser.encoder.continuation(wording.prompt, before.answers[index]),
                "after": phraser.encoder.continuation(wording.prompt, after.answers[index]),
                "held": after.answers[index][: len(wording.target)] == wording.target,
                "prefix_held": prefixed[index],
                "paraphrases": list(fact.paraphrases),
                "paraphrases_held": list(islice(paraphrases, len(fact.paraphrases))),
                "neighbors": list(fact.neighbors),
                "neighbor_tokens_before": before.neighbors[index],
                "neighbors_unchanged": [old == new for old, new in neighbors],
            }
        )
    return rows


def rates(rows: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """Shares of prompts; None where the facts gave no such prompts."""
    outcomes = {
        "efficacy": [row["held"] for row in rows],
        "paraphrase": [held for row in rows for held in row["paraphrases_held"]],
        "prefix": [row["prefix_held"] for row in rows],
        "locality": [same for row in rows for same in row["neighbors_unchanged"]],
    }
    return {name: fmean(found) if found else None for name, found in outcomes.items()}
