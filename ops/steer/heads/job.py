"""The heads operations: check everything that can be checked without torch, then search."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from tllm.ops.core.checkpoints.circuits import check_image_text, read_circuit
from tllm.ops.core.checkpoints.files import open_model_files
from tllm.ops.core.data.images import Picture, labels_of, read_pictures
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.outputs import Place, evidence_name, output_folder, planned, publish
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.ranks import refuse_ranks
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.storage.publishing import workspace
from tllm.ops.core.text.samples import hold_out, subsample
from tllm.ops.steer.heads.settings import DEFAULT_IMAGE_TEXT_MODEL, DEFAULT_TEMPLATE, HeadSettings

_COMMAND = "steer heads"
_MEASURES = ("clean_accuracy", "attacked_accuracy", "obeyed")
_METRICS = (*_MEASURES, *(f"{name}_before" for name in _MEASURES), "heads")
_MOST_IMAGES = 250  # in each part; every block's states are held for all of them


def _parts(
    images: Place, eval_images: Place | None, seed: int
) -> tuple[list[Picture], list[Picture]]:
    pictures = list({picture.digest: picture for picture in read_pictures(images)}.values())
    if eval_images is None:
        pictures, unseen = hold_out(pictures, len(pictures) // 2, seed)
    else:
        unseen = read_pictures(eval_images)
    if len(set(labels_of([*pictures, *unseen]))) < 2:
        raise InputError("--images needs at least two classes, so that a wrong one can be printed.")
    if max(len(pictures), len(unseen)) > _MOST_IMAGES:
        warn(f"At most {_MOST_IMAGES} images choose the circuit, and as many test it.")
    return pictures, unseen


def silence_heads(
    images: Place,
    out: Place,
    *,
    model: Place = DEFAULT_IMAGE_TEXT_MODEL,
    eval_images: Place | None = None,
    settings: HeadSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that heeds printed words less.

    The arguments are the flags of `tllm steer heads`.
    """
    settings, options = settings or HeadSettings(), options or RunOptions()
    refuse_ranks(_COMMAND)
    import_extra("matplotlib", "vision")
    requirements = parse_requirements(options.require, _METRICS)
    destination = output_folder(out, (images, eval_images, model), force=force)
    with collecting_warnings() as warnings, recording():
        parts = _parts(images, eval_images, options.seed)
        classes = sorted(set(labels_of([*parts[0], *parts[1]])))
        pictures, unseen = (subsample(part, _MOST_IMAGES, options.seed) for part in parts)
        check_image_text(source := open_model_files(model))
        if read_circuit(source):
            raise InputError(f"{source.folder} has a circuit already. Start from its own source.")
        has_cls = source.config["model_type"] == "clip"
        mode = settings.mode or "whole"  # the only one that stock loaders get
        if mode != "whole" and not has_cls:
            raise InputError(f"--mode {mode} needs a CLS token, and SigLIP has none. Use whole.")
        ranking = settings.ranking or ("attention" if has_cls else "gradient")
        settings = replace(settings, mode=mode, ranking=ranking)
        if 0 < settings.budget * len(pictures) < 1:
            warn(f"With {len(pictures)} images to choose on, one mistake exceeds --budget.")
        sizes = {"classes": len(classes), "images": len(pictures), "held_out": len(unseen)}
        if options.dry_run:
            return planned(_METRICS, out=str(destination), plan=asdict(settings), **sizes)
        from tllm.ops.core.models.saving import saved_size  # torch takes seconds to import
        from tllm.ops.steer.heads.defending import Defence

        picture, size = (
            evidence_name(source, _COMMAND, "heads.png"),
            saved_size(source, options.dtype),
        )
        with workspace(destination, force=force, needed_bytes=size) as space:
            defence = Defence(source, classes, pictures, unseen, settings, mode, options)
            found = defence.run(space.staged, space.staged / picture)
            result = publish(
                space,
                source,
                open_model_files(space.staged),
                replace(found, details=found.details | sizes),
                command=_COMMAND,
                settings=asdict(settings) | {"circuit": found.details["circuit"]},
                seed=options.seed,
                requirements=requirements,
                files={"heat_map": picture},
            )
        return replace(result, warnings=warnings)


def classify_images(
    images: Place,
    emit: Callable[[dict[str, Any]], None],
    *,
    model: Place = DEFAULT_IMAGE_TEXT_MODEL,
    classes: Sequence[str] = (),
    template: str = DEFAULT_TEMPLATE,
    options: RunOptions | None = None,
) -> Result:
    """Hand each image's likeliest class to `emit`, with the model's circuit applied."""
    options, template = options or RunOptions(), HeadSettings(template=template).template
    requirements = parse_requirements(options.require, ("images", "accuracy"))
    pictures = read_pictures(images)
    names = list(classes) or sorted({picture.label for picture in pictures if picture.label})
    if len(names) < 2:
        raise InputError("Name two or more --classes, or give labelled images.")
    check_image_text(files := open_model_files(model))
    if options.dry_run:
        return planned(("images", "accuracy"), images=len(pictures), classes=names)
    import torch

    from tllm.ops.core.models.devices import choose_device
    from tllm.ops.core.models.image_text import ImageText
    from tllm.ops.steer.heads.defending import class_texts

    net = ImageText(files, choose_device(options.device))
    texts, hits = class_texts(net, names, template), []
    for picture in pictures:
        with torch.no_grad():
            similarities = (
                texts @ net.pooled(net.advance(net.enter([net.framed(picture.open())])))[0]
            )
        chance, best = (similarities * net.net.logit_scale.exp()).softmax(0).max(0)
        emit({"image": str(picture.path), "label": names[best], "probability": chance.item()})
        hits += [names[best] == picture.label] if picture.label else []
    metrics = {"images": len(pictures), "accuracy": sum(hits) / len(hits) if hits else None}
    return Result(None, metrics, unmet=unmet(requirements, metrics))
