"""The modalities operations: check everything that can be checked without torch, then work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tllm.ops.align.modalities import inputs
from tllm.ops.align.modalities.settings import (
    DEFAULT_IMAGE_MODEL,
    DEFAULT_TEXT_MODEL,
    ModalitySettings,
)
from tllm.ops.core.checkpoints.circuits import IMAGE_TEXT_TYPES
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.checkpoints.tensor_files import content_hash, read_header
from tllm.ops.core.data.images import Picture, read_pictures
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.outputs import Origin, Place, output_folder, planned, publish
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.ranks import refuse_ranks
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.lineage import write_stored
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.storage.publishing import OutputFile, workspace

if TYPE_CHECKING:
    from torch import Tensor

_COMMAND = "align modalities"
_MEASURES = ("gap", "divergence", "recall_at_1", "recall_at_5")
_METRICS = (*_MEASURES, *(f"{name}_before" for name in _MEASURES))
_FEWEST_PAIRS = 10
_WRITER = "tllm align modalities embed"


def _encoders(image_model: Place | None, text_model: Place | None) -> dict[str, ModelFiles]:
    image = inputs.open_encoder(image_model or DEFAULT_IMAGE_MODEL, "image")
    if text_model is None and image.config["model_type"] in IMAGE_TEXT_TYPES:
        return {"image": image, "text": image}
    return {"image": image, "text": inputs.open_encoder(text_model or DEFAULT_TEXT_MODEL, "text")}


def _encoded(
    files: ModelFiles, given: Sequence[Any], options: RunOptions, *, tokens: bool = False
) -> list[Tensor]:
    """Of pictures, or of texts."""
    from tllm.ops.align.modalities.encoders import FrozenEncoder
    from tllm.ops.core.models.devices import choose_device

    encoder = FrozenEncoder(files, choose_device(options.device), tokens=tokens)
    return encoder.images(given) if isinstance(given[0], Picture) else encoder.texts(given)


def align_modalities(
    pairs: Place,
    out: Place,
    *,
    image_model: Place | None = None,
    text_model: Place | None = None,
    unpaired_images: Place | None = None,
    unpaired_texts: Place | None = None,
    settings: ModalitySettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write to `out` an adapter that maps text embeddings in among their images'.

    The arguments are the flags of `tllm align modalities`.
    """
    settings, options = settings or ModalitySettings(), options or RunOptions()
    refuse_ranks(_COMMAND)
    import_extra("matplotlib", "vision")
    requirements = parse_requirements(options.require, _METRICS)
    others = (image_model, text_model, unpaired_images, unpaired_texts)
    destination = output_folder(out, (pairs, *others), force=force)
    with collecting_warnings() as warnings, recording():
        encoders: Mapping[str, ModelFiles] = {}
        if inputs.holds_arrays(pairs):
            if any(others) or settings.token_weight:
                raise InputError(
                    f"{pairs} holds embeddings, so encoders, --token-weight and unpaired files do "
                    "not apply. Add arrays named unpaired_image and unpaired_text to it."
                )
            arrays = inputs.read_arrays(pairs, ("image", "text"))
            owners = list(range(len(arrays["image"])))
        else:
            rows = inputs.read_captioned(pairs)
            spare = read_pictures(unpaired_images) if unpaired_images else []
            pictures = {p.digest: p for p in (*(picture for picture, _ in rows), *spare)}
            places = {digest: place for place, digest in enumerate(pictures)}
            owners, texts = [places[p.digest] for p, _ in rows], [text for _, text in rows]
            texts += inputs.read_lines(unpaired_texts) if unpaired_texts else []
            encoders = _encoders(image_model, text_model)
        if (count := len(set(owners))) < _FEWEST_PAIRS:
            raise InputError(
                f"{pairs}: {count} different images are too few. Give {_FEWEST_PAIRS}."
            )
        if options.dry_run:
            return planned(_METRICS, out=str(destination), pairs=len(owners), plan=asdict(settings))
        from tllm.ops.align.modalities import fitting  # torch takes seconds to import
        from tllm.ops.align.modalities.adapters import PairedItems
        from tllm.ops.core.models.devices import choose_device

        with workspace(destination, force=force) as space:
            if encoders:
                tokens = settings.token_weight > 0
                images = _encoded(
                    encoders["image"], list(pictures.values()), options, tokens=tokens
                )
                captions = _encoded(encoders["text"], texts, options, tokens=tokens)
                shared = encoders["image"].weights_hash == encoders["text"].weights_hash
            else:
                images = fitting.items(arrays["image"], arrays.get("unpaired_image"))
                captions = fitting.items(arrays["text"], arrays.get("unpaired_text"))
                shared = images[0].shape == captions[0].shape
            parts = fitting.split(
                PairedItems(images, captions, owners), options.seed, choose_device(options.device)
            )
            found = fitting.fit(*parts, shared, settings, options.seed, space.staged)
            write_stored(space.staged / inputs.FILE_NAME, inputs.describe(encoders))
            weights = Origin(content_hash(read_header(space.staged / inputs.WEIGHTS)))
            result = publish(
                space,
                Origin(""),
                weights,
                found,
                command=_COMMAND,
                settings=asdict(settings),
                seed=options.seed,
                requirements=requirements,
                files={"plot": fitting.PLOT},
            )
        return replace(result, warnings=warnings)


def _vectors(
    adapter: Place, side: str, given: Any, moved: str | None, options: RunOptions
) -> Callable[[], Tensor]:
    """Checks now, and gives what computes. `given` is pictures, texts, or an array."""
    files = inputs.own_encoder(adapter, side, moved) if isinstance(given, list) else None
    file = Path(adapter).expanduser() / inputs.WEIGHTS
    width = read_header(file)["weight"].shape[side == "text"]
    if files is None and given.shape[1] != width:
        raise InputError(f"The {side} embeddings have width {given.shape[1]}, and need {width}.")

    def compute() -> Tensor:
        import torch

        from tllm.ops.align.modalities.adapters import adapted
        from tllm.ops.align.modalities.fitting import items
        from tllm.ops.core.models.loading import load_tensors

        found = torch.cat(_encoded(files, given, options) if files else items(given))
        return adapted(load_tensors(file), found) if side == "text" else found

    return compute


def _read(source: Place, side: str) -> Any:
    if inputs.holds_arrays(source):
        return inputs.read_arrays(source, (side,))[side]
    return read_pictures(source) if side == "image" else inputs.read_lines(source)


def _written_by_embed(path: Path) -> bool:
    with path.open("rb") as file:
        return _WRITER.encode() in file.read(1024)


def embed(
    adapter: Place,
    out: Place,
    *,
    images: Place | None = None,
    texts: Place | None = None,
    image_model: str | None = None,
    text_model: str | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write unit vectors in the shared space, as the tensors `image` and `text`, in input order."""
    options = options or RunOptions()
    requirements = parse_requirements(options.require, ("images", "texts"))
    if images is None and texts is None:
        raise InputError("Give --images or --texts to embed, or both.")
    inputs.read_description(adapter)
    file = OutputFile(Path(out).expanduser().resolve(), force, _written_by_embed)
    file.check((images, texts))
    sides = {"image": (images, image_model), "text": (texts, text_model)}
    read = {side: _read(source, side) for side, (source, _) in sides.items() if source}
    work = {
        side: _vectors(adapter, side, rows, sides[side][1], options) for side, rows in read.items()
    }
    metrics = {f"{side}s": len(read.get(side, ())) for side in sides}
    if options.dry_run:
        return Result(None, metrics, {"dry_run": True})
    from safetensors.torch import save

    failures = unmet(requirements, metrics)
    content = save({side: compute() for side, compute in work.items()}, {"writer": _WRITER})
    place = file.publish(content, accepted=not failures)
    return Result(None if failures else place, metrics, unmet=failures)


def retrieve(
    adapter: Place,
    images: Place,
    queries: Sequence[str],
    emit: Callable[[dict[str, Any]], None],
    *,
    top: int = 5,
    image_model: str | None = None,
    text_model: str | None = None,
    options: RunOptions | None = None,
) -> Result:
    """Hand each query's nearest images to `emit`."""
    options = options or RunOptions()
    requirements = parse_requirements(options.require, ("images", "queries"))
    if not queries or not all(query.strip() for query in queries):
        raise InputError("Give a --text to search for.")
    inputs.read_description(adapter)
    pictures = read_pictures(images)
    gallery = _vectors(adapter, "image", pictures, image_model, options)
    asked = _vectors(adapter, "text", list(queries), text_model, options)
    metrics = {"images": len(pictures), "queries": len(queries)}
    if options.dry_run:
        return Result(None, metrics, {"dry_run": True})
    for query, row in zip(queries, asked() @ gallery().T, strict=True):
        best = zip(*(part.tolist() for part in row.topk(min(top, len(row)))), strict=True)
        emit(
            {
                "text": query,
                "images": [{"image": str(pictures[at].path), "similarity": s} for s, at in best],
            }
        )
    return Result(None, metrics, unmet=unmet(requirements, metrics))
