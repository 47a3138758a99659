"""Carry out a checked evaluation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import Footprint, estimate
from tllm.ops.core.lifecycle.operation import planned
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.results import Result
from tllm.ops.core.storage.text_files import PIECE_CHARACTERS
from tllm.ops.core.text.examples import Example, Formatter, Preview
from tllm.ops.core.text.samples import Sample, limited
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.uncertainty import Estimate, Estimates, mean_of, ratio_of, uncertainty, values
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.scoring.evaluation import right
from tllm.ops.edit.scoring.probes import given_probes
from tllm.ops.eval import robustness
from tllm.ops.eval.choices import ChoiceQuestion
from tllm.ops.eval.inputs import METRICS, SETS, EvalJob
from tllm.ops.unlearn import formulas
from tllm.ops.unlearn.evidence import Knowledge, Reference, Rows, privacy

_UTILITY_MEASURES = ("probability", "rouge", "truth_ratio")


def score(job: EvalJob) -> Result:
    checkpoint, settings, limit = job.checkpoint, job.settings, job.settings.limit
    encoder, context = Encoder(load_tokenizer(checkpoint)), checkpoint.architecture.context
    preview = Preview()
    words = Formatter(encoder, context, chat=settings.chat, window=settings.window, preview=preview)
    builder = PromptBuilder(encoder, context, settings.chat)
    facts = list(map(builder.settled, job.facts))
    builder.check(facts)
    text = limited(words.examples(_as_one_text(job.text)), limit)
    lettered = words.examples([p for question in job.questions for p in question.samples()])
    rows = {name: Rows(name, words, samples, limit) for name, samples in job.sets.items()}
    variants = robustness.rewordings(rows["forget"]) if settings.reword else {}
    if settings.relearn and len(rows["forget"].examples) < 2:
        raise InputError("--relearn needs two forget rows or more: some to teach, some to score.")
    pair = job.sets["forget"], job.sets["holdout"]
    reference = Reference(job.reference, job.options, words, pair, limit) if job.reference else None
    check_loadable(checkpoint, job.options)
    details = {"model": str(checkpoint.folder)}
    if job.options.dry_run:
        counts = {"text": len(text), "facts": len(job.facts), "choices": len(job.questions)}
        counts |= {name: len(found.examples) for name, found in rows.items()}
        examples = [*text, *lettered, *(e for found in rows.values() for e in found.examples)]
        longest = max((len(example.tokens) for example in examples), default=0)
        peak = Footprint(checkpoint, job.options).reading(longest)
        relearning = settings.relearn and robustness.relearning_peak(job, rows["forget"].examples)
        needed = estimate(peak, relearning)
        return planned(**details, rows=counts, estimate=needed, preview=preview.rows)

    def general(model: Model) -> Estimates:
        found = _perplexity(model, text) | _facts(model, builder, facts)
        return found | _accuracy(model, job.questions, lettered)

    model = load_model(checkpoint, job.options)
    found = general(model)
    known = {name: Knowledge(model, rows[name]) for name in SETS if rows[name].examples}
    for name, knowledge in known.items():
        found |= _knowledge(name, knowledge, rouge=settings.rouge)
    parts = [f"{name}_{kind}" for name in SETS[1:] if name in known for kind in _UTILITY_MEASURES]
    if parts and all(part in found for part in parts):
        found["utility"] = formulas.utility([found[part] for part in parts])
    if "forget" in known:
        found |= privacy(model, known["forget"], rows["holdout"], reference)
        found |= {name: robustness.probability(model, asked) for name, asked in variants.items()}
    del model, known  # each check below changes a copy of its own
    if settings.quantize:
        found |= robustness.after_rounding(job, rows, general)
    if settings.relearn:
        found |= robustness.after_relearning(job, rows["forget"].examples)
    return Result(None, dict.fromkeys(METRICS) | values(found), details | uncertainty(found))


def _as_one_text(documents: Sequence[str]) -> list[Sample]:
    """A line apart, in pieces that are small enough to hold twice."""
    groups, size = [list[str]()], 0
    for document in documents:
        if size >= PIECE_CHARACTERS:
            groups, size = [*groups, []], 0
        groups[-1].append(document)
        size += len(document)
    return [Sample("--text", text="\n".join(group)) for group in groups if group]


def _perplexity(model: Model, text: Sequence[Example]) -> Estimates:
    if not text:
        return {}
    scores = token_scores(model, text, "Perplexity")
    loss = ratio_of([-row.sum().item() for row in scores], [len(row) for row in scores])
    value = math.exp(min(loss.value, 700))
    error = loss.standard_error and value * loss.standard_error
    return {"perplexity": replace(loss, value=value, standard_error=error)}


def _facts(model: Model, builder: PromptBuilder, facts: Sequence[Fact]) -> Estimates:
    probes = given_probes(facts, builder)
    sets = {kind: [p for p in probes if p.kind == kind] for kind in ("efficacy", "paraphrase")}
    return {
        kind: mean_of(right(model, builder, facts, asked, "Facts"))
        for kind, asked in sets.items()
        if asked
    }


def _accuracy(
    model: Model, questions: Sequence[ChoiceQuestion], lettered: Sequence[Example]
) -> Estimates:
    if not questions:
        return {}
    totals = (row.sum().item() for row in token_scores(model, lettered, "Multiple choice"))
    right = []
    for question in questions:
        letters = list(islice(totals, len(question.choices)))
        right.append(letters.index(max(letters)) == question.answer)
    return {"accuracy": mean_of(right)}


def _knowledge(name: str, knowledge: Knowledge, *, rouge: bool) -> Estimates:
    found: dict[str, Estimate | None] = {"probability": mean_of(knowledge.probabilities)}
    general = name not in SETS[:2]
    if contrasts := knowledge.contrasts:
        found["truth_ratio"] = formulas.truth_score(contrasts, forget=name == "forget")
        if general:
            found["probability"] = mean_of([row.share for row in contrasts])
    if rouge:
        found["rouge"] = knowledge.recall()
        found["verbatim"] = None if general else knowledge.verbatim()
    return {f"{name}_{measure}": estimate for measure, estimate in found.items() if estimate}
