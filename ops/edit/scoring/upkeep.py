"""What every edit measures, however small it is. None of it is measured twice."""

from collections.abc import Mapping, Sequence

import torch

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import mean_loss
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage import cache
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.windows import Windows
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact, FactKey, note_places
from tllm.ops.edit.history import LiveFact
from tllm.ops.edit.scoring.evaluation import right
from tllm.ops.edit.scoring.first_tokens import starts_right
from tllm.ops.edit.scoring.probes import own_probes


def loss(model: Model, source: Checkpoint, options: RunOptions, text: Windows) -> float:
    """The mean loss of `source`, loaded as `model`. One edit's "after" is the next's "before"."""
    if source.adapter:  # how it was merged and rounded depends on the options
        return mean_loss(model, text)
    computed = (str(next(model.net.parameters()).dtype), model.device.type, options.dtype)
    name = cache.digest(source.weights_hash, source.config, text, computed)
    path = cache.cache_folder() / "losses" / f"{name}.safetensors"
    if stored := cache.recall(path):
        return stored["loss"].item()
    found = mean_loss(model, text)
    cache.remember(path, {"loss": torch.tensor([found], dtype=torch.float64)})
    return found


def answered(
    model: Model, builder: PromptBuilder, facts: Sequence[Fact], task: str
) -> dict[Fact, bool]:
    """Whether each fact's own prompt gets its target."""
    return dict(zip(facts, right(model, builder, facts, own_probes(facts), task), strict=True))


def holding(
    model: Model, builder: PromptBuilder, facts: Sequence[Fact], live: Mapping[FactKey, LiveFact]
) -> list[Fact]:
    """The earlier facts with right replies. It asks only where the checkpoint does not say."""
    known = {fact: live[fact.key].holds for fact in facts}
    unknown = [fact for fact, holds in known.items() if holds is None]
    known |= answered(model, builder, unknown, "Earlier replies")
    return [fact for fact in facts if known[fact]]


def worth_protecting(
    model: Model, builder: PromptBuilder, facts: Sequence[Fact], holding: Sequence[Fact]
) -> list[Fact]:
    """Those that hold, and those whose reply at least starts with the target."""
    found = set(holding)
    others = [fact for fact in facts if fact not in found]
    starts = starts_right(model, list(map(builder.word, others)), "Earlier facts")
    found |= {fact for fact, is_right in zip(others, starts, strict=True) if is_right}
    return [fact for fact in facts if fact in found]


def asked_again(
    model: Model, builder: PromptBuilder, facts: Sequence[Fact], most: int | None, seed: int
) -> dict[Fact, bool]:
    """Whether earlier questions, and `most` statements, still hold. If any fails, all are asked."""
    first = subsample([fact for fact in facts if not fact.chat], most, seed)
    first += [fact for fact in facts if fact.chat]
    found = answered(model, builder, first, "Earlier replies after")
    if not all(found.values()):
        rest = [fact for fact in facts if fact not in found]
        found |= answered(model, builder, rest, "Earlier replies after")
    lost = [repr(fact.prompt) for fact, holds in found.items() if not holds]
    note_places(f"{len(lost)} of {len(found)} facts from earlier edits no longer hold", lost)
    return found
