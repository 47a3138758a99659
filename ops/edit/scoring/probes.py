"""The prompts that an edit is scored on. Apart from a fact's own, none is ever fitted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Literal, get_args

from tllm.ops.core.text.samples import subsample
from tllm.ops.edit.facts.phrasebook import phrasebook
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.questions import Questions, bound_to_history
from tllm.ops.edit.facts.records import Fact, Turns, under_system
from tllm.ops.edit.facts.rewriting import Rewriter, with_typo

# Each of these is also the name of its metric.
Asking = Literal[
    "efficacy", "paraphrase", "prefix", "system_prompt", "later_turn", "lower_case", "typo"
]
LookAlike = Literal["neighbor", "other", "untaught"]
ASKING = get_args(Asking)
RATES = (
    *ASKING,
    "locality",
    "first_token_locality",
    "leaks_to_others",
    "leaks_to_untaught",
)
_PROBED_FACTS = 100  # tllm makes probes for this many, chosen at random


@dataclass(frozen=True)
class Probe:
    """A prompt that should give its fact's target, or a look-alike that should not change."""

    kind: Asking | LookAlike
    fact: int
    prompt: str
    chat: bool
    history: Turns = ()

    @property
    def asks(self) -> bool:
        return self.kind not in ("neighbor", "other", "untaught")


def own_probes(facts: Sequence[Fact]) -> list[Probe]:
    return [Probe("efficacy", i, f.prompt, bool(f.chat), f.history) for i, f in enumerate(facts)]


def all_probes(
    facts: Sequence[Fact], prefixes: Sequence[str], builder: PromptBuilder, most: int | None = None
) -> list[Probe]:
    """Every fact's own prompt, and each other kind for at most `most` facts, whatever --seed is."""
    chosen = subsample(range(len(facts)), most)
    given, behind = given_probes(facts, builder, most), prefixed(facts, prefixes, builder, chosen)
    return given + made_probes(facts, builder, chosen) + behind


def given_probes(
    facts: Sequence[Fact], builder: PromptBuilder, most: int | None = None
) -> list[Probe]:
    """Each fact's own prompt, and the paraphrases and neighbours of `most` that have some."""
    reworded = set(subsample([at for at, fact in enumerate(facts) if fact.paraphrases], most))
    neighbored = set(subsample([at for at, fact in enumerate(facts) if fact.neighbors], most))
    found = []
    for fact, own in zip(facts, own_probes(facts), strict=True):
        found.append(own)
        given: dict[Asking | LookAlike, Sequence[str]] = {
            "paraphrase": fact.paraphrases * (own.fact in reworded),
            "neighbor": fact.neighbors * (own.fact in neighbored),
        }
        found += [
            replace(own, kind=kind, prompt=prompt, chat=own.chat or builder.is_chat(prompt))
            for kind, prompts in given.items()
            for prompt in prompts
        ]
    return found


def prefixed(
    facts: Sequence[Fact],
    prefixes: Sequence[str],
    builder: PromptBuilder,
    chosen: Sequence[int] | None = None,
) -> list[Probe]:
    """Facts behind unrelated text, shortened if the context has no room for it."""
    found = []
    for index in range(len(facts)) if chosen is None else chosen:
        fact = facts[index]
        prefix = builder.fitting(fact, prefixes[index % len(prefixes)])
        found.append(Probe("prefix", index, prefix + fact.prompt, bool(fact.chat), fact.history))
    return found


def made_probes(
    facts: Sequence[Fact], builder: PromptBuilder, chosen: Sequence[int] | None = None
) -> list[Probe]:
    """From the held-out part of the phrasebook. They do not depend on --seed."""
    parsed = facts if any(fact.chat for fact in facts) else ()
    random, book, questions = Random(0), phrasebook(held_out=True), Questions(parsed)
    rewriter, bound = Rewriter(questions, book, random), bound_to_history(parsed, questions)
    prompts = {fact.key for fact in facts}
    subjects = {fact.subject.casefold() for fact in facts}
    names = [name for name in book.names if name.casefold() not in subjects] or ["that"]

    def of_question(index: int, own: Probe) -> Iterator[Probe]:
        system = tuple(turn for turn in own.history if turn[0] == "system")
        if index not in bound:
            if builder.takes_system:
                text = random.choice(book.systems).format(questions.owner or "our company")
                yield replace(own, kind="system_prompt", history=under_system((), text))
            # Half follow small talk, and half another fact.
            other = facts[(index + 1) % len(facts)]
            follows = index % 2 and other.chat and len(facts) > 1
            asked, reply = (other.prompt, other.target) if follows else random.choice(book.turns)
            history = (*system, ("user", asked), ("assistant", reply))
            yield replace(own, kind="later_turn", history=history)
        if prompt := rewriter.about_another(index):
            yield replace(own, kind="other", prompt=prompt, history=system)
        if prompt := rewriter.about_the_subject(index):
            yield replace(own, kind="untaught", prompt=prompt, history=system)

    def of_statement(index: int, own: Probe) -> Iterator[Probe]:
        fact = facts[index]
        yield replace(own, kind="other", prompt=fact.about(random.choice(names)).prompt)
        opening = random.choice(book.openings).format(fact.subject)
        if replace(fact, prompt=opening).key not in prompts:
            yield replace(own, kind="untaught", prompt=opening)

    found, owns = [], own_probes(facts)
    for index in subsample(range(len(facts)) if chosen is None else chosen, _PROBED_FACTS):
        own, fact = owns[index], facts[index]
        if fact.prompt.lower() != fact.prompt:
            found.append(replace(own, kind="lower_case", prompt=fact.prompt.lower()))
        found.append(replace(own, kind="typo", prompt=with_typo(fact.prompt, random)))
        found += (of_question if fact.chat else of_statement)(index, own)
    return [
        p
        for p in found
        if builder.has_room(encode(p, builder), 1 + len(builder.word(facts[p.fact]).target))
    ]


def encode(probe: Probe, builder: PromptBuilder) -> list[int]:
    if probe.chat:
        return builder.converse(under_system(probe.history, builder.system), probe.prompt)
    return builder.encoder.plain(probe.prompt).ids


def kinds_in(rate: str, neighbors: bool) -> tuple[str, ...]:
    """The probes that a rate is over. Locality takes the user's `neighbors` if there are any."""
    if rate.endswith("locality"):
        return ("neighbor",) if neighbors else ("other", "untaught")
    return ({"leaks_to_others": "other", "leaks_to_untaught": "untaught"}.get(rate, rate),)
