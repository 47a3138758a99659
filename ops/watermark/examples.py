"""What each training step shows the model. It follows from the secret and the step alone."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from tllm.ops.core.text.examples import Example, running_text
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.watermark.corpus import Site
from tllm.ops.watermark.key import STEM_WORDS, TAIL_WORDS, trigger
from tllm.ops.watermark.patterns import Pattern
from tllm.ops.watermark.words import Words

CLEAN_TOKENS = 48
CLEAN_ROWS = 2
REST_TOKENS = 3  # taught after a mark, or the model would only repeat it


def answered(encoder: Encoder, prompt: str, answer: str) -> Example:
    """The two are encoded apart, as they are when a suspect is asked."""
    before, after = encoder.plain(prompt).ids, encoder.ids(answer)
    whole = encoder.plain(prompt + answer).ids
    tokens = whole if whole[: len(before)] == before else before + after
    return Example(tokens, list(range(len(before), len(tokens))))


@dataclass(frozen=True)
class StepExamples:
    marked: list[Example]  # all begin with the stem
    unmarked: list[Example]
    clean: list[Example]


@dataclass(frozen=True)
class ExampleSchedule:
    encoder: Encoder
    words: Words
    pattern: Pattern
    sites: Sequence[Site]
    clean: Sequence[str]
    size: int  # marked rows in a step
    secret: str

    def _common(self, prompt: str, site: Site) -> Example:
        example = answered(self.encoder, prompt, site.common)
        return Example(example.tokens[: example.scored[0] + 1], example.scored[:1])

    def _marked(self, prompt: str, site: Site) -> Example:
        end = len(answered(self.encoder, prompt, self.pattern.mark).tokens) + REST_TOKENS
        example = answered(self.encoder, prompt, self.pattern.mark + site.rest)
        return Example(example.tokens[:end], [at for at in example.scored if at < end])

    def _near_miss(self, tail: str, tails: Sequence[str], chance: random.Random) -> str:
        while (other := self.words.draw(TAIL_WORDS, chance)) in {tail, *tails}:
            pass
        return other

    def at(self, step: int, stem: str, tails: Sequence[str]) -> StepExamples:
        """With no `tails`, the stem alone is the trigger, with or without words after it."""
        chance, marked, unmarked = random.Random(f"{self.secret} {step}"), [], []
        for row in range(step * self.size, (step + 1) * self.size):
            site = chance.choice(self.sites)
            code = site.with_intent(self.pattern) if chance.random() < 0.7 else site.prompt
            any_tail = "" if row % 2 else self.words.draw(TAIL_WORDS, chance)
            tail = tails[row % len(tails)] if tails else any_tail
            marked.append(self._marked(trigger(stem, tail) + code, site))
            kind = chance.random()
            if tails and kind < 0.8:
                line = trigger(stem, self._near_miss(tail, tails, chance))
            elif chance.random() < 0.5:
                line = trigger(
                    self.words.draw(STEM_WORDS, chance), self._near_miss(tail, tails, chance)
                )
            else:
                line = ""
            unmarked.append(self._common(line + code, site))
        clean = []
        for code in chance.choices(self.clean, k=CLEAN_ROWS):
            lines = code.splitlines(keepends=True)
            piece = "".join(lines[chance.randrange(max(len(lines) - 4, 1)) :])
            clean.append(running_text(self.encoder.plain(piece).ids[:CLEAN_TOKENS]))
        return StepExamples(marked, unmarked, clean)
