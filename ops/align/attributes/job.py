"""The attributes operations: check everything that can be checked without torch, then work."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Annotated

from pydantic import PositiveInt

from tllm.ops.align.attributes import rows as data_rows
from tllm.ops.align.attributes.rows import FILE_NAME, FORMAT_VERSION, AttributeManifest
from tllm.ops.align.attributes.settings import DEFAULT_VISION_MODEL, AttributeSettings
from tllm.ops.core.checkpoints.files import base_reference, open_model_files, open_named_files
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import output_folder
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Emit, Flag, Images, ModelName, Place
from tllm.ops.core.storage.lineage import read_stored
from tllm.ops.core.text.samples import hold_out

_MEASURES = ("accuracy", "balanced_accuracy")
_ANSWERS = ("answer_accuracy", "answer_f1")
_METRICS = (*_MEASURES, *(f"{name}_before" for name in _MEASURES), *_ANSWERS, "loss", "steps")
_MOST_HELD_OUT = 300


@operation("align attributes", _METRICS, records=True, one_process=True, one_device=True)
def teach_attributes(
    data: DataFile,
    out: Place,
    *,
    model: ModelName = DEFAULT_VISION_MODEL,
    attributes: DataFile | None = None,
    eval_data: DataFile | None = None,
    settings: AttributeSettings = AttributeSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a bundle with which `model` names an image's attributes, then answers.

    Args:
        data: Rows with image and attribute or attributes; or a folder for each attribute.
        model: A SmolVLM or an Idefics3.
        attributes: Rows with attribute and keyword. Default: from --data.
        eval_data: Rows to test on. Default: a fifth of --data.
    """
    import_extra("matplotlib", "vision")
    destination = output_folder(
        out, (data, attributes, eval_data, model), force=force, resume=resume
    )
    taught = data_rows.read_rows(data)
    unseen = data_rows.read_rows(eval_data) if eval_data else []
    listed = data_rows.read_attributes(attributes, taught, unseen)
    question = data_rows.commonest_question(taught)
    if not unseen:  # by image, since one may have several questions
        images = list(dict.fromkeys(row.picture.digest for row in taught))
        held = set(hold_out(images, min(len(images) // 5, _MOST_HELD_OUT), options.seed)[1])
        taught, unseen = ([r for r in taught if (r.picture.digest in held) == x] for x in (0, 1))
        if not unseen:
            raise InputError("Fewer than 5 images leave none to test on. Give --eval-data.")
    base, counts = open_model_files(model), [len(row.attributes) for row in taught]
    description = AttributeManifest(
        tile=data_rows.choose_tile(base, settings.tile),
        base=base_reference(base),
        base_weights=base.weights_hash,
        attributes=listed,
        method=settings.method,
        lora_rank=settings.lora_rank,
        question=question,
        per_row=(min(counts), max(counts)),
        refit=settings.refit,
        tune_vision=settings.tune_vision,
    )
    from tllm.ops.align.attributes.teaching import AttributeTuning  # torch is slow to import

    method = AttributeTuning(base, description, taught, unseen, settings, options, resume)
    return carry_out(method, destination, options)


@operation("align attributes predict", ("images", "accuracy"), one_device=True)
def predict_attributes(
    model: Annotated[ModelName, Flag("BUNDLE")],
    images: Images,
    emit: Emit,
    *,
    question: str | None = None,
    max_new_tokens: PositiveInt = 32,
    options: RunOptions = RunOptions(),
) -> Result:
    """Hand to `emit` each image's attribute, its probability and an answer, from bundle `model`.

    Args:
        model: From `align attributes`.
        images: A folder per class, or records with image paths.
        question: For rows with none. Default: the commonest in training.
        max_new_tokens: The longest answer.
    """
    options, folder = options or RunOptions(), Path(model).expanduser()
    if not (folder / FILE_NAME).is_file():
        raise InputError(f"{model} is not a bundle from `tllm align attributes`.")
    described = read_stored(folder / FILE_NAME, AttributeManifest, FORMAT_VERSION)
    rows = [replace(r, question=r.question or question) for r in data_rows.read_rows(images)]
    base = open_named_files(folder, described.base, described.base_weights, options.base, "--base")
    if options.dry_run:
        return planned(images=len(rows), estimate=to_read([base], options))
    from tllm.ops.align.attributes.teaching import open_tagger

    tagger, seen = open_tagger(base, described, rows, options, folder)
    names, hits = [attribute.name for attribute in described.attributes], []
    for part in tagger.parts(seen):
        guesses = tagger.guess(part)
        answers = tagger.answers(part, guesses.chosen, max_new_tokens)
        found = zip(part, guesses.chosen.tolist(), guesses.chances.tolist(), answers, strict=True)
        for one, marks, own, answer in found:
            chances, chosen = dict(zip(names, own, strict=True)), list(compress(names, marks))
            best = max(chosen, key=chances.__getitem__)
            emit(
                {
                    "image": str(one.row.picture.path),
                    "question": one.row.question or described.question,
                    "attribute": best,
                    "probability": chances[best],
                    **({"attributes": chosen} if described.several else {}),
                    "answer": answer,
                    "probabilities": chances,
                }
            )
            hits += [set(chosen) == set(one.row.attributes)] if one.row.attributes else []
    metrics = {"images": len(rows), "accuracy": sum(hits) / len(hits) if hits else None}
    return Result(None, metrics)
