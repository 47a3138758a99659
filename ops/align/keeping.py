"""What `repair` replays, so that it keeps what SFT and DPO taught. No torch here."""

from typing import TYPE_CHECKING

from tllm.ops.align.claims import kept_examples, taught_examples
from tllm.ops.core.keeping.drills import KEEPERS, Drill, Keeper, level_drill
from tllm.ops.core.keeping.rows import overruled_rows
from tllm.ops.core.lifecycle.entries import Entry

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model


def _taught(model: "Model", entry: Entry) -> list[Drill]:
    return [level_drill(entry, taught_examples(model, entry), "token")]


def _preferred(model: "Model", entry: Entry) -> list[Drill]:
    """Chosen and rejected replies by turns. Each side may only move its own way."""
    examples = kept_examples(model, entry) if "examples" in entry.files else []
    return [Drill("floor", examples[::2]), Drill("ceiling", examples[1::2])]


KEEPERS["sft.loss"] = Keeper(_taught, contradiction=overruled_rows)
KEEPERS["dpo.accuracy"] = Keeper(_preferred)
