"""The fingerprint operations: check everything that can be checked without torch, then run."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from tllm.ops.core.checkpoints.files import find_model
from tllm.ops.core.data.records import read_texts
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.memory import Footprint, estimate
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import publish_file
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.ownership import suspects
from tllm.ops.core.ownership.doubts import Doubts
from tllm.ops.core.ownership.keys import Arrays, key_place
from tllm.ops.core.ownership.suspects import Alpha, Suspect
from tllm.ops.core.progress import log, warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Flag, MainModel, Place
from tllm.ops.core.storage.publishing import OutputFile, replace_file
from tllm.ops.fingerprint.bases import find_base, is_overlay, with_known_base
from tllm.ops.fingerprint.key import ANSWER_TOKENS, UNCHECKED, Access, FingerprintKey, models_needed
from tllm.ops.fingerprint.settings import ALPHA, FingerprintSettings
from tllm.ops.fingerprint.subjects import (
    ModelSource,
    check_independent,
    open_all,
    open_subject,
    split,
)

_CREATED = (
    "score",
    "answers_score",
    "positives",
    "negatives",
    "calibration_models",
    "smallest_p_value",
)
_VERIFIED = ("p_value", "score")


def _warn_if_short(calibrating: int, base: str | None) -> None:
    if (short := models_needed(ALPHA) - calibrating) > 0:
        wanted = f"fine-tune(s) of {base}, as yours is one" if base else "independent model(s)"
        warn(
            f"Verdicts at --alpha {ALPHA} need {short} more {wanted}. Until then this key gives a "
            "score, and says inconclusive. `tllm fingerprint weights` needs no other models."
        )


@operation("fingerprint create", _CREATED)
def create(
    key: Place,
    independent: Annotated[Sequence[Place], Flag("MODEL")],
    *,
    model: MainModel = DEFAULT_MODEL,
    copies: Annotated[Sequence[Place], Flag("MODEL", name="copy")] = (),
    corpus: DataFile | None = None,
    from_scratch: bool = False,
    settings: FingerprintSettings = FingerprintSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write a secret `key` that recognises `model`.

    Args:
        key: The secret key. Keep it apart from the model.
        independent: Someone else's model, or a folder of them. For a fine-tune, give other
            fine-tunes of its base.
        copies: A snapshot or known copy of your model.
        corpus: Text whose words make the strings.
        from_scratch: Whatever your model came from is yours too, and nobody else has it.
        force: Replace a fingerprint key.
    """
    file = OutputFile(key_place(key), force, FingerprintKey.is_one, "--key")
    file.check()
    if not independent:
        raise InputError("Give at least one --independent model, unrelated to yours.")
    texts = [] if corpus is None else read_texts(corpus)
    protected = open_subject(model, options.base if is_overlay(find_model(model)) else None)
    others = open_all(independent)
    known = [other.files for other in others]
    base = find_base(protected.files, options.base, known, from_scratch=from_scratch)
    own = [*protected.snapshots, *open_all(copies)]
    key_place(key, [subject.folder for subject in (protected, *own, *others)])
    for subject in (*own, *others, *(s for other in others for s in other.snapshots)):
        subject.check_like(protected.kind, protected.labels)
    check_independent(protected, others)
    if (settings.fit or 0) > len(others):
        raise InputError(
            f"--fit {settings.fit} is more than the {len(others)} independent model(s)."
        )
    fitting = others[: settings.fit] if settings.fit else split(others, options.seed)[0]
    details: dict[str, object] = {
        "kind": protected.kind,
        "queries_by": "gradient descent" if protected.kind == "image-classifier" else "selection",
        "fitted_on": [subject.name for subject in fitting],
        "base": base and base.name,
    }
    if settings.method == "distance":
        details["queries_by"] = "chance"
    if options.dry_run:
        _warn_if_short(len(others) - len(fitting), base.name if base else None)
        varies = settings.snapshots and settings.method != "distance"
        return planned(**details, **_memory([protected, *others], options, varies=varies))
    from tllm.ops.fingerprint.creating import create_key  # torch is slow to import
    from tllm.ops.fingerprint.peers import arrange

    models = arrange(
        protected, own, others, base=base, fit=settings.fit, corpus=texts, options=options
    )
    made = create_key(models, texts, settings, options)
    if unlike := [model.name for model in models.unlike]:
        warn(
            f"{len(unlike)} model(s), such as {unlike[0]}, do not behave like peers of "
            "yours, and were left out of the calibration. Give models of like size and training."
        )
    _warn_if_short(len(models.calibrating), models.base)
    names = (model.name for model in models.calibrating)
    scores = dict(zip(names, made.key.calibration["scores"], strict=True))
    if high := [name for name, score in scores.items() if score >= made.metrics["score"]]:
        warn(f"{high[0]} scores as high as your model. Is it truly independent?")
    metrics = made.metrics | {
        "calibration_models": len(scores),
        "smallest_p_value": 1 / (len(scores) + 1),
    }
    details |= {
        "fitted_on": [subject.name for subject in models.fitting],
        "base": models.base,
        "left_out": unlike,
        "key_id": made.key.id,
        "highest_independent_score": max(scores.values(), default=None),
    }
    return publish_file(file, made.key.encode(made.arrays), metrics, details, private=True)


def _memory(
    subjects: Sequence[ModelSource], options: RunOptions, *, varies: bool = False
) -> dict[str, object]:
    """A variant is a copy that Adam tunes, beside the model and a snapshot or two."""
    exact = options.replace(dtype="float32")
    models = [Footprint(s.checkpoint, exact) for s in subjects if s.checkpoint]
    peaks = [model.reading() + 5 * varies * model.weights for model in models]
    return {"estimate": estimate(*peaks)} if peaks else {}


def _export(path: Path, queries: Mapping[str, str], arrays: Arrays) -> Path:
    if "images" not in arrays:
        return suspects.export_queries(path, queries)
    pillow, folder = import_extra("PIL.Image", "vision"), Path(f"{path.stem}-images")
    for name, image in zip(queries, arrays["images"][arrays["answers.chosen"]], strict=True):
        picture = pillow.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
        picture.save(content := io.BytesIO(), "png")
        replace_file(path.parent / folder / f"{name}.png", content.getvalue(), private=True)
    return suspects.export_queries(path, {n: f"{folder}/{n}.png" for n in queries}, "image")


def _check_labels(answers: Sequence[str], key: FingerprintKey) -> None:
    if key.model_kind != "causal" and (odd := {a.strip() for a in answers} - {"", *key.names}):
        raise InputError(f"--answers: '{min(odd)[:60]}' is not one of the key's labels.")


@operation("fingerprint verify", _VERIFIED)
def verify(
    key: Place,
    suspect: Suspect | None = None,
    *,
    export_queries: Place | None = None,
    access: Access | None = None,
    alpha: Alpha = ALPHA,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Test whether the suspect comes from the key's model, or only write the queries to ask it.

    Args:
        key: The secret key. Keep it apart from the model.
        suspect: The model to test: a checkpoint, a server, or a file of its answers.
        export_queries: Only write the queries, to ask the suspect some other way.
        access: What to read. Default: a checkpoint's scores, and otherwise answers.
        alpha: The largest chance of accusing an innocent model.
        force: Replace queries that tllm exported.
    """
    owned, arrays = FingerprintKey.read(key)
    if owned.unlike is None:
        warn(UNCHECKED)
    file = suspects.queries_file(suspect, export_queries, force)
    subject = None
    if suspect and suspect.checkpoint is not None:
        subject = open_subject(suspect.checkpoint, options.base)
        subject.check_like(owned.model_kind, owned.names * (owned.model_kind != "causal"))
    elif access == "scores":
        raise InputError("--access scores needs the suspect's checkpoint. Drop the flag.")
    elif suspect and suspect.endpoint and owned.model_kind != "causal":
        raise InputError("--endpoint is for causal models. Use --export-queries and --answers.")
    access = access or ("scores" if subject else "answers")
    chosen = arrays[f"{access}.chosen"]
    prompts = [owned.prompts[at] if owned.prompts else f"image {at}" for at in chosen]
    queries = suspects.Queries(owned.id, prompts)
    details = {"key_id": owned.id, "access": access, "queries": len(queries), "alpha": alpha}
    if options.dry_run:
        if suspect and not subject:
            suspect.check_queries(queries, options)
        return planned("verdict", **details, **_memory([subject] if subject else [], options))
    if file or suspect is None:
        details["max_new_tokens"] = ANSWER_TOKENS
        nothing = dict.fromkeys(("verdict", *_VERIFIED))
        return Result(file and _export(file, queries, arrays), nothing, details)
    answers: list[str] = []
    doubts = Doubts()
    if not subject:
        answers, doubts = suspect.complete(queries, ANSWER_TOKENS, options, owned.start_tokens)
    _check_labels(answers, owned)
    from tllm.ops.fingerprint.probes import load_probe
    from tllm.ops.fingerprint.verifying import score_answers, score_probe

    if subject:
        score = score_probe(owned, arrays, load_probe(subject, owned.names, options), access)
    else:
        score = score_answers(owned, arrays, answers)
    owned = with_known_base(owned, Path(key).resolve(), *([subject.folder] if subject else []))
    calibration = owned.calibration[access]
    p_value, verdict, reason = owned.verdict(score, access, alpha)
    if verdict == "detected" and not doubts.seen:
        log.info("The p-value holds for suspects like the independent models. It is no proof.")
    details |= {
        "calibration_models": len(calibration),
        "highest_independent_score": max(calibration, default=None),
    }
    result = Result(None, {"p_value": p_value, "score": score}, details)
    return suspects.judged(result, verdict, reason, doubts)
