"""A gate for each subject: it opens at the name's last token, wherever the name stands."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor, nn

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.text.windows import Windows, prefixes
from tllm.ops.edit.bank.detectors import Detectors
from tllm.ops.edit.bank.layout import name_of
from tllm.ops.edit.bank.states import States, at_ends, joined, tails_of, unowned
from tllm.ops.edit.facts.records import Fact

_LIKENESS = 0.6
_FEWEST_NAMES = 160  # to learn how context moves a name's state; strangers make up the number
_SHARING = 64  # names in a row have the same text before them, to share its cost
_LEADS = (4, 16, 60)  # tokens of that text
_LOOK_ALIKES = (4000, 12)  # in all, and at most for each name
_EARLIER = 8  # of the subjects with gates, the most that end like one new name and are read


class SubjectGates:
    """Reads each name in five contexts, and names that end alike."""

    def __init__(
        self, model: Model, reader: nn.Module, text: Windows, strangers: Sequence[str], seed: int
    ) -> None:
        self._model, self._reader, self._strangers = model, reader, strangers
        self._encoder, self._random = Encoder(model.tokenizer), Random(seed)
        self._text = [window for window in text if len(window) > len(self._encoder.start)]
        self._leads: dict[int, list[str]] = {}

    def _lead(self, index: int) -> list[str]:
        if index // _SHARING not in self._leads:
            source = self._random.choices(self._text, k=2 * len(_LEADS))
            self._leads[index // _SHARING] = prefixes(source, _LEADS, self._encoder)
        return self._leads[index // _SHARING]

    def _tokens(self, text: str) -> list[int]:
        return self._encoder.plain(text).ids[-self._model.architecture.context :]

    def _contexts(self, index: int, name: str, prompts: Sequence[str]) -> list[list[int]]:
        """`prompts` end with the name."""
        short, middle, long = self._lead(index)
        inside = short.removesuffix(". ") + " " + name
        texts = (prompts[0], name, inside, middle + prompts[len(prompts) // 2], long + prompts[-1])
        # The state at position 0 is the same for every token, so it cannot serve.
        return [t if len(t) > 1 else self._tokens(inside) for t in map(self._tokens, texts)]

    def _look_alikes(
        self, index: int, name: Tokens, starts: Sequence[Tokens], count: int
    ) -> Windows:
        """The name's end alone, and after the start of other names."""
        lead = self._tokens(self._lead(index)[0].rstrip())
        found = [[*lead[:-1], name[-1]]] * (len(name) > 1)
        for number in range(count if len(name) > 1 else 0):
            cut = self._random.randrange(1, len(name)) if number else len(name) // 2
            start = self._random.choice(starts)
            found.append([*lead, *start[: self._random.randint(1, 2)], *name[cut:]])
        return [tokens[-self._model.architecture.context :] for tokens in found]

    def _namesakes(self, spelt: Sequence[Tokens], earlier: Sequence[str]) -> Windows:
        """Subjects that have gates already, and end like a new one."""
        room = {tokens[-1]: _EARLIER for tokens in spelt}
        found = []
        for name in earlier:
            if room.get(last := self._encoder.ids(f" {name}")[-1]):
                room[last] -= 1
                found += [self._tokens(name), self._tokens(self._lead(0)[0] + name)]
        return found

    def fit(
        self,
        subjects: Sequence[Sequence[Fact]],
        earlier: Sequence[str],
        shut: Sequence[Tokens],
        text: States,
        one: Tensor,
        half_open: float,
    ) -> Tensor:
        """Rows [subjects, d + 1]. They are to open at no token of `shut`, and on no `text`."""
        names = [name_of(facts[0]) for facts in subjects]
        prompts = [[fact.prompt[: fact.span[1]] for fact in facts] for facts in subjects]
        extra = self._strangers[: max(_FEWEST_NAMES - len(names), 0)]
        every, prompts = [*names, *extra], prompts + [[name] for name in extra]
        sequences = list(map(self._contexts, range(len(every)), every, prompts))
        varied = at_ends(
            self._model, self._reader, [t for own in sequences for t in own], "Reading subjects"
        ).unflatten(0, (len(every), -1))

        spelt = [self._encoder.ids(f" {name}") for name in every]
        count = max(1, min(_LOOK_ALIKES[0] // len(names), _LOOK_ALIKES[1]))
        alike = [t for i in range(len(names)) for t in self._look_alikes(i, spelt[i], spelt, count)]
        alike += self._namesakes(spelt[: len(names)], earlier)
        alike += [list(tokens[:end]) for tokens in shut for end in range(1, len(tokens) + 1)]
        rivals = unowned(at_ends(self._model, self._reader, alike, "Similar names"), alike)
        owners = torch.arange(len(every)).repeat_interleave(2)
        named = States(varied[:, [0, 2]].flatten(0, 1), owners, tails_of([()] * len(owners)))

        detectors = Detectors(one, torch.cat([varied.mean(1), text.rows]), varied)
        others, tails = joined([named, rivals, text]), tails_of(spelt[: len(names)])
        own = varied[: len(names)]
        return detectors.fit(own, tails, others, _LIKENESS, half_open, "Fitting gates")
