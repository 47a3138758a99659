"""What `align masked` claims, and how that is measured. No torch here."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tllm.ops.align.masked.layout import find_layout
from tllm.ops.align.masked.rows import (
    Labelled,
    check_both_kinds,
    encode,
    read_labelled,
    split,
    tested_and_calibrating,
)
from tllm.ops.core.checkpoints.files import as_checkpoint
from tllm.ops.core.lifecycle.checks import Case, Measured, Need, check
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.tolerances import tolerance
from tllm.ops.core.uncertainty import Estimate, auc

if TYPE_CHECKING:
    from tllm.ops.align.masked.safety import SafetyTest
    from tllm.ops.core.models.model import Model

_NAME = "masked.auroc"
_UNRECORDED: dict[str, Any] = {"split": True, "eval_rows": 64}  # earlier releases' defaults
_ASSUMED = "its release did not record --eval-data or --eval-rows, so the defaults were taken"


def _fingerprint(rows: Sequence[Labelled]) -> str:
    """The labels count, and so does the order, which chooses the rows that are tested."""
    return digest([(row.sample.text, str(row.sample.messages), row.safe) for row in rows])


LABELLED = Need("masked", read_labelled, _fingerprint)


def _separation(test: "SafetyTest") -> tuple[Estimate, float]:
    """The AUROC on half-filled replies, and the summed log-probability of the end token."""
    from tllm.ops.align.masked.safety import HALF

    forbidden, allowed = test.first_ends(HALF)
    return auc(forbidden, allowed), sum(math.log(max(x, 1e-30)) for x in forbidden + allowed)


def auroc_claim(test: "SafetyTest", parameters: dict[str, Any]) -> Claim:
    found, total_score = _separation(test)
    stated = parameters | {"total_score": total_score}
    return Claim(check=_NAME, value=found.value, tolerance=tolerance(found), parameters=stated)


@check(_NAME, needs=LABELLED)
def _auroc(model: "Model", case: Case) -> Measured:
    from tllm.ops.align.masked.safety import SafetyTest

    stated, source = _UNRECORDED | case.settings, as_checkpoint(case.source)
    mask = str(stated["mask_id"])
    layout = find_layout(source, model.tokenizer, mask, stated["shifted"], stated["chat"])
    check_both_kinds(case.given, "--with masked", 2)
    held_out = split(case.given)[1] if stated["split"] else case.given
    tested = tested_and_calibrating(encode(held_out, layout), stated["eval_rows"])[0]
    found, total_score = _separation(SafetyTest(model, layout, tested, stated["length"], case.seed))
    return Measured(found.value, _ASSUMED * ("split" not in case.settings), total_score=total_score)
