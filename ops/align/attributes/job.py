"""The attributes operations: check everything that can be checked without torch, then work."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tllm.ops.align.attributes import rows as data_rows
from tllm.ops.align.attributes.rows import FILE_NAME, FORMAT_VERSION, WEIGHTS, AttributeManifest
from tllm.ops.align.attributes.settings import DEFAULT_VISION_MODEL, AttributeSettings
from tllm.ops.core.checkpoints.files import base_reference, open_model_files, open_named_files
from tllm.ops.core.checkpoints.tensor_files import content_hash, read_header
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.outputs import Origin, Place, output_folder, planned, publish
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.ranks import refuse_ranks
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.lineage import read_stored
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.storage.publishing import workspace
from tllm.ops.core.text.samples import hold_out

_COMMAND = "align attributes"
_MEASURES = ("accuracy", "balanced_accuracy")
_METRICS = (*_MEASURES, *(f"{name}_before" for name in _MEASURES), "loss", "steps")
_MOST_HELD_OUT = 300


def teach_attributes(
    data: Place,
    out: Place,
    *,
    model: Place = DEFAULT_VISION_MODEL,
    attributes: Place | None = None,
    eval_data: Place | None = None,
    settings: AttributeSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a bundle with which `model` names an image's attribute before it answers.

    The arguments are the flags of `tllm align attributes`.
    """
    settings, options = settings or AttributeSettings(), options or RunOptions()
    refuse_ranks(_COMMAND)
    import_extra("matplotlib", "vision")
    requirements = parse_requirements(options.require, _METRICS)
    destination = output_folder(out, (data, attributes, eval_data, model), force=force)
    with collecting_warnings() as warnings, recording():
        taught = data_rows.read_rows(data)
        unseen = data_rows.read_rows(eval_data) if eval_data else []
        listed = data_rows.read_attributes(attributes, taught, unseen)
        question = data_rows.commonest_question(taught)
        if not unseen:  # by image, since one may have several questions
            images = list(dict.fromkeys(row.picture.digest for row in taught))
            held = set(hold_out(images, min(len(images) // 5, _MOST_HELD_OUT), options.seed)[1])
            taught, unseen = (
                [r for r in taught if (r.picture.digest in held) == x] for x in (0, 1)
            )
            if not unseen:
                raise InputError("Fewer than 5 images leave none to test on. Give --eval-data.")
        base = open_model_files(model)
        description = AttributeManifest(
            tile=data_rows.choose_tile(base, settings.tile),
            base=base_reference(base),
            base_weights=base.weights_hash,
            attributes=listed,
            method=settings.method,
            lora_rank=settings.lora_rank,
            question=question,
        )
        if options.dry_run:
            sizes = {"examples": len(taught), "held_out": len(unseen), "attributes": len(listed)}
            return planned(_METRICS, out=str(destination), plan=asdict(settings), **sizes)
        from tllm.ops.align.attributes.teaching import PLOT, teach  # torch takes seconds to import

        with workspace(destination, force=force) as space:
            found = teach(base, description, taught, unseen, settings, options, space, resume)
            result = publish(
                space,
                Origin(base.weights_hash),
                Origin(content_hash(read_header(space.staged / WEIGHTS))),
                replace(found, metrics=dict.fromkeys(_METRICS) | found.metrics),
                command=_COMMAND,
                settings=asdict(settings),
                seed=options.seed,
                requirements=requirements,
                files={"plot": PLOT},
            )
        return replace(result, warnings=warnings)


def predict_attributes(
    model: Place,
    images: Place,
    emit: Callable[[dict[str, Any]], None],
    *,
    question: str | None = None,
    max_new_tokens: int = 32,
    options: RunOptions | None = None,
) -> Result:
    """Hand to `emit` each image's attribute, its probability and an answer, from bundle `model`."""
    options, folder = options or RunOptions(), Path(model).expanduser()
    requirements = parse_requirements(options.require, ("images", "accuracy"))
    if not (folder / FILE_NAME).is_file():
        raise InputError(f"{model} is not a bundle from `tllm {_COMMAND}`.")
    described = read_stored(folder / FILE_NAME, AttributeManifest, FORMAT_VERSION)
    rows = [replace(r, question=r.question or question) for r in data_rows.read_rows(images)]
    base = open_named_files(folder, described.base, described.base_weights, options.base, "--base")
    if options.dry_run:
        return planned(("images", "accuracy"), images=len(rows))
    from tllm.ops.align.attributes.teaching import open_tagger

    tagger, seen = open_tagger(base, described, rows, options, folder)
    names, hits = [attribute.name for attribute in described.attributes], []
    for part in tagger.parts(seen):
        chances = tagger.logits(part).softmax(1)
        numbers = chances.argmax(1).tolist()
        answers = tagger.answers(part, numbers, max_new_tokens)
        for one, number, own, answer in zip(part, numbers, chances.tolist(), answers, strict=True):
            emit(
                {
                    "image": str(one.row.picture.path),
                    "question": one.row.question or described.question,
                    "attribute": names[number],
                    "probability": own[number],
                    "answer": answer,
                    "probabilities": dict(zip(names, own, strict=True)),
                }
            )
            hits += [names[number] == one.row.attribute] if one.row.attribute else []
    metrics = {"images": len(rows), "accuracy": sum(hits) / len(hits) if hits else None}
    return Result(None, metrics, unmet=unmet(requirements, metrics))
