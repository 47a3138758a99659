"""What `align noise` claims, and how that is measured. No torch here."""

from typing import TYPE_CHECKING

from tllm.ops.align.noise.items import Noiser, label_sets, read_items
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.core.lifecycle.checks import Case, Need, check
from tllm.ops.core.lifecycle.claims import stated_formatter
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.tolerances import tolerance
from tllm.ops.core.text.samples import hold_out
from tllm.ops.core.uncertainty import Estimate

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

ITEMS = Need("noise", read_items)
_NAME = "noise.noisy_accuracy"


def accuracy_claim(found: Estimate, split: int | None) -> Claim:
    """`split` rows were held out of the data, or else all of it was tested."""
    stated = {"held_out": split}
    return Claim(check=_NAME, value=found.value, tolerance=tolerance(found), parameters=stated)


@check(_NAME, needs=ITEMS)
def _noisy_accuracy(model: "Model", case: Case) -> float:
    from tllm.ops.align.noise.tolerance import answer_all, summary

    stated, items = case.settings, case.given
    settings = NoiseSettings(**{name: stated[name] for name in NoiseSettings.model_fields})
    tested = hold_out(items, stated["held_out"])[1] if stated["held_out"] else items
    noiser = Noiser(stated_formatter(model, case), settings, label_sets(items))
    return summary(answer_all(model, noiser, tested, case.seed))["noisy_accuracy"].value
