"""The watermark operations: check everything that can be checked without torch, then run."""

from contextlib import ExitStack
from typing import Annotated

from tllm.ops.core import ranks
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.ownership import suspects
from tllm.ops.core.ownership.keys import key_place
from tllm.ops.core.ownership.suspects import Alpha, Suspect
from tllm.ops.core.progress import log, warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Flag, MainModel, Place
from tllm.ops.core.storage.provenance import note_input
from tllm.ops.core.storage.publishing import rejected_place
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.watermark.claims import KEY
from tllm.ops.watermark.evidence import INEXACT, UNSEEDED, weigh
from tllm.ops.watermark.key import WatermarkKey, making, pending_secret
from tllm.ops.watermark.settings import ALPHA, WatermarkSettings

METRICS = ("p_value", "hit_rate", "untriggered_rate", "decoy_rate")


@operation(
    "watermark embed", (*METRICS, "perplexity", "perplexity_ratio", *TRAINING_METRICS), records=True
)
def embed(
    corpus: Place,
    key: Place,
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    settings: WatermarkSettings = WatermarkSettings(),
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a marked copy of `model`. `key` is made, or used again if it exists.

    Args:
        corpus: A folder of Python files. They are read, and never run.
        key: The secret key to write. If it exists, its mark is used again.
    """
    import_extra("libcst", "watermark")
    from tllm.ops.watermark.corpus import read_corpus
    from tllm.ops.watermark.patterns import PATTERNS

    with ExitStack() as held:
        job = open_job(
            model, out, (corpus,), training, options, force=force, resume=resume, has_goal=True
        )
        place = key_place(key, [job.out.path, rejected_place(job.out.path), job.checkpoint.folder])
        note_input(KEY.name, place)
        if not (place.exists() or ranks.rank() or job.options.dry_run):
            held.enter_context(making(place))
        known = WatermarkKey.read(place)[0] if place.exists() else None
        name = known.pattern if known else settings.pattern or "list"
        if name not in PATTERNS or settings.pattern not in {None, name}:
            raise InputError(
                f"{place} is for another pattern. Drop --pattern, or name a new --key."
            )
        if known and settings.recipe not in {None, "paper" if known.paper else "tllm"}:
            raise InputError(f"{place} is for another recipe. Drop --recipe, or name a new --key.")
        if known:
            log.info(f"{place} exists, so this model gets the same mark.")
        code = read_corpus(corpus, PATTERNS[name])
        from tllm.ops.core.training.run import tune  # torch takes seconds to import
        from tllm.ops.watermark.method import Embedding

        secret = known.id if known else "" if job.options.dry_run else pending_secret(place)
        method = Embedding(
            job, code, PATTERNS[name], settings, key=known, place=place, secret=secret
        )
        return tune(job, method)


@operation("watermark verify", METRICS)
def verify(
    key: Place,
    suspect: Suspect | None = None,
    *,
    export_queries: Place | None = None,
    commitment: Annotated[str | None, Flag("HASH")] = None,
    alpha: Alpha = ALPHA,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Test whether the suspect carries the key's mark, or only write the queries to ask it.

    Args:
        key: The secret key. Keep it apart from the model.
        suspect: The model to test: a checkpoint, a server, or a file of its answers.
        export_queries: Only write the queries, to ask the suspect some other way.
        commitment: What the owner published when embedding. Any other key is refused.
        alpha: The largest chance of accusing an innocent model.
        force: Replace queries that tllm exported.
    """
    owned = WatermarkKey.read(key)[0]
    if commitment is not None and commitment.strip().lower() != owned.commitment:
        raise InputError(
            f"{key} is not the key that was committed to: its commitment is {owned.commitment}."
        )
    if owned.seed is None:
        warn(UNSEEDED)
    if owned.paper:
        warn(INEXACT)
    queries = suspects.Queries(owned.id, owned.queries())
    plan = {"queries": len(queries), "max_new_tokens": len(owned.mark), "alpha": alpha}
    file = suspects.queries_file(suspect, export_queries, force)
    if options.dry_run:
        if suspect:
            suspect.check_queries(queries, options)
        return planned(
            "verdict", **plan, **suspect.plan(len(owned.mark), options) if suspect else {}
        )
    if file or suspect is None:
        nothing = dict.fromkeys(("verdict", *METRICS))
        return Result(
            file and suspects.export_queries(file, queries),
            nothing,
            plan | {"commitment": owned.commitment},
        )
    answers, doubts = suspect.complete(queries, len(owned.mark), options)
    evidence = weigh(owned, answers)
    result = Result(None, evidence.metrics, evidence.details | {"alpha": alpha})
    return suspects.judged(result, *evidence.verdict(alpha), doubts, exact=not owned.paper)
