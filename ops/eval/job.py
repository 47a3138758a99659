"""The eval operation: check everything that can be checked without torch, then score."""

from typing import Annotated

from tllm.ops.core.checkpoints.files import with_lineage
from tllm.ops.core.checkpoints.gguf_files import open_to_read, refuse_second_rounding
from tllm.ops.core.data.records import read_texts
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import log
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, DataFile, Flag, MainModel, ModelName, Place
from tllm.ops.core.text.samples import read_samples, read_sft_samples, subsample
from tllm.ops.edit.facts.records import read_facts
from tllm.ops.edit.history import earlier_facts
from tllm.ops.eval.choices import read_questions
from tllm.ops.eval.inputs import METRICS, SETS, EvalJob
from tllm.ops.eval.settings import EvalSettings


@operation("eval", METRICS)
def evaluate(
    model: MainModel = DEFAULT_MODEL,
    *,
    text: DataFile | None = None,
    facts: Data | None = None,
    choices: Data | None = None,
    forget: Data | None = None,
    retain: Data | None = None,
    holdout: Data | None = None,
    real_authors: Data | None = None,
    world_facts: Data | None = None,
    reference: ModelName | None = None,
    lineage: Annotated[Place | None, Flag("DIR")] = None,
    settings: EvalSettings = EvalSettings(),
    options: RunOptions = RunOptions(),
) -> Result:
    """Score `model` on whatever is given.

    Args:
        model: A hub name, a GGUF file, or a model, adapter or patch folder.
        text: Running text, for perplexity.
        facts: Facts that the model should state.
        choices: Rows with question, choices and answer.
        forget: What the model should have forgotten.
        retain: What it should have kept.
        holdout: Like the forget set, but never seen: for membership inference.
        real_authors: TOFU's questions on real authors.
        world_facts: TOFU's general-knowledge questions.
        reference: A model that never saw the forget set, to compare.
        lineage: With no data, score the facts that were edited into this folder's model.
    """
    checks = {name: getattr(settings, name) is True for name in ("relearn", "quantize", "reword")}
    if isinstance(settings.quantize, str):
        import_extra("gguf", "gguf")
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
    checkpoint = with_lineage(open_to_read(model, options.base), lineage)
    if settings.quantize:
        refuse_second_rounding(checkpoint)
    if settings.relearn and checkpoint.kind == "gguf":
        raise InputError("--relearn trains, so it needs the folder that the GGUF file came from.")
    if not (documents or stated or questions or any(sets.values())):
        stated = earlier_facts(checkpoint, [])
        if not stated:
            flags = "--lineage, " * (checkpoint.kind == "gguf") + "--text, --facts, --choices"
            raise InputError(f"Nothing to score. Give {flags} or --forget.")
        log.info("Scoring the facts that were edited into this model.")
    job = EvalJob(
        checkpoint=checkpoint,
        reference=None if reference is None else open_to_read(reference),
        text=documents,
        facts=subsample(stated, settings.limit),
        questions=subsample(questions, settings.limit),
        sets=sets,
        settings=settings,
        options=options,
    )
    from tllm.ops.eval.scoring import score  # torch takes seconds to import

    return score(job)
