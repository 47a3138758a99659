"""What steering costs on ordinary text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import fmean

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import Sample, subsample
from tllm.ops.steer.pairs import PairFormatter
from tllm.ops.steer.trials import Shifts, ShiftScorer

_ROWS, _TOKENS = 24, 32  # scored; each costs a vocabulary of log-probabilities
Kinds = dict[str, list[Example]]


def ordinary_examples(
    given: Sequence[Sample] | None, built_in: Mapping[str, Sequence[Sample]], pairs: PairFormatter
) -> Kinds:
    """The user's texts, or else the built-in ones that the model has room for, by kind."""
    words = Formatter(pairs.encoder, pairs.context, chat=pairs.chat, window=_TOKENS)
    kinds: Kinds = {"given": list(words.examples(subsample(given, 8 * _ROWS)))} if given else {}
    for kind, samples in () if given else built_in.items():
        for sample in samples:
            with suppress(InputError):
                example = words.examples([sample])[0]
                kinds.setdefault(kind, []).append(example)
    return {kind: list(map(_cut, subsample(found, _ROWS))) for kind, found in kinds.items()}


def _cut(example: Example) -> Example:
    places = example.scored[:_TOKENS]
    return Example(example.tokens[: places[-1] + 1], places)


class HarmScorer:
    def __init__(self, model: Model, kinds: Kinds, layers: Sequence[int]) -> None:
        self._scorers = [ShiftScorer(model, examples, layers) for examples in kinds.values()]

    def __call__(self, shifts: Shifts) -> float:
        """On the kind that suffers most, the larger of the KL divergence and the rise in loss."""
        return max(max(scorer.costs(shifts)) for scorer in self._scorers)


def losses(model: Model, kinds: Kinds) -> dict[str, list[float]]:
    """Each example's, in nats a token."""
    return {
        kind: [-fmean(x.tolist()) for x in token_scores(model, examples, "Scoring ordinary text")]
        for kind, examples in kinds.items()
    }
