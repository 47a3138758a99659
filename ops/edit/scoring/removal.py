"""Whether facts that were taken back are gone, and whether the model knew them anyway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from tllm.ops.core.models.model import Model
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact, note_places
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.scoring.evaluation import ask
from tllm.ops.edit.scoring.judging import mentions
from tllm.ops.edit.scoring.probes import own_probes
from tllm.ops.edit.scoring.report import SHOWN, brief

if TYPE_CHECKING:
    from tllm.ops.edit.changing import Changed

MOST_LEFT = 0.10


@dataclass(frozen=True)
class LeftBehind:
    """Of the removed facts that the unedited model did not know, the share that still hold."""

    share: float | None
    details: dict[str, list[dict[str, str]]]


def _replies(model: Model, builder: PromptBuilder, facts: Sequence[Fact]) -> dict[Fact, str]:
    replies = ask(model, builder, facts, own_probes(facts), "Removed facts")
    return {fact: reply.text for fact, reply in zip(facts, replies, strict=True)}


def _holding(replies: Mapping[Fact, str]) -> list[Fact]:
    """A reply need not be right to give the target away."""
    return [fact for fact, text in replies.items() if mentions(text, fact.target)]


@torch.no_grad()
def _undo(model: Model, changed: "Changed", added: Mapping[str, Sequence[int]]) -> bool:
    """Silence the edits' own units. Returns whether their writes could be undone too."""
    tensors = changed.snapshot.tensors() if changed.snapshot else None
    for name, value in (tensors or {}).items():
        model.net.get_parameter(name).copy_(value)
    gates = changed.snapshot.gate_units if changed.snapshot and tensors else changed.gate_units
    for layer, units in gates.items():
        model.matrix(layer)[:, units] = 0
    for layer in (layer for layers in added.values() for layer in layers):
        for parameter in model.projection(layer).parameters():
            parameter.zero_()
    return tensors is not None


def left_behind(
    model: Model,
    builder: PromptBuilder,
    job: EditJob,
    changed: "Changed",
    added: Mapping[str, Sequence[int]],
) -> LeftBehind:
    """The model is of no use afterwards, since this may undo its edits."""
    replies = _replies(model, builder, job.taken_back)
    holding, known = _holding(replies), set[Fact]()
    if holding:
        is_original = _undo(model, changed, added)
        telling = [fact for fact in holding if is_original or not job.live[fact.key].written]
        known = set(_holding(_replies(model, builder, telling)))
    left = [fact for fact in holding if fact not in known]
    note_places(
        f"{len(left)} of {len(replies)} removed facts still hold", [repr(f.prompt) for f in left]
    )
    note_places(
        f"The model gave {len(known)} of the removed targets before any edit, and still does; "
        "`tllm unlearn` is for those",
        [repr(fact.prompt) for fact in holding if fact in known],
    )
    shown = list(dict.fromkeys([*left, *replies]))[:SHOWN]
    rows = [
        {"asked": brief(f.prompt), "was": brief(f.target), "after": brief(replies[f])}
        for f in shown
    ]
    share = len(left) / max(len(replies) - len(known), 1) if replies else None
    return LeftBehind(share, {"taken_back": rows})
