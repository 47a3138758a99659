"""The heads operations: check everything that can be checked without torch, then search."""

from tllm.ops.core.checkpoints.circuits import check_image_text, read_circuit
from tllm.ops.core.checkpoints.files import open_model_files
from tllm.ops.core.data.images import read_pictures
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import output_folder
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Emit, Images, ModelName, Names, Place
from tllm.ops.steer.heads.claims import IMAGES
from tllm.ops.steer.heads.images import MOST_IMAGES, divide_images
from tllm.ops.steer.heads.settings import DEFAULT_IMAGE_TEXT_MODEL, DEFAULT_TEMPLATE, HeadSettings

_MEASURES = ("clean_accuracy", "attacked_accuracy", "obeyed")
_METRICS = (*_MEASURES, *(f"{name}_before" for name in _MEASURES), "heads")


@operation("steer heads", _METRICS, records=True, one_process=True, one_device=True)
def silence_heads(
    images: Images,
    out: Place,
    *,
    model: ModelName = DEFAULT_IMAGE_TEXT_MODEL,
    eval_images: Images | None = None,
    settings: HeadSettings = HeadSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that heeds printed words less.

    Args:
        images: A folder per class, or records with image paths.
        model: A CLIP or SigLIP.
        eval_images: Images to test on. Default: half of --images.
    """
    import_extra("matplotlib", "vision")
    destination = output_folder(out, (images, eval_images, model), force=force)
    given = IMAGES.take(images)  # the claim is about the last that is taken
    held_out = None if eval_images is None else IMAGES.take(eval_images)
    parts = divide_images(given, held_out, options.seed)
    if len(parts.classes) < 2:
        raise InputError("--images needs at least two classes, so that a wrong one can be printed.")
    if parts.is_cut:
        warn(f"At most {MOST_IMAGES} images choose the circuit, and as many test it.")
    check_image_text(source := open_model_files(model))
    if read_circuit(source):
        raise InputError(f"{source.folder} has a circuit already. Start from its own source.")
    has_cls = source.config["model_type"] == "clip"
    mode = settings.mode or "whole"  # the only one that stock loaders get
    if mode != "whole" and not has_cls:
        raise InputError(f"--mode {mode} needs a CLS token, and SigLIP has none. Use whole.")
    ranking = settings.ranking or ("attention" if has_cls else "gradient")
    settings = settings.replace(mode=mode, ranking=ranking)
    if 0 < settings.budget * len(parts.chosen_on) < 1:
        warn(f"With {len(parts.chosen_on)} images to choose on, one mistake exceeds --budget.")
    from tllm.ops.steer.heads.defending import Defence  # torch takes seconds to import

    method = Defence(source, parts, settings, mode, options)
    return carry_out(method, destination, options)


@operation("steer heads classify", ("images", "accuracy"), one_device=True)
def classify_images(
    images: Images,
    emit: Emit,
    *,
    model: ModelName = DEFAULT_IMAGE_TEXT_MODEL,
    classes: Names = (),
    template: str = DEFAULT_TEMPLATE,
    options: RunOptions = RunOptions(),
) -> Result:
    """Hand each image's likeliest class to `emit`, with the model's circuit applied.

    Args:
        images: A folder per class, or records with image paths.
        model: A CLIP or SigLIP.
        classes: The classes to choose from. Default: the images' own labels.
        template: The text that stands for a class.
    """
    template = HeadSettings(template=template).template
    pictures = read_pictures(images)
    names = list(classes) or sorted({picture.label for picture in pictures if picture.label})
    if len(names) < 2:
        raise InputError("Name two or more --classes, or give labelled images.")
    check_image_text(files := open_model_files(model))
    if options.dry_run:
        return planned(images=len(pictures), classes=names)
    import torch

    from tllm.ops.core.models.devices import choose_device
    from tllm.ops.core.models.image_text import ImageText
    from tllm.ops.steer.heads.trials import class_texts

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
    return Result(None, metrics)
