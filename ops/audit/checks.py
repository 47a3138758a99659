"""The built-in checks. Each measures a claim as the step that made it did."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from tllm.ops.align.direct_preference import margins
from tllm.ops.align.noise.items import Noiser, label_sets
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.align.noise.tolerance import answer_all, summary
from tllm.ops.align.supervised import SCORED_ROWS
from tllm.ops.audit.claims import FINGERPRINT, PERPLEXITY, WATERMARK, Entry, Measured
from tllm.ops.audit.edits import check_edit, held_out_text, stored_tokens
from tllm.ops.core.checkpoints.evidence import stored_rows
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.generation.local_replies import LocalBackend
from tllm.ops.core.models.likelihood import loss_per_token, probabilities, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import mean_loss, perplexity_ratio
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ownership.suspects import ask
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import hold_out, subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.fingerprint import settings as fingerprint
from tllm.ops.fingerprint.key import judge
from tllm.ops.fingerprint.probes import CausalProbe
from tllm.ops.fingerprint.verifying import score_probe
from tllm.ops.steer.pairs import Pair, PairFormatter
from tllm.ops.watermark import settings as watermark
from tllm.ops.watermark.evidence import weigh


class Checks:
    """For one loaded model."""

    def __init__(
        self, model: Model, source: Checkpoint, entries: Sequence[Entry], options: RunOptions
    ) -> None:
        self._model, self._source, self._entries, self._options = model, source, entries, options
        self._context = model.architecture.context

    @property
    def _encoder(self) -> Encoder:
        return Encoder(self._model.tokenizer)

    def __call__(self, entry: Entry) -> Measured:
        known: dict[str, Callable[[Entry], Measured]] = {
            "edit": self._edit,
            "unlearn": self._probability,
            "sft": self._loss,
            "dpo": self._preference,
            "steer": self._topic_loss,
            "noise": self._noisy_accuracy,
            PERPLEXITY: self._perplexity,
            WATERMARK: self._watermark,
            FINGERPRINT: self._fingerprint,
        }
        check = known.get(entry.claim.check) or known[entry.claim.check.partition(".")[0]]
        wording = entry.step and entry.step.wording
        with torch.no_grad(), reading(ReadOptions(**wording or {"special_tokens": "spell"})):
            return check(entry)

    def _words(self, entry: Entry) -> Formatter:
        stated = entry.settings
        return Formatter(self._encoder, self._context, chat=stated["chat"], window=stated["window"])

    def _examples(self, entry: Entry, *, closed: bool = False) -> Sequence[Example]:
        is_trimmed = entry.step is not None and entry.step.wording is None
        samples = [sample.trimmed() for sample in entry.given] if is_trimmed else entry.given
        return self._words(entry).examples(samples, closed=closed)

    def _edit(self, entry: Entry) -> Measured:
        later = [other for other in self._entries if other.number > entry.number]
        return check_edit(entry, self._model, later)

    def _probability(self, entry: Entry) -> Measured:
        examples = subsample(self._examples(entry), entry.settings["limit"])
        scores = token_scores(self._model, examples, f"Scoring the {entry.need} set")
        return Measured(fmean(probabilities(scores)))

    def _kept_examples(self, entry: Entry) -> list[Example]:
        file = entry.files["examples"]
        scored = (row["scored"] for row in stored_rows(file))
        return list(map(Example, stored_tokens(file, self._model), scored))

    def _preference(self, entry: Entry) -> Measured:
        scores = token_scores(self._model, self._kept_examples(entry), "Scoring the pairs")
        start = torch.tensor([row["start"] for row in stored_rows(entry.files["examples"])])
        now = torch.stack([row.sum() for row in scores])
        return Measured((margins(now - start, 1) > 0).double().mean().item())

    def _loss(self, entry: Entry) -> Measured:
        is_kept = entry.given is None
        examples = self._kept_examples(entry) if is_kept else self._examples(entry, closed=True)
        chosen = subsample(examples, SCORED_ROWS if entry.claim.check == "sft.loss" else None)
        return Measured(loss_per_token(token_scores(self._model, chosen, "Scoring taught text")))

    def _topic_loss(self, entry: Entry) -> Measured:
        wording = PairFormatter(self._encoder, self._context, entry.settings["chat"])
        pairs = [Pair(row["with"], row["without"]) for row in stored_rows(entry.files["pairs"])]
        examples = [wording.contrast(pair).words for pair in pairs]
        scores = token_scores(self._model, examples, "Scoring the topics")
        return Measured(fmean(-float(row.mean()) for row in scores))

    def _noisy_accuracy(self, entry: Entry) -> Measured:
        stated, items = entry.settings, entry.given
        settings = NoiseSettings(**{name: stated[name] for name in NoiseSettings.model_fields})
        tested = hold_out(items, stated["held_out"])[1] if stated["held_out"] else items
        noiser = Noiser(self._words(entry), settings, label_sets(items))
        answers = answer_all(self._model, noiser, tested, entry.step.seed if entry.step else 0)
        return Measured(summary(answers)["noisy_accuracy"].value)

    def _perplexity(self, entry: Entry) -> Measured:
        loss = mean_loss(self._model, held_out_text(entry, self._model))
        return Measured(perplexity_ratio(entry.settings["loss_before"], loss))

    def _watermark(self, entry: Entry) -> Measured:
        key = entry.given
        backend = LocalBackend(self._source, self._options, False, 64, model=self._model)
        evidence = weigh(key, ask(backend, key.queries(), len(key.mark)))
        verdict, found = evidence.verdict(watermark.ALPHA)[0], evidence.metrics
        note = f"{verdict}, p = {found['p_value']:.2g}"
        return Measured(found["hit_rate"], note, verdict == "detected")

    def _fingerprint(self, entry: Entry) -> Measured:
        key, arrays = entry.given
        score = score_probe(key, arrays, CausalProbe(self._model, key.names), "scores")
        _, verdict, reason = judge(score, key.calibration["scores"], fingerprint.ALPHA)
        note, unsure = f"{verdict}: {reason}".rstrip("."), verdict == "inconclusive"
        return Measured(score, note, verdict == "detected", unsure=unsure)
