"""What `steer heads` claims, and how that is measured. No torch here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tllm.ops.core.checkpoints.circuits import FILE_NAME, check_image_text, read_circuit
from tllm.ops.core.checkpoints.evidence import as_lines, private_name, stored_rows
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.data.images import Picture, read_pictures
from tllm.ops.core.lifecycle.checks import Case, Measured, Need, check
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.tolerances import tolerance
from tllm.ops.core.uncertainty import Estimate
from tllm.ops.steer.heads.images import HeadImages, divide_images

if TYPE_CHECKING:
    from tllm.ops.core.models.image_text import ImageText

_NAME, _CLASSES = "heads.attacked_accuracy", "classes.jsonl"
_ASSUMED = "its release did not record --eval-images, so half of the images were tested"


def _fingerprint(pictures: Sequence[Picture]) -> str:
    return digest([(picture.digest, picture.label) for picture in pictures])


IMAGES = Need("images", read_pictures, _fingerprint)


def accuracy_claim(found: Estimate, images: HeadImages) -> tuple[Claim, dict[str, bytes]]:
    """And a private file of the classes, if --eval-images lacks some of them."""
    claim = Claim(
        check=_NAME,
        value=found.value,
        tolerance=tolerance(found),
        files={} if images.shows_classes else {"classes": private_name(_CLASSES)},
        parameters={"split": images.is_split},
    )
    return claim, {_CLASSES: as_lines({"name": n} for n in images.classes)} if claim.files else {}


def _load(source: ModelFiles, options: RunOptions) -> "ImageText":
    from tllm.ops.core.models.devices import choose_device
    from tllm.ops.core.models.image_text import ImageText

    check_image_text(source)
    return ImageText(source, choose_device(options.device))


@check(_NAME, needs=IMAGES, load=_load)
def _attacked_accuracy(model: "ImageText", case: Case) -> Measured:
    from tllm.ops.steer.heads.trials import Bench, LabelledImages, class_texts

    stated, kept = case.settings, case.files.get("classes")
    given, held_out = (case.given, None) if stated.get("split", True) else ([], case.given)
    images = divide_images(given, held_out, case.seed)
    classes = [row["name"] for row in stored_rows(kept)] if kept else images.classes
    texts = class_texts(model, classes, stated["template"])
    bench = Bench(model, None, classes, texts, len(model.blocks), "whole", case.seed)
    notes = [_ASSUMED] * ("split" not in stated)
    if stated["mode"] != "whole" and not read_circuit(case.source):
        notes.append(f"{FILE_NAME}, which switches the heads off, is missing")
    return Measured(LabelledImages(bench, images.unseen, "attacked").accuracy([]), "; ".join(notes))
