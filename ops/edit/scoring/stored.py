"""Measure an edit's claims again, from the per-fact file that it left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from tllm.ops.core.checkpoints.evidence import Row, stored_rows
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.served import ServedModel
from tllm.ops.core.lifecycle.checks import Case, Measured, SupersededError
from tllm.ops.core.lifecycle.claims import Worded, held_out_text
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import top_tokens
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.text.windows import prefixes
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact, FactKey
from tllm.ops.edit.history import facts_version, stored_facts, stored_probe
from tllm.ops.edit.scoring.evaluation import Baseline, Judge, ask, ask_server
from tllm.ops.edit.scoring.first_tokens import starts_right
from tllm.ops.edit.scoring.probes import kinds_in, prefixed
from tllm.ops.edit.texts import SCORED_PREFIXES

_OUTCOMES = {
    "edit.efficacy": "held",
    "edit.prefix": "prefix_held",
    "edit.paraphrase": "paraphrases_held",
    "edit.locality": "neighbors_unchanged",
}
_NAMED = 3


@dataclass(frozen=True)
class _Compared:
    """One prompt of a claim: whether it counted towards the rate then, and now."""

    fact: Fact
    then: bool
    now: bool


def _by_first_tokens(
    case: Case, model: Model | ServedModel, builder: PromptBuilder
) -> Iterator[_Compared]:
    """Version 1 of the per-fact file. Its claims did not look past the target's last token."""
    if isinstance(model, ServedModel):
        raise InputError("tllm 0.1.0 made it on the likeliest tokens, which replies do not show")
    name = case.claim.check
    rows, facts = stored_rows(case.files["facts"]), stored_facts(case.files["facts"])
    pairs = list(zip(facts, rows, strict=True))
    builder.check(facts)
    if name == "edit.efficacy":
        found = starts_right(model, list(map(builder.word, facts)), "Facts")
    elif name == "edit.prefix":
        behind = list(map(builder.word, facts, stored_prefixes(case, model, rows)))
        found = starts_right(model, behind, "Behind other text")
    elif name == "edit.paraphrase":
        reworded = [
            replace(fact, prompt=prompt, span=(0, len(prompt)), chat=None)
            for fact, row in pairs
            for prompt in row["paraphrases"]
        ]
        found = starts_right(model, list(map(builder.word, reworded)), "Paraphrases")
    else:
        prompts = [builder.ask(prompt) for row in rows for prompt in row["neighbors"]]
        tops = top_tokens(model, prompts, [1] * len(prompts), "Neighbours")
        old = [token for row in rows for token in row["neighbor_tokens_before"]]
        found = [top == [token] for top, token in zip(tops, old, strict=True)]
    stored = [(fact, then) for fact, row in pairs for then in _listed(row[_OUTCOMES[name]])]
    return (_Compared(fact, then, now) for (fact, then), now in zip(stored, found, strict=True))


def _listed(outcome: bool | list[bool]) -> list[bool]:
    return outcome if isinstance(outcome, list) else [outcome]


def stored_prefixes(case: Case, model: Worded, rows: Sequence[Row]) -> list[str]:
    """One for each fact."""
    texts = prefixes(held_out_text(model, case), SCORED_PREFIXES, Encoder(model.tokenizer))
    return [texts[row.get("position", at) % len(texts)] for at, row in enumerate(rows)]


def _by_replies(
    case: Case, model: Model | ServedModel, builder: PromptBuilder
) -> Iterator[_Compared]:
    name = case.claim.check.removeprefix("edit.")
    rows, facts = stored_rows(case.files["facts"]), stored_facts(case.files["facts"])
    stored = [(index, row) for index, fact in enumerate(rows) for row in fact["probes"]]
    kinds = kinds_in(name, any(row["kind"] == "neighbor" for _, row in stored))
    stored = [(index, row) for index, row in stored if row["kind"] in kinds]
    if name == "prefix":
        probes = prefixed(
            facts, stored_prefixes(case, model, rows), builder, [at for at, _ in stored]
        )
    else:
        probes = [stored_probe(row, index) for index, row in stored]
    builder.check([facts[at] for at in dict.fromkeys(at for at, _ in stored)])
    judge = Judge(facts)
    if isinstance(model, ServedModel):
        replies = ask_server(model, builder, facts, probes)
    else:
        # Locality, its first tokens and the leaks are all read from the same replies.
        known = {} if case.memo is None else case.memo.setdefault(case.files["facts"], {})
        if new := [probe for probe in probes if probe not in known]:
            known.update(zip(new, ask(model, builder, facts, new, "Asking again"), strict=True))
        replies = [known[probe] for probe in probes]
    for (index, row), probe, reply in zip(stored, probes, replies, strict=True):
        old = None if probe.asks else Baseline(row["answer"], row["first_token"], row["innocent"])
        then = row["leaked"] if name.startswith("leaks") else row["passed"]
        then = row["first_token"] is not None if name == "first_token_locality" else then
        yield _Compared(facts[index], then, judge.outcome(probe, reply, old).counts_in(name))


def replaced_later(case: Case) -> set[FactKey]:
    return {
        fact.key
        for other in case.later
        if other.claim.check == "edit.efficacy" and "facts" in other.files
        for fact in stored_facts(other.files["facts"])
    }


def measure_rate(model: Model | ServedModel, case: Case) -> Measured:
    """A prompt that a later edit gave a new target was changed on purpose, and is left out."""
    replaced = replaced_later(case)
    encoder, chat = Encoder(model.tokenizer), case.settings.get("chat")
    builder = PromptBuilder(encoder, model.architecture.context, chat)
    measure = _by_first_tokens if facts_version(case.claim) == 1 else _by_replies
    every = list(measure(case, model, builder)) if case.files["facts"].stat().st_size else []
    if not (live := [found for found in every if found.fact.key not in replaced]):
        raise SupersededError("later steps replaced, removed or forgot all of its facts")
    good = case.claim.better == "higher"
    lost = list(dict.fromkeys(repr(x.fact.prompt) for x in live if x.then == good != x.now))
    note = f"changed for {', '.join(lost[:_NAMED])}" * bool(lost)
    note += f" and {len(lost) - _NAMED} more" * (len(lost) > _NAMED)
    then = fmean(found.then for found in live)  # later steps may have taken facts out
    return Measured(fmean(found.now for found in live), note, then=then)
