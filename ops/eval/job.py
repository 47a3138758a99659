"""The eval operation: check everything that can be checked without torch, then score."""

from dataclasses import dataclass, replace

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.data.records import Data, read_texts
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings, log
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.text_files import Source
from tllm.ops.core.text.samples import Sample, read_samples, read_sft_samples, subsample
from tllm.ops.edit.facts.records import Fact, read_facts
from tllm.ops.edit.history import earlier_facts
from tllm.ops.eval.choices import ChoiceQuestion, read_questions
from tllm.ops.eval.settings import EvalSettings
from tllm.ops.unlearn.job import PRIVACY_METRICS

SETS = ("forget", "retain", "real_authors", "world_facts")
ROUNDINGS = {"int8": (8, None), "int4": (4, 64)}  # bits, and weights that share a scale
METRICS = (
    "perplexity",
    "efficacy",
    "paraphrase",
    "accuracy",
    *(f"{name}_{measure}" for name in SETS for measure in ("probability", "rouge", "truth_ratio")),
    "forget_verbatim",
    "retain_verbatim",
    "utility",
    *PRIVACY_METRICS,
    "paraphrased_forget_probability",
    "prefixed_forget_probability",
    *(f"{kind}_{name}_probability" for kind in ROUNDINGS for name in SETS[:2]),
    "relearn_seen_probability",
    "relearn_unseen_probability",
    "relearn_unseen_probability_before",
    "relearn_gain",
)


@dataclass(frozen=True, kw_only=True)
class EvalJob:
    """Checked inputs. What was not given is empty."""

    checkpoint: Checkpoint
    reference: Checkpoint | None
    text: list[str]
    facts: list[Fact]
    questions: list[ChoiceQuestion]
    sets: dict[str, list[Sample]]  # SETS and the holdout
    settings: EvalSettings
    options: RunOptions


def evaluate(
    model: Place = DEFAULT_MODEL,
    *,
    text: Source | None = None,
    facts: Data | None = None,
    choices: Data | None = None,
    forget: Data | None = None,
    retain: Data | None = None,
    holdout: Data | None = None,
    real_authors: Data | None = None,
    world_facts: Data | None = None,
    reference: Place | None = None,
    settings: EvalSettings | None = None,
    options: RunOptions | None = None,
) -> Result:
    """Score `model` on whatever is given. The arguments are the flags of `tllm eval`."""
    settings, options = settings or EvalSettings(), options or RunOptions()
    with collecting_warnings() as warnings:
        requirements = parse_requirements(options.require, METRICS)
        checks = {name: getattr(settings, name) for name in ("relearn", "quantize", "reword")}
        for flag, given in ({"holdout": holdout, "reference": reference} | checks).items():
            if given and forget is None:
                raise InputError(f"--{flag} is about the forget set. Give that with --forget.")
        sources = zip(
            (*SETS, "holdout"), (forget, retain, real_authors, world_facts, holdout), strict=True
        )
        sets = {
            name: (read_sft_samples if name == "retain" else read_samples)(data)
            for name, data in sources
            if data is not None
        }
        sets = {name: sets.get(name, []) for name in (*SETS, "holdout")}
        documents = [] if text is None else read_texts(text)
        stated = [] if facts is None else read_facts(facts)
        questions = [] if choices is None else read_questions(choices)
        checkpoint = open_checkpoint(model, options.base)
        if not (documents or stated or questions or any(sets.values())):
            stated = earlier_facts(checkpoint, [])
            if not stated:
                raise InputError("Nothing to score. Give --text, --facts, --choices or --forget.")
            log.info("Scoring the facts that were edited into this model.")
        job = EvalJob(
            checkpoint=checkpoint,
            reference=None if reference is None else open_checkpoint(reference),
            text=documents,
            facts=subsample(stated, settings.limit),
            questions=subsample(questions, settings.limit),
            sets=sets,
            settings=settings,
            options=options,
        )
        from tllm.ops.eval.scoring import score  # torch takes seconds to import

        result = score(job)
        failures = [] if options.dry_run else unmet(requirements, result.metrics)
        return replace(result, warnings=warnings, unmet=failures)
