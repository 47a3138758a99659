"""The modalities operations: check everything that can be checked without torch, then work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PositiveInt

from tllm.ops.align.modalities import inputs
from tllm.ops.align.modalities.settings import (
    DEFAULT_IMAGE_MODEL,
    DEFAULT_TEXT_MODEL,
    ModalitySettings,
)
from tllm.ops.core.checkpoints.circuits import IMAGE_TEXT_TYPES
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.checkpoints.tensor_files import read_header
from tllm.ops.core.data.images import Picture, read_pictures
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.lifecycle.outputs import output_file, output_folder, publish_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Emit, Flag, Images, ModelName, Place

if TYPE_CHECKING:
    from torch import Tensor

_MEASURES = ("gap", "divergence", "recall_at_1", "recall_at_5")
_METRICS = (*_MEASURES, *(f"{name}_before" for name in _MEASURES))
_FEWEST_PAIRS = 10
_Moved = Annotated[str | None, Flag("MODEL")]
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


@operation("align modalities", _METRICS, records=True, one_process=True, one_device=True)
def align_modalities(
    pairs: DataFile,
    out: Place,
    *,
    image_model: ModelName | None = None,
    text_model: ModelName | None = None,
    unpaired_images: Images | None = None,
    unpaired_texts: DataFile | None = None,
    settings: ModalitySettings = ModalitySettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to `out` an adapter that maps text embeddings in among their images'.

    Args:
        pairs: Rows with image and text; or such arrays, .npz or .safetensors.
        image_model: The image encoder. Default: DINOv2-small.
        text_model: The text encoder. Default: a CLIP's or SigLIP's own, or MiniLM.
        unpaired_images: Images with no caption.
        unpaired_texts: Records with `text`, or a .txt with one on each line.
    """
    import_extra("matplotlib", "vision")
    others = (image_model, text_model, unpaired_images, unpaired_texts)
    destination = output_folder(out, (pairs, *others), force=force)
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
        raise InputError(f"{pairs}: {count} different images are too few. Give {_FEWEST_PAIRS}.")
    from tllm.ops.align.modalities import fitting  # torch takes seconds to import
    from tllm.ops.align.modalities.adapters import PairedItems

    def embedded() -> tuple[PairedItems, bool]:
        if encoders:
            tokens = settings.token_weight > 0
            images = _encoded(encoders["image"], list(pictures.values()), options, tokens=tokens)
            captions = _encoded(encoders["text"], texts, options, tokens=tokens)
            shared = encoders["image"].weights_hash == encoders["text"].weights_hash
        else:
            images = fitting.items(arrays["image"], arrays.get("unpaired_image"))
            captions = fitting.items(arrays["text"], arrays.get("unpaired_text"))
            shared = images[0].shape == captions[0].shape
        return PairedItems(images, captions, owners), shared

    method = fitting.AdapterFit(embedded, len(owners), encoders, settings, options)
    return carry_out(method, destination, options)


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


@operation("align modalities embed", ("images", "texts"), one_device=True)
def embed(
    adapter: Annotated[Place, Flag("DIR", stdin="upstream")],
    out: Place,
    *,
    images: Images | None = None,
    texts: DataFile | None = None,
    image_model: _Moved = None,
    text_model: _Moved = None,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write unit vectors in the shared space, as the tensors `image` and `text`, in input order.

    Args:
        adapter: From `align modalities`.
        out: The file to write. It appears whole or not at all.
        images: A folder, or records with paths.
        texts: Records with `text`, or a .txt with one on each line.
        image_model: The adapter's encoder, if it has moved.
        text_model: The adapter's encoder, if it has moved.
    """
    if images is None and texts is None:
        raise InputError("Give --images or --texts to embed, or both.")
    inputs.read_description(adapter)
    file = output_file(out, (images, texts), _written_by_embed, force=force)
    sides = {"image": (images, image_model), "text": (texts, text_model)}
    read = {side: _read(source, side) for side, (source, _) in sides.items() if source}
    work = {
        side: _vectors(adapter, side, rows, sides[side][1], options) for side, rows in read.items()
    }
    metrics = {f"{side}s": len(read.get(side, ())) for side in sides}
    if options.dry_run:
        return Result(None, metrics, {"dry_run": True})
    from safetensors.torch import save

    content = save({side: compute() for side, compute in work.items()}, {"writer": _WRITER})
    return publish_file(file, content, metrics, {})


@operation("align modalities retrieve", ("images", "queries"), one_device=True)
def retrieve(
    adapter: Annotated[Place, Flag("DIR", stdin="upstream")],
    images: Images,
    queries: Annotated[Sequence[str], Flag(name="text")],
    emit: Emit,
    *,
    top: PositiveInt = 5,
    image_model: _Moved = None,
    text_model: _Moved = None,
    options: RunOptions = RunOptions(),
) -> Result:
    """Hand each query's nearest images to `emit`.

    Args:
        adapter: From `align modalities`.
        images: A folder per class, or records with image paths.
        queries: What to look for.
        top: Images for each text.
        image_model: The adapter's encoder, if it has moved.
        text_model: The adapter's encoder, if it has moved.
    """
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
    return Result(None, metrics)
