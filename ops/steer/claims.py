"""What `steer bake` claims, and how that is measured. No torch here."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from tllm.ops.core.checkpoints.evidence import as_lines, private_name, stored_rows
from tllm.ops.core.lifecycle.checks import Case, check
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.steer.pairs import Pair, PairFormatter

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_NAME, _PAIRS = "steer.topic_loss", "pairs.jsonl"


def topic_words(model: "Model", pairs: Sequence[Pair], chat: bool) -> list[Example]:
    """For each pair, the words that only its topical side has."""
    formatter = PairFormatter(Encoder(model.tokenizer), model.architecture.context, chat)
    return [formatter.contrast(pair).words for pair in pairs]


def topic_losses(model: "Model", pairs: Sequence[Pair], chat: bool) -> list[float]:
    from tllm.ops.core.models.likelihood import token_scores

    found = token_scores(model, topic_words(model, pairs, chat), "Scoring the topics")
    return [-float(scores.mean()) for scores in found]


def topic_claim(
    losses: Sequence[float], rise: float, pairs: Sequence[Pair], chat: bool
) -> tuple[Claim, dict[str, bytes]]:
    """And its private file. Half of the `rise` that steering brought may be lost."""
    claim = Claim(
        check=_NAME,
        value=fmean(losses),
        tolerance=abs(rise) / 2,
        better="higher" if rise >= 0 else "lower",
        files={"pairs": private_name(_PAIRS)},
        parameters={"chat": chat},
    )
    return claim, {_PAIRS: as_lines({"with": p.with_topic, "without": p.without} for p in pairs)}


def stored_pairs(case: Case) -> list[Pair]:
    return [Pair(row["with"], row["without"]) for row in stored_rows(case.files["pairs"])]


@check(_NAME)
def _topic_loss(model: "Model", case: Case) -> float:
    return fmean(topic_losses(model, stored_pairs(case), case.settings["chat"]))
