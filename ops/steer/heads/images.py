"""Which images choose the circuit, and which test it. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass

from tllm.ops.core.data.images import Picture, labels_of
from tllm.ops.core.text.samples import hold_out, subsample

MOST_IMAGES = 250  # in each part; every block's states are held for all of them


@dataclass(frozen=True)
class HeadImages:
    classes: list[str]
    chosen_on: list[Picture]
    unseen: list[Picture]
    is_split: bool  # both parts came from one set
    is_cut: bool
    shows_classes: bool  # the set that `unseen` came from has every class


def divide_images(
    given: Sequence[Picture], held_out: Sequence[Picture] | None, seed: int
) -> HeadImages:
    """With none held out, half are."""
    distinct = list({picture.digest: picture for picture in given}.values())
    parts = (distinct, held_out) if held_out else hold_out(distinct, len(distinct) // 2, seed)
    classes = sorted(set(labels_of([*parts[0], *parts[1]])))
    chosen_on, unseen = (subsample(part, MOST_IMAGES, seed) for part in parts)
    return HeadImages(
        classes,
        chosen_on,
        unseen,
        is_split=not held_out,
        is_cut=max(map(len, parts)) > MOST_IMAGES,
        shows_classes={picture.label for picture in held_out or distinct} == set(classes),
    )
