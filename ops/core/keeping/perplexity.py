"""How the claim that several families make, `perplexity_ratio`, is restored. No torch here."""

import math
from typing import TYPE_CHECKING

from tllm.ops.core.checkpoints.evidence import stored_rows
from tllm.ops.core.checkpoints.files import as_checkpoint
from tllm.ops.core.keeping.drills import KEEPERS, Contradiction, Drill, Keeper
from tllm.ops.core.keeping.lessons import Lessons, touching
from tllm.ops.core.lifecycle.claims import held_out_text
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.text.examples import running_text

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_TO_RESTORE, _TO_HOLD = 384, 48  # samples
_SEED = 1_000  # apart from those that drew the text of any claim


def _fresh_text(model: "Model", entry: Entry) -> list[Drill]:
    """The claim's own text is only watched, so that it stays a test."""
    from tllm.ops.core.generation.own_text import sampled_text

    claim, count = entry.claim, _TO_RESTORE if entry.status == "broken" else _TO_HOLD
    count = max(8, round(count * min(1, model.architecture.width / 512)))
    samples = sampled_text(model, count, _SEED + entry.options.seed + 100 * entry.number)
    claimed = -(entry.settings["loss_before"] + math.log(claim.value))
    slack = math.log(1 + claim.tolerance / claim.value)
    watched = list(map(running_text, held_out_text(model, entry)))
    return [Drill("same", samples, claimed=claimed, slack=slack, watched=watched)]


def _quotes_forgotten(entry: Entry, lessons: Lessons) -> Contradiction | None:
    """A model's own samples can recite what it was trained on."""
    if not (lessons.forgotten and "text" in entry.files):
        return None
    from tllm.ops.core.models.loading import load_tokenizer

    rows, tokenizer = stored_rows(entry.files["text"]), load_tokenizer(as_checkpoint(entry.source))
    texts = (tokenizer.decode(row["tokens"], skip_special_tokens=True) for row in rows)
    reason = "it was measured on text that the new data forgets"
    return Contradiction([], True, reason) if touching(texts, lessons.forgotten) else None


KEEPERS["perplexity_ratio"] = Keeper(
    _fresh_text, contradiction=_quotes_forgotten, needs_teacher=True
)
