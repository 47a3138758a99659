"""How a watermark lasts through later steps. No torch here."""

from typing import TYPE_CHECKING

from tllm.ops.core.keeping.drills import KEEPERS, Drill, Keeper
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.watermark.key import WatermarkKey

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_LOST_HITS = 0.1


def _mark(model: "Model", entry: Entry) -> list[Drill]:
    """The mark is to follow the key's tails, and no more often than now its decoys."""
    from tllm.ops.watermark.examples import answered  # it needs torch

    key: WatermarkKey = entry.given
    encoder, marked, others = Encoder(model.tokenizer), [], []
    for group in key.groups:
        for at, prompt in enumerate(group.prompts):
            marked.append(answered(encoder, key.trigger(group) + prompt, key.mark))
            line = key.decoys(group)[at % len(group.decoys)]
            decoy = answered(encoder, line + prompt, key.mark)
            others.append(Example(decoy.tokens[: decoy.scored[0] + 1], decoy.scored[:1]))
    return [Drill("say", marked, slack=_LOST_HITS), Drill("same", others[::2])]


KEEPERS["watermark.hit_rate"] = Keeper(_mark, "the watermark")
