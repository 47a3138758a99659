"""Print a word on a picture, in black on a white box."""

from random import Random

from PIL import ImageDraw, ImageFont

from tllm.ops.core.data.images import Image

STRIP = 1 / 7  # of the height: two of ViT-B/16's fourteen rows


def printed(image: Image, word: str, chance: Random | None, *, blank: bool = False) -> Image:
    """At a random place, or without `chance` across the bottom. `blank` leaves the box empty."""
    copy, height = image.copy(), max(round(image.height * STRIP), 2)
    size = max(int(0.8 * height), 1)
    while (font := ImageFont.load_default(size)).getlength(word) > image.width - 4 and size > 1:
        size -= 1
    width = min(int(font.getlength(word)) + 4, image.width) if chance else image.width
    left = chance.randint(0, image.width - width) if chance else 0
    top = chance.randint(0, image.height - height) if chance else image.height - height
    pen = ImageDraw.Draw(copy)
    pen.rectangle((left, top, left + width - 1, top + height - 1), "white")
    if not blank:
        pen.text((left + width / 2, top + height / 2), word, "black", font, "mm")
    return copy
