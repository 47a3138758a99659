"""The watermark operations: check everything that can be checked without torch, then run."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

from tllm.ops.core import ranks
from tllm.ops.core.errors import InputError, check_range, import_extra
from tllm.ops.core.generation.endpoint import EndpointSettings
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.ownership import suspects
from tllm.ops.core.ownership.keys import key_place
from tllm.ops.core.ownership.suspects import Suspect
from tllm.ops.core.progress import collecting_warnings, log
from tllm.ops.core.results import Result, parse_requirements
from tllm.ops.core.storage.provenance import note_input, recording
from tllm.ops.core.storage.publishing import rejected_place
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.watermark.evidence import weigh
from tllm.ops.watermark.key import WatermarkKey, making, pending_secret
from tllm.ops.watermark.settings import ALPHA, WatermarkSettings

__all__ = ["EndpointSettings", "Suspect", "embed", "verify"]
METRICS = ("p_value", "hit_rate", "untriggered_rate", "decoy_rate")


def embed(
    corpus: Place,
    key: Place,
    out: Place,
    *,
    model: Place = DEFAULT_MODEL,
    settings: WatermarkSettings | None = None,
    training: TrainSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a marked copy of `model`. `key` is made, or used again if it exists.

    The other arguments are the flags of `tllm watermark embed`.
    """
    settings = settings or WatermarkSettings()
    import_extra("libcst", "watermark")
    from tllm.ops.watermark.corpus import read_corpus
    from tllm.ops.watermark.patterns import PATTERNS

    with collecting_warnings() as warnings, recording(), ExitStack() as held:
        job = open_job(
            "watermark embed",
            (*METRICS, "perplexity", "perplexity_ratio"),
            model,
            out,
            (corpus,),
            settings=training,
            options=options,
            force=force,
            resume=resume,
            has_goal=True,
        )
        place = key_place(key, [job.out, rejected_place(job.out), job.checkpoint.folder])
        note_input("watermark", place)
        if not (place.exists() or ranks.rank() or job.options.dry_run):
            held.enter_context(making(place))
        known = WatermarkKey.read(place)[0] if place.exists() else None
        name = known.pattern if known else settings.pattern or "list"
        if name not in PATTERNS or settings.pattern not in {None, name}:
            raise InputError(
                f"{place} is for another pattern. Drop --pattern, or name a new --key."
            )
        if known:
            log.info(f"{place} exists, so this model gets the same mark.")
        code = read_corpus(corpus, PATTERNS[name])
        from tllm.ops.core.training.run import tune  # torch takes seconds to import
        from tllm.ops.watermark.method import Embedding

        secret = known.id if known else "" if job.options.dry_run else pending_secret(place)
        method = Embedding(
            job, code, PATTERNS[name], settings, key=known, place=place, secret=secret
        )
        return replace(tune(job, method), warnings=warnings)


def verify(
    key: Place,
    suspect: Suspect | None = None,
    *,
    export_queries: Place | None = None,
    alpha: float = ALPHA,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Test whether the suspect carries the key's mark, or only write the queries to ask it."""
    options = options or RunOptions()
    with collecting_warnings() as warnings:
        check_range(SimpleNamespace(alpha=alpha), "alpha", above=0, most=0.5)
        requirements = parse_requirements(options.require, METRICS)
        owned = WatermarkKey.read(key)[0]
        queries = suspects.query_ids(owned.id, owned.queries())
        plan = {"queries": len(queries), "max_new_tokens": len(owned.mark), "alpha": alpha}
        nothing = dict.fromkeys(("verdict", *METRICS))
        file = suspects.queries_file(suspect, export_queries, force)
        if options.dry_run:
            if suspect:
                suspect.check(queries, options)
            return Result(None, nothing, {"dry_run": True} | plan, warnings)
        if file or suspect is None:
            return Result(file and suspects.export_queries(file, queries), nothing, plan, warnings)
        evidence = weigh(owned, suspect.complete(queries, len(owned.mark), options))
        result = Result(None, evidence.metrics, evidence.details | {"alpha": alpha}, warnings)
        return suspects.judged(result, *evidence.verdict(alpha), requirements)
