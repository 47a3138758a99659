"""Attributes, the rows that use them, and a bundle's description. No torch here."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tllm.ops.align.attributes.settings import DEFAULT_QUESTION, Method
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.data.images import Picture, is_image, read_pictured, read_pictures
from tllm.ops.core.data.labels import refuse_lookalikes
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError, refuse_all, suggestion
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Stored

FILE_NAME, WEIGHTS, FORMAT_VERSION = "tllm-attributes.json", "attributes.safetensors", 1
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


@dataclass(frozen=True)
class ImageRow:
    picture: Picture
    attribute: str | None = None
    question: str | None = None
    answer: str | None = None


def read_rows(source: Place) -> list[ImageRow]:
    """Records, one image, or a folder for each attribute."""
    place = Path(source).expanduser()
    if place.is_dir() or is_image(place):
        return [ImageRow(picture, picture.label) for picture in read_pictures(source)]

    def fields(record: Record) -> list[str | None]:
        names = (("attribute", "label"), ("question", "prompt"), ("answer", "response"))
        return [(record.optional_text(*aliases) or "").strip() or None for aliases in names]

    found = read_pictured(source, fields, ("attribute", "label", "question", "answer"))
    return [ImageRow(picture, *texts) for picture, texts in found]


def _attribute(record: Record) -> Attribute:
    name = record.text("attribute", "name", "token").strip()
    return Attribute(name=name, keyword=(record.optional_text("keyword") or name).strip())


def read_attributes(
    source: Place | None, taught: Sequence[ImageRow], others: Sequence[ImageRow]
) -> list[Attribute]:
    """Without a list, each attribute in the taught rows is its own keyword."""
    refuse_lookalikes((row.attribute, row.picture.where) for row in taught if row.attribute)
    names = sorted({row.attribute for row in taught if row.attribute})
    attributes = (
        [Attribute(name=name, keyword=name) for name in names]
        if source is None
        else read_records(source, _attribute, ("attribute", "keyword", "name", "token"))
    )
    known = [attribute.name for attribute in attributes]
    refuse_all(
        [
            f"{row.picture.where}: unknown attribute {row.attribute!r}. "
            + suggestion(row.attribute, known)
            if row.attribute
            else f"{row.picture.where}: 'attribute' is missing."
            for row in (*taught, *others)
            if row.attribute not in known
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
