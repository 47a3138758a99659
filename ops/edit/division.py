"""Which facts become gated units, and which are written by locate-then-edit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.progress import warn
from tllm.ops.edit.facts.records import Fact, note_places
from tllm.ops.edit.gates.layout import capacity, obstacle
from tllm.ops.edit.growth import Needs, original_layers
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.settings import EditPlan, make_plan


@dataclass(frozen=True)
class Division:
    """An edit builds all of a model's gates afresh, so earlier chat facts are gated again."""

    gated: list[Fact]
    written: list[Fact]
    guarded: list[Fact]  # earlier facts that are not gated
    plan: EditPlan


def divide(job: EditJob, shape: Architecture, earlier: Sequence[Fact]) -> Division:
    """Every fact's form is settled already."""
    facts, room = job.facts, capacity(shape)
    new = [fact for fact in facts if fact.chat and job.settings.gates]
    old = [fact for fact in earlier if fact.chat]
    if len(old) + len(new) > room and new:
        lack = f"has room for {room:,} gated facts and there are {len(old) + len(new):,}"
        if cause := obstacle(shape):
            lack = f"cannot take gated units, since {cause}"
        warn(
            f"This model {lack}, so EAMET writes the new questions. "
            "Expect misses and leaks: read the report."
        )
        new = []
    gated = [*new, *old[-room:]] if new or (job.gate_units and room) else []
    written = [fact for fact in facts if not (new and fact.chat)]
    if not written and (flags := job.settings.locating_flags):
        warn(f"Gated facts have no use for {', '.join(flags)}. Add --method eamet to apply it.")
    if len(written) > shape.mlp_width:
        warn(
            f"There are more facts than the {shape.mlp_width:,} units of this "
            "model's MLP. Expect misses, and changed answers about other subjects."
        )
    guessed = [f"{fact.where} {fact.subject!r}" for fact in written if fact.guessed]
    note_places("No subject given, so tllm chose one", guessed)
    taken = set(gated)
    guarded = [fact for fact in earlier if fact not in taken]
    accelerated = choose_device(job.options.device).type != "cpu"
    own = original_layers(shape, job.added_blocks)  # added blocks belong to their roles
    writable = tuple(found if n in own else None for n, found in enumerate(shape.projections))
    shape = replace(shape, projections=writable)
    plan = make_plan(job.settings, shape, max(len(written), 1), accelerated=accelerated)
    return Division(gated, written, guarded, plan)


def needed_blocks(job: EditJob, shape: Architecture, parts: Division) -> Needs:
    """The added blocks that the output must have. Layers are numbered as in `without_added`."""
    needs: dict[str, list[int]] = {}
    return needs
