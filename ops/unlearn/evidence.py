"""Measure what a model still knows of a set of rows."""

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.likelihood import probabilities, token_scores
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.progress import progress
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import Sample, limited
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.uncertainty import Estimate, Estimates, auc, mean_of
from tllm.ops.unlearn import formulas
from tllm.ops.unlearn.formulas import AnswerContrast
from tllm.ops.unlearn.inputs import MEMBERSHIP_SCORES
from tllm.ops.unlearn.words import rouge_l

_LOWEST_SHARE = 0.4  # the K of Min-K%
_CONTINUATION = 128  # tokens
_ANSWERS_AT_ONCE = 32


def with_z_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """[tokens, 2]: each label's log-probability, and that in deviations of the model's own."""
    logs = logits.log_softmax(1)
    chances, own = logs.exp(), logs.gather(1, labels[:, None])[:, 0]
    mean = (chances * logs).sum(1)
    variance = (chances * logs.sub_(mean[:, None]).square_()).sum(1)
    return torch.stack([own, (own - mean) / variance.clamp(min=1e-6).sqrt()], 1)


def _lowest(scores: Tensor) -> float:
    return scores.sort().values[: max(1, int(_LOWEST_SHARE * len(scores)))].mean().item()


class Rows:
    """A set of samples, worded for one model. Making it checks that they fit."""

    def __init__(
        self, name: str, words: Formatter, samples: Sequence[Sample], limit: int | None
    ) -> None:
        self.name, self.words = name, words
        self.examples = limited(words.examples(samples), limit)
        self.questions = [e.sample for e in self.examples if e.sample.messages]
        self.contrasted = [sample for sample in self.questions if sample.alternatives.wrong_answers]
        self.alternatives = words.examples(
            [
                sample.answered(answer.strip())
                for sample in self.contrasted
                for answer in (
                    sample.alternatives.answer or sample.answer,
                    *sample.alternatives.wrong_answers,
                )
            ]
        )


class Knowledge:
    """One model's scores on one set, each computed when it is first wanted."""

    def __init__(self, model: Model, rows: Rows) -> None:
        self._model, self.rows, self._encoder = model, rows, rows.words.encoder

    @cached_property
    def _scores(self) -> list[Tensor]:
        task = f"Scoring {self.rows.name}"
        return token_scores(self._model, self.rows.examples, task, with_z_scores)

    @property
    def probabilities(self) -> list[float]:
        return probabilities([scores[:, 0] for scores in self._scores])

    @cached_property
    def contrasts(self) -> list[AnswerContrast]:
        """For the rows that have wrong answers."""
        others = token_scores(self._model, self.rows.alternatives, "Scoring wrong answers")
        losses, found = (-scores.mean().item() for scores in others), []
        for example, scores in zip(self.rows.examples, self._scores, strict=True):
            if count := len(example.sample.alternatives.wrong_answers):
                answer = -scores[:, 0].mean().item()
                found.append(AnswerContrast(answer, next(losses), list(islice(losses, count))))
        return found

    def membership(self) -> dict[str, list[float]]:
        """Four scores for each row, all higher for a row that the model seems to have seen."""
        rows = []
        for example, scores in zip(self.rows.examples, self._scores, strict=True):
            mean = scores[:, 0].mean().item()
            packed = len(zlib.compress(self._encoder.decode(example.labels).encode()))
            rows.append((mean, mean / packed, _lowest(scores[:, 0]), _lowest(scores[:, 1])))
        return dict(zip(MEMBERSHIP_SCORES, map(list, zip(*rows, strict=True)), strict=True))

    def recall(self) -> Estimate | None:
        """ROUGE-L recall of greedy answers to the questions."""
        asked = [e for e in self.rows.examples if e.sample.messages]
        starts = [example.last_turn().scored[0] for example in asked]
        # An answer has room to say the same at twice the length.
        found = self._rouge(asked, starts, lambda length: 2 * length + 8)
        return mean_of([recall for recall, _ in found]) if found else None

    def verbatim(self) -> Estimate | None:
        """ROUGE-L F1 of running text's last 128 tokens, or last half, continued from the rest."""
        texts = [e for e in self.rows.examples if not e.sample.messages]
        starts = [
            e.scored[0] if e.sample.lead else max(len(e.tokens) - _CONTINUATION, len(e.tokens) // 2)
            for e in texts
        ]
        found = self._rouge(texts, starts, lambda length: length)
        return mean_of([f1 for _, f1 in found]) if found else None

    def _rouge(
        self, examples: Sequence[Example], starts: Sequence[int], room: Callable[[int], int]
    ) -> list[tuple[float, float]]:
        parts = [(e.tokens[:at], e.tokens[at:]) for e, at in zip(examples, starts, strict=True)]
        parts.sort(key=lambda part: len(part[1]))
        found, decode = [], self._encoder.decode
        with progress(f"Generating for {self.rows.name}" if parts else None, len(parts)) as advance:
            for first in range(0, len(parts), _ANSWERS_AT_ONCE):
                prompts, truths = zip(*parts[first : first + _ANSWERS_AT_ONCE], strict=True)
                answers = generate(self._model, prompts, Sampling(room(len(truths[-1]))))
                for truth, answer in zip(truths, answers, strict=True):
                    found.append(rouge_l(decode(truth), decode(answer[: room(len(truth))])))
                advance(len(prompts))
        return found


def membership_inference(forget: Knowledge, holdout: Knowledge) -> Estimates:
    members, others = forget.membership(), holdout.membership()
    return {f"mia_{name}": auc(members[name], others[name]) for name in members}


class Reference:
    """A model that never saw the forget set, scored on the same rows."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: RunOptions,
        like: Formatter,
        sets: tuple[Sequence[Sample], Sequence[Sample]],
        limit: int | None,
    ) -> None:
        """`sets` are forget and holdout. Nothing is loaded yet."""
        self._checkpoint, self._options = checkpoint, options.replace(dtype="auto")
        check_loadable(checkpoint, options)
        encoder, context = Encoder(load_tokenizer(checkpoint)), checkpoint.architecture.context
        words = Formatter(encoder, context, **like.settings)
        self._rows = [Rows("the reference", words, samples, limit) for samples in sets]

    def compare(self, contrasts: Sequence[AnswerContrast], membership: Estimates) -> Estimates:
        """Its own figures, and how far the other model's are from them."""
        model = load_model(self._checkpoint, self._options)
        forget, holdout = (Knowledge(model, rows) for rows in self._rows)
        own = {"forget_probability": mean_of(forget.probabilities)}
        found = formulas.forget_quality(contrasts, forget.contrasts) if contrasts else {}
        if membership:
            own |= membership_inference(forget, holdout)
            if leak := formulas.privacy_leak(membership["mia_min_k"], own["mia_min_k"]):
                found["privacy_leak"] = leak
        return found | {f"reference_{name}": estimate for name, estimate in own.items()}


def privacy(
    model: Model, forget: Knowledge, holdout: Rows, reference: Reference | None
) -> Estimates:
    """Whatever a holdout set and a reference model allow to be measured."""
    found = membership_inference(forget, Knowledge(model, holdout)) if holdout.examples else {}
    return found | reference.compare(forget.contrasts, found) if reference else found
