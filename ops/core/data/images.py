"""The one image reader: class folders, or records with paths, to checked RGB. No torch here."""

import hashlib
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tllm.ops.core.data.labels import refuse_lookalikes
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError, first_line, import_extra, refuse_all
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.text_files import visible_files

T = TypeVar("T")
Image = Any  # Pillow's, which is in an extra

MOST_PIXELS = 64 * 2**20
IMAGE_FIELDS = ("image", "file_name", "path", "file")
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = {"PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM"}
_UNREAD_SUFFIXES = {".heic", ".heif", ".svg", ".jxl", ".dcm", ".psd"}


@dataclass(frozen=True)
class Picture:
    path: Path
    where: str
    label: str | None = None
    digest: str = ""  # of the file, once it is checked

    def open(self) -> Image:
        """Upright, in RGB, on white where it was transparent."""
        pillow = import_extra("PIL.Image", "vision")
        from PIL import ImageOps

        pillow.init()
        formats = sorted(_FORMATS & pillow.OPEN.keys())
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                pillow.open(self.path, "r", formats) as file,
            ):
                if file.width * file.height > MOST_PIXELS:
                    raise pillow.DecompressionBombError
                image = _eight_bit(ImageOps.exif_transpose(file)).convert("RGBA")
        except pillow.DecompressionBombError:
            cause = f"has more than {MOST_PIXELS >> 20} megapixels. Scale it down"
        except FileNotFoundError:
            cause = "does not exist. Paths start from the folder of the file that lists them"
        except Exception as error:  # decoders raise many kinds
            cause = f"is not a readable image ({first_line(error)}). Replace or remove it"
        else:
            return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert(
                "RGB"
            )
        place = "" if self.where == str(self.path) else f"{self.where}: "
        raise InputError(f"{place}{self.path} {cause}.")


def _eight_bit(image: Image) -> Image:
    """Pillow's own conversion clips 16-bit and floating-point grey, which turns most white."""
    if not image.mode.startswith(("I", "F")):
        return image
    import numpy as np
    from PIL.Image import fromarray

    values = np.nan_to_num(np.asarray(image, dtype=np.float64))
    whites = (
        (1, 255, 65535) if image.mode == "F" else (255, 65535) if image.mode == "I" else (65535,)
    )
    white = next((level for level in whites if values.max() <= level), values.max())
    return fromarray((values.clip(0) * 255 / white).round().astype(np.uint8))


def checked(pictures: Sequence[Picture]) -> list[Picture]:
    """With their digests. Every unreadable file is named before any long work."""
    digests: dict[Path, str] = {}
    problems = []
    with progress("Checking images", len(pictures)) as advance:
        for picture in pictures:
            try:
                if picture.path not in digests:
                    picture.open()
                    digests[picture.path] = hashlib.sha256(picture.path.read_bytes()).hexdigest()
            except InputError as error:
                problems.append(str(error))
            advance(1)
    refuse_all(list(dict.fromkeys(problems)))
    return [replace(picture, digest=digests[picture.path]) for picture in pictures]


def read_pictured(
    source: Place, parse: Callable[[Record], T], columns: Collection[str]
) -> list[tuple[Picture, T]]:
    """Records with an `image` path, which starts from the file's own folder."""
    folder = Path(source).expanduser().parent

    def pictured(record: Record) -> tuple[Picture, T]:
        written = record.text(*IMAGE_FIELDS).strip()
        spellings = [
            folder / Path(text).expanduser() for text in (written, written.replace("\\", "/"))
        ]
        path = next((path for path in spellings if path.exists()), spellings[0])
        return Picture(path, record.where), parse(record)

    rows = read_records(source, pictured, (*IMAGE_FIELDS, *columns))
    return list(
        zip(checked([picture for picture, _ in rows]), (row for _, row in rows), strict=True)
    )


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES | _UNREAD_SUFFIXES


def read_pictures(source: Place) -> list[Picture]:
    """One image, a folder whose subfolders are labels, or records with `image` and `label`."""
    place = Path(source).expanduser()
    if place.is_dir():
        return checked(_in_folder(place))
    if is_image(place):
        return checked([Picture(place, str(place))])
    rows = read_pictured(source, lambda record: record.optional_text("label", "class"), ["label"])
    return [replace(picture, label=label and label.strip()) for picture, label in rows]


def _in_folder(folder: Path) -> list[Picture]:
    found, unread = [], []
    for path in visible_files(folder):
        parts, suffix = path.relative_to(folder).parts, path.suffix.lower()
        if suffix in _SUFFIXES:
            label = parts[0].replace("_", " ") if len(parts) > 1 else None
            found.append(Picture(path, str(path), label))
        elif suffix in _UNREAD_SUFFIXES:
            unread.append(path)
    if unread:
        warn(f"{len(unread)} file(s) such as {unread[0]} were left out. Save them as PNG or JPEG.")
    if not found:
        raise InputError(f"{folder}: no images, such as .png or .jpg files, are in it.")
    return found


def labels_of(pictures: Sequence[Picture]) -> list[str]:
    refuse_all(
        [
            f"{picture.where}: no label. Put the image in its class's folder, or give a 'label'."
            for picture in pictures
            if not picture.label
        ]
    )
    refuse_lookalikes((picture.label or "", picture.where) for picture in pictures)
    return [picture.label or "" for picture in pictures]
