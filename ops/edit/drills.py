"""An edit's facts and test prompts, as examples to replay."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from random import Random

from tllm.ops.core.checkpoints.evidence import Row, stored_rows
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.edit.facts.phrasebook import phrasebook
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.questions import Questions
from tllm.ops.edit.facts.records import Fact, under_system
from tllm.ops.edit.facts.rewriting import Rewriter, reframed
from tllm.ops.edit.history import facts_version, stored_facts, stored_probe
from tllm.ops.edit.scoring import evaluation, stored
from tllm.ops.edit.scoring.judging import SENTENCE_END
from tllm.ops.edit.scoring.probes import ASKING, Probe, encode, kinds_in, prefixed

_WORD_END = re.compile(r"\s|[.,;:!?)\"]*$")
_LOST_FACTS = 0.02
_VARIED_FACTS = 64


def builder_for(model: Model, entry: Entry) -> PromptBuilder:
    context = model.architecture.context
    return PromptBuilder(Encoder(model.tokenizer), context, entry.settings.get("chat"))


def _example(prompt: Sequence[int], answer: Sequence[int], context: int) -> Example:
    tokens = [*prompt, *answer][-context:]
    return Example(tokens, list(range(max(len(tokens) - len(answer), 1), len(tokens))))


def said(builder: PromptBuilder, fact: Fact) -> Example:
    """A statement gets a last token of no meaning, for a drill's `ending` to replace."""
    worded = builder.finished(fact)
    return _example(worded.prompt, worded.target + [0] * (not fact.chat), builder.context)


def saying(builder: PromptBuilder, facts: Sequence[Fact], like: Drill) -> list[Drill]:
    """What follows a statement's target decides whether its last word has ended."""

    def ending(example: Example, likeliest: Sequence[int]) -> int:
        target = example.labels[:-1]
        right = (
            token
            for token in likeliest
            if token != target[0] and _WORD_END.match(builder.encoder.continuation(target, [token]))
        )
        return next(right, builder.encoder.ids(".")[-1])

    return [
        replace(
            like,
            examples=[said(builder, fact) for fact in facts if bool(fact.chat) == chat],
            ending=None if chat else ending,
        )
        for chat in (True, False)
    ]


def _variations(builder: PromptBuilder, facts: Sequence[Fact]) -> Iterator[tuple[Fact, bool]]:
    """Other wordings, and look-alikes, from the part of the phrasebook that no test uses."""
    random, book = Random(0), phrasebook(held_out=False)
    asked = [fact for fact in facts if fact.chat]
    rewriter = Rewriter(Questions(asked), book, random)

    def worded(fact: Fact, prompt: str) -> Fact:
        return replace(fact, prompt=prompt, span=(0, len(prompt)))

    for at, fact in enumerate(asked):
        system = random.choice(book.systems).format("our company") * builder.takes_system
        turn = tuple(zip(("user", "assistant"), random.choice(book.turns), strict=True))
        for history in [(), under_system((), system), turn] * (not fact.history):
            yield replace(worded(fact, rewriter.reworded(at)), history=history), True
        if other := rewriter.about_another(at) or rewriter.about_the_subject(at):
            yield worded(fact, other), False
    for fact in (fact for fact in facts if not fact.chat):
        yield worded(fact, f"{random.choice(book.turns)[1]} {fact.prompt}"), True
        yield from ((other, True) for other in reframed(fact)[:3])
        yield fact.about(random.choice(book.names)), False


def _live(entry: Entry) -> dict[int, Fact]:
    """By their place in the step's file."""
    if "facts" not in entry.files:
        return {}
    replaced, facts = stored.replaced_later(entry), enumerate(stored_facts(entry.files["facts"]))
    return {at: f for at, f in facts if at not in entry.retiring and f.key not in replaced}


def fact_drills(model: Model, entry: Entry) -> list[Drill]:
    """No prompt that a claim tests is among them, apart from the facts' own."""
    facts = list(_live(entry).values())
    rows = map(with_probes, stored_rows(entry.files["facts"]) if facts else [])
    tested = {probe.get("prompt") for row in rows for probe in row["probes"]}
    return holding(builder_for(model, entry), facts, tested - {fact.prompt for fact in facts})


def holding(
    builder: PromptBuilder, facts: Sequence[Fact], tested: Container[str] = ()
) -> list[Drill]:
    """The facts, and prompts near them that are not `tested`."""
    drawn = _variations(builder, subsample(facts, _VARIED_FACTS))
    varied = [(fact, asks) for fact, asks in drawn if fact.prompt not in tested]
    alike = [builder.word(fact).prompt for fact, asks in varied if not asks]
    return [
        *saying(builder, facts, Drill("say", (), slack=_LOST_FACTS)),
        *saying(builder, [fact for fact, asks in varied if asks], Drill("say", ())),
        Drill("same", [_example(prompt, [0], builder.context) for prompt in alike]),
    ]


def probe_drills(model: Model, entry: Entry) -> list[Drill]:
    """The test prompts of one rate that counted in the edit's favour."""
    live, rate = _live(entry), entry.claim.check.removeprefix("edit.")
    if not live:
        return []
    builder, rows = builder_for(model, entry), stored_rows(entry.files["facts"])
    rows = list(map(with_probes, rows))
    kinds = kinds_in(rate, any(p["kind"] == "neighbor" for row in rows for p in row["probes"]))
    found = [(at, p) for at in live for p in rows[at]["probes"] if p["kind"] in kinds]
    by_first_token = rate == "first_token_locality" or facts_version(entry.claim) == 1
    by_first_token &= rate not in ASKING

    def counted(row: Row) -> bool:
        if by_first_token:
            return row["first_token"] is not None
        return not row["leaked"] if rate.startswith("leaks") else bool(row["passed"])

    good = [(at, row) for at, row in found if counted(row)]
    slack = entry.claim.tolerance * (entry.status == "broken")
    like, facts = Drill("say", (), slack=slack, is_test=True), stored_facts(entry.files["facts"])
    if rate == "prefix":
        texts = stored.stored_prefixes(entry, model, rows)
        probes = prefixed(facts, texts, builder, [at for at, _ in good])
    else:
        probes = [stored_probe(row, at) for at, row in good]
    if rate in ASKING:
        return saying(builder, [_as_asked(facts[p.fact], p) for p in probes], like)
    if by_first_token:
        prompts = zip((encode(probe, builder) for probe in probes), good, strict=True)
        firsts = [_example(ids, [row["first_token"]], builder.context) for ids, (_, row) in prompts]
        return [replace(like, examples=firsts)]
    if rate.startswith("leaks") and entry.status != "broken":  # many replies would do
        like = replace(like, aim="same", slack=None)
    return [replace(like, examples=_unchanged(model, builder, facts, probes, good, rate))]


def _as_asked(fact: Fact, probe: Probe) -> Fact:
    span = (0, len(probe.prompt))
    return replace(fact, prompt=probe.prompt, span=span, chat=probe.chat, history=probe.history)


def with_probes(row: Row) -> Row:
    """A stored fact, with its tests laid out as version 2 has them."""
    if "probes" in row:
        return row
    chat = bool(row.get("chat"))
    reworded = zip(row["paraphrases"], row["paraphrases_held"], strict=True)
    neighbors = zip(row["neighbors"], row["neighbor_tokens_before"], strict=True)
    probes = [{"kind": "prefix", "passed": row["prefix_held"]}]
    probes += [{"kind": "paraphrase", "prompt": x, "passed": held} for x, held in reworded]
    probes += [{"kind": "neighbor", "prompt": x, "first_token": token} for x, token in neighbors]
    return row | {"probes": [probe | {"chat": chat} for probe in probes]}


def _unchanged(
    model: Model,
    builder: PromptBuilder,
    facts: Sequence[Fact],
    probes: Sequence[Probe],
    rows: Sequence[tuple[int, Row]],
    rate: str,
) -> list[Example]:
    """The model's replies to look-alikes, where they still count. Only a digest was stored."""
    judge, found = evaluation.Judge(facts), []
    replies = evaluation.ask(model, builder, facts, probes, "Replies to keep")
    for probe, reply, (_, row) in zip(probes, replies, rows, strict=True):
        old = evaluation.Baseline(row["answer"], row["first_token"], row["innocent"])
        outcome = judge.outcome(probe, reply, old)
        if not outcome.leaked if rate.startswith("leaks") else outcome.passed:
            # The first sentence holds the answer, but a leak can come anywhere.
            end = None if rate.startswith("leaks") else SENTENCE_END.search(reply.text)
            answer = builder.encoder.ids(reply.text[: end.end() if end else None].rstrip(" "))
            answer = answer if answer[:1] == [reply.first_token] else [reply.first_token]
            found.append(_example(encode(probe, builder), answer, builder.context))
    return found
