"""Attributes, the rows that use them, and a bundle's description. No torch here."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from tllm.ops.align.attributes.settings import DEFAULT_QUESTION, Method
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.data.images import Picture, is_image, read_pictured, read_pictures
from tllm.ops.core.data.labels import refuse_lookalikes
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError, refuse_all, suggestion
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Stored

FILE_NAME, WEIGHTS, FORMAT_VERSION = "tllm-attributes.json", "attributes.safetensors", 2
_ONE = ("attribute", "label")
_TYPES = ("idefics3", "smolvlm")


class Attribute(Stored):
    name: str
    keyword: str

    @property
    def token(self) -> str:
        return "<|{}|>".format(re.sub(r"\s+", "_", self.name))


class AttributeManifest(Stored):
    format_version: int = FORMAT_VERSION
    base: str
    base_weights: str
    attributes: list[Attribute]
    method: Method
    tile: int
    lora_rank: int
    question: str  # the commonest in training, for rows that bring none
    # Version 1 has none of these.
    per_row: tuple[PositiveInt, PositiveInt] = (1, 1)  # the fewest and the most attributes
    refit: bool = False
    tune_vision: bool = False

    @property
    def several(self) -> bool:
        return self.per_row[1] > 1


@dataclass(frozen=True)
class ImageRow:
    picture: Picture
    attributes: tuple[str, ...] = ()
    question: str | None = None
    answer: str | None = None


def read_rows(source: Place) -> list[ImageRow]:
    """Records, one image, or a folder for each attribute."""
    place = Path(source).expanduser()
    if place.is_dir() or is_image(place):
        return [ImageRow(p, (p.label,) if p.label else ()) for p in read_pictures(source)]

    def fields(record: Record) -> tuple[tuple[str, ...], str | None, str | None]:
        def text(*aliases: str) -> str | None:
            return (record.optional_text(*aliases) or "").strip() or None

        is_list = isinstance(record.get(*_ONE), list)
        names = record.texts(*_ONE) if is_list else [text(*_ONE) or ""]
        names += record.texts("attributes", "labels")
        distinct = dict.fromkeys(name.strip() for name in names if name.strip())
        return tuple(distinct), text("question", "prompt"), text("answer", "response")

    found = read_pictured(source, fields, (*_ONE, "attributes", "labels", "question", "answer"))
    return [ImageRow(picture, *texts) for picture, texts in found]


def _attribute(record: Record) -> Attribute:
    name = record.text("attribute", "name", "token").strip()
    return Attribute(name=name, keyword=(record.optional_text("keyword") or name).strip())


def read_attributes(
    source: Place | None, taught: Sequence[ImageRow], others: Sequence[ImageRow]
) -> list[Attribute]:
    """Without a list, each attribute in the taught rows is its own keyword."""
    refuse_lookalikes((name, row.picture.where) for row in taught for name in row.attributes)
    names = sorted({name for row in taught for name in row.attributes})
    attributes = (
        [Attribute(name=name, keyword=name) for name in names]
        if source is None
        else read_records(source, _attribute, ("attribute", "keyword", "name", "token"))
    )
    known = [attribute.name for attribute in attributes]
    refuse_all(
        [
            f"{row.picture.where}: unknown attribute {name!r}. {suggestion(name, known)}"
            if name
            else f"{row.picture.where}: 'attribute' is missing."
            for row in (*taught, *others)
            for name in row.attributes or ("",)
            if not name or name not in known
        ]
    )
    for kind in ("token", "keyword"):
        (commonest, count), *_ = Counter(getattr(a, kind) for a in attributes).most_common(1)
        if count > 1:
            raise InputError(f"Two attributes have the {kind} {commonest!r}. Rename one.")
    if len(names) < 2:
        raise InputError("--data needs rows of at least two attributes.")
    return attributes


def commonest_question(rows: Sequence[ImageRow]) -> str:
    return Counter(row.question or DEFAULT_QUESTION for row in rows).most_common(1)[0][0]


def choose_tile(files: ModelFiles, tile: int | None) -> int:
    """The side in pixels that pictures are scaled to."""
    config = files.config
    if (
        config.get("model_type") not in _TYPES
        or config["text_config"].get("model_type", "llama") != "llama"
    ):
        raise InputError(
            f"{files.folder}: model type {config.get('model_type')!r} is not a generative "
            "vision-language model that tllm knows. Give a SmolVLM or an Idefics3."
        )
    vision = config["vision_config"]
    unit, largest = vision["patch_size"] * config.get("scale_factor", 2), vision["image_size"]
    if tile is not None and (tile % unit or tile > largest):
        raise InputError(f"--tile must be a multiple of {unit}, up to {largest}.")
    return int(tile or largest)
