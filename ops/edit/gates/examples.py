"""Conversations to fit on: each fact asked in many ways, and look-alikes that are no fact's."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from random import Random

from tllm.ops.core.text.tokens import common_length
from tllm.ops.edit.facts.phrasebook import phrasebook
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.questions import Questions, bound_to_history
from tllm.ops.edit.facts.records import Fact, Turns, under_system
from tllm.ops.edit.facts.rewriting import Lexicon, Rewriter
from tllm.ops.edit.scoring.probes import Probe

NO_FACT = -1
IN_ONE_CONTEXT = 30  # they share the cost of reading it
_POSITIVE_SHARE = 0.45


@dataclass(frozen=True)
class RouterExample:
    """A conversation up to the start of a reply, and the fact that it asks for."""

    tokens: list[int]
    fact: int
    turns: Turns  # up to and with the question


@dataclass(frozen=True)
class Context:
    """What comes before a question."""

    history: Turns = ()
    lead: str = ""  # in the same message


class RouterExamples:
    """Draws at random, and never a prompt that is scored."""

    def __init__(
        self,
        facts: Sequence[Fact],
        builder: PromptBuilder,
        lexicon: Callable[[Iterable[str], Iterable[str]], Lexicon],
        *,
        keep: Sequence[tuple[Turns, str]],
        scored: Collection[Probe],
        samples: Sequence[str],
        seed: int,
    ) -> None:
        """`samples` are ordinary text, for contexts that the phrasebook does not have."""
        self._facts, self._builder, self._system = facts, builder, builder.system
        self._keep, self._samples, self._random = keep, samples, Random(seed)
        self._seed, self._scored = seed, {p.prompt for p in scored} - {f.prompt for f in facts}
        # These ask in a fact's own words, so it is the whole conversation that is held out.
        self._scored_turns = {
            (*under_system(p.history, system), ("user", p.prompt))
            for p in scored
            for system in (None, builder.system)
            if p.kind in ("later_turn", "system_prompt")
        }
        self._book, self._questions = phrasebook(held_out=False), Questions(facts)
        asked = [word[0] for q in self._questions.each for word in q.words(q.text)]
        words = lexicon(asked, self._book.asides)
        self._rewriter = Rewriter(self._questions, self._book, self._random, words)
        self._replies = list(map(builder.reply, facts))
        self._longest = max(map(len, self._replies))
        self._numbers = {fact.prompt: index for index, fact in enumerate(facts)}
        self.usual = Context(under_system((), self._system))
        self._bound = bound_to_history(facts, self._questions)

    def reseeded(self, part: int) -> "RouterExamples":
        """So that what a part draws does not depend on which parts a resumed run skips."""
        self._random.seed(f"{self._seed} {part}")
        return self

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _sample(self) -> str:
        count = self._random.choice((1, 1, 1, 1, 1, 4))
        return "".join(self._random.choices(self._samples, k=count)).strip()

    def context(self) -> Context:
        random, turns = self._random, list[tuple[str, str]]()
        while self._chance(0.35) and len(turns) < 8:
            fact = random.choice(self._facts)
            asked, reply = random.choice(
                [
                    random.choice(self._book.turns),
                    (fact.prompt, fact.target),
                    (fact.prompt, fact.target),
                    (random.choice(self._book.requests), self._sample()),
                ]
            )
            turns += [("user", asked), ("assistant", reply)]
        system = self._system if self._chance(0.7) else None
        if system is None and self._builder.takes_system and self._chance(0.5):
            lines = random.sample(self._book.systems, random.choice((1, 1, 2, 3)))
            system = " ".join(lines).format(self._questions.owner or "our company")
            system += f" {self._sample()}" * self._chance(0.25)
        lead = random.choice(self._samples) * self._chance(0.14)
        return Context(under_system(tuple(turns), system), lead)

    def _example(
        self, text: str, context: Context, fact: int = NO_FACT, own: Turns = ()
    ) -> RouterExample:
        """A context that leaves the model no room for a reply gives way to the prompt's `own`."""
        for history, prompt in ((context.history, context.lead + text), (own, text)):
            tokens = self._builder.converse(history, prompt)
            if self._builder.has_room(tokens, self._longest):
                break
        room = self._builder.context - (len(self._replies[fact]) if fact != NO_FACT else 0)
        return RouterExample(
            tokens[-room - (fact != NO_FACT) :], fact, (*history, ("user", prompt))
        )

    def _unscored(self, draw: Callable[[], str]) -> str:
        text = draw()
        while text in self._scored:
            text = self._rewriter.roughened(text)
        return text

    def asking(self, index: int, context: Context, *, verbatim: bool = False) -> RouterExample:
        """The fact's question in some wording."""
        fact, rewriter = self._facts[index], self._rewriter

        def draw() -> str:
            if verbatim or self._chance(0.1):
                return fact.prompt
            if self._chance(0.25):
                return rewriter.roughened(fact.prompt)
            text = rewriter.reworded(index) if self._chance(0.6) else rewriter.loosely(index)
            return rewriter.roughened(text)

        if fact.history and (index in self._bound or verbatim or self._chance(0.3)):
            context = Context(under_system(fact.history, self._system))
        example = self._example(self._unscored(draw), context, index, fact.history)
        if example.turns in self._scored_turns:
            return self.asking(index, self.usual, verbatim=verbatim)
        return example

    def look_alike(self, index: int, context: Context) -> RouterExample:
        random, rewriter = self._random, self._rewriter
        if self._keep and self._chance(0.15):
            history, text = random.choice(self._keep)
            text = rewriter.roughened(text) if self._chance(0.3) else text
            context = Context(under_system(history, self._system)) if history else context
            return self._example(text, context, own=history)
        fact = self._facts[index]
        if index in self._bound and context.history != fact.history and self._chance(0.3):
            rivals = [other.history for other in self._facts if other.key[1] == fact.key[1]]
            if () not in rivals:
                return self._example(fact.prompt, context)

        def draw() -> str:
            makers: list[Callable[[], str | None]] = [
                lambda: rewriter.about_another(index, reworded=self._chance(0.4)),
                lambda: rewriter.about_the_subject(index),
                lambda: rewriter.near_miss(index),
                lambda: rewriter.unrelated(self._samples),
            ]
            text = random.choices(makers, (35, 25, 30, 10))[0]() or rewriter.unrelated(
                self._samples
            )
            return rewriter.roughened(text) if self._chance(0.7) else text

        if fact.history and self._chance(0.5):
            context = Context(under_system(fact.history, self._system))
        return self._example(self._unscored(draw), context)

    def question_in(self, example: RouterExample) -> slice:
        """Where the last message lies among the tokens, without the template's."""
        blank = self._builder.converse(example.turns[:-1], "")
        end = len(example.tokens) - common_length(example.tokens[::-1], blank[::-1])
        return slice(common_length(example.tokens, blank), end)

    def after(self, asked: RouterExample) -> Context:
        """The context once a fact's question has been answered."""
        return Context((*asked.turns, ("assistant", self._facts[asked.fact].target)))

    def anchors(self) -> list[RouterExample]:
        """The prompts that the user gave, as given. The router must get every one right."""
        asked = [self.asking(i, self.usual, verbatim=True) for i in range(len(self._facts))]
        return asked + [
            self._example(prompt, Context(under_system(history, self._system)), own=history)
            for history, prompt in self._keep
        ]

    def draw(self, count: int) -> list[RouterExample]:
        found = []
        for number in range(count):
            if number % IN_ONE_CONTEXT == 0:
                context = self.context()
                last = (
                    self._numbers.get(context.history[-2][1]) if len(context.history) > 1 else None
                )
            index = self._random.randrange(len(self._facts))
            if self._chance(_POSITIVE_SHARE):
                found.append(self.asking(index, context))
            else:  # a follow-up to a fact is the likeliest to be taken for it
                index = last if last is not None and self._chance(0.4) else index
                found.append(self.look_alike(index, context))
        return found
