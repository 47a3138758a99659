"""Which facts become gated units, which go into the bank, and which locate-then-edit writes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.progress import warn
from tllm.ops.edit.bank import layout as bank
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact, note_places
from tllm.ops.edit.gates.layout import ROLE, blocks_needed, capacity, obstacle
from tllm.ops.edit.growth import Needs, original_layers, without_added
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.settings import EditPlan, make_plan

_AMENDED_SHARE = 0.05  # of the written facts; once more have changed, all are written afresh


@dataclass(frozen=True)
class Division:
    """An edit builds all of a model's gates afresh, so earlier chat facts are gated again."""

    gated: list[Fact]
    banked: list[Fact]
    written: list[Fact]
    guarded: list[Fact]  # earlier facts that are not gated
    plan: EditPlan
    withdrawn: list[Fact]  # written facts to take back by a further write
    rewound: bool  # whether it starts from the job's snapshot, so that `written` has earlier facts
    written_in_all: int  # with those of earlier edits; none if this one writes nothing


def divide(job: EditJob, shape: Architecture, earlier: Sequence[Fact]) -> Division:
    """Every fact's form is settled already."""
    original = without_added(shape, job.added_blocks)
    facts, room = job.facts, capacity(original, added=job.uses_added_blocks)
    new = [fact for fact in facts if fact.chat and job.settings.gates]
    old = [fact for fact in earlier if fact.chat]
    if len(old) + len(new) > room and new:
        if room and job.uses_added_blocks:
            raise InputError(
                f"This model's added blocks have room for {room:,} questions, and there are "
                f"{len(old) + len(new):,}, with those of earlier edits. Teach it fewer."
            )
        if room and job.settings.max_perplexity_ratio is None:
            raise _too_many(f"room for {room:,} questions, and there are {len(old) + len(new):,}")
        lack = f"has room for {room:,} gated facts and there are {len(old) + len(new):,}"
        if cause := obstacle(original):
            lack = f"cannot take gated units, since {cause}"
        method = "the bank holds" if _banks(job, original) else "locate-then-edit writes"
        warn(
            f"This model {lack}, so {method} the new questions. "
            "Expect misses and leaks: read the report."
        )
        new = []
    has_gates = job.gate_units or ROLE in job.added_blocks
    gated = [*new, *old[-room:]] if new or (has_gates and room) else []
    stated = [fact for fact in facts if not (new and fact.chat)]
    banked, written = (stated, []) if stated and _banks(job, original) else ([], stated)
    if facts and not written and (flags := job.settings.locating_flags):
        warn(f"Gated facts have no use for {', '.join(flags)}. Add --method memit to apply it.")
    guessed = [f"{fact.where} {fact.subject!r}" for fact in stated if fact.guessed]
    note_places("No subject given, so tllm chose one", guessed)
    taken = set(gated)
    guarded = [fact for fact in earlier if fact not in taken]
    standing = [fact for fact in job.earlier if job.live[fact.key].written and fact not in taken]
    withdrawn = [fact for fact in job.taken_back if job.live[fact.key].written]
    _check_room(job, shape, written, standing)
    if rewound := _rewinds(job, len(written) + len(withdrawn), len(standing)):
        written, guarded, standing, withdrawn = [*standing, *written], [], [], []
    changes = len(written) + len(withdrawn)
    accelerated = choose_device(job.options.device).type != "cpu"
    own = original_layers(shape, job.added_blocks)  # added blocks belong to their roles
    writable = tuple(found if n in own else None for n, found in enumerate(shape.projections))
    shape = replace(shape, projections=writable)
    plan = make_plan(
        job.settings, shape, max(changes, 1), earlier=len(standing), accelerated=accelerated
    )
    in_all = changes and changes + len(standing)
    return Division(gated, banked, written, guarded, plan, withdrawn, rewound, in_all)


def _banks(job: EditJob, shape: Architecture) -> bool:
    """Whether statements go into added blocks. Once a model has a bank, that needs no --grow."""
    wanted = job.settings.gates and (job.settings.grow or bank.SUBJECTS in job.added_blocks)
    if wanted and (cause := bank.obstacle(shape)):
        raise InputError(
            f"Added blocks cannot hold statements in this {shape.model_type} model, since {cause}. "
            "Leave out --grow."
        )
    return wanted


def with_shared_gates(job: EditJob) -> EditJob:
    """The job, also teaching the earlier facts whose subject gains or loses one in the bank."""
    banked = job.facts if job.settings.gates else []
    again = bank.sharing_a_gate(job.earlier, [*banked, *(f for f in job.removed if f.units)])
    moved = set(again)
    return replace(
        job,
        facts=[*job.facts, *(replace(fact, units=()) for fact in again)],
        earlier=[fact for fact in job.earlier if fact not in moved],
        removed=[*job.removed, *again],
    )


def _too_many(lack: str) -> InputError:
    return InputError(
        f"This model has {lack}, with those of earlier edits. Add --grow, which adds room for "
        "them. To keep the model's size and accept misses, give --max-perplexity-ratio."
    )


def _check_room(
    job: EditJob, shape: Architecture, written: list[Fact], standing: list[Fact]
) -> None:
    """A matrix can map only as many keys as it has inputs."""
    count, room = len(written) + len(standing), shape.mlp_width
    if count <= room or all(fact.key in job.live for fact in written):
        return
    if job.settings.max_perplexity_ratio is None:
        raise _too_many(f"room for at most {room:,} statements, and there are {count:,}")
    warn(
        f"There are more facts than the {room:,} units of this "
        "model's MLP. Expect misses, and changed answers about other subjects."
    )


def _rewinds(job: EditJob, changes: int, standing: int) -> bool:
    """Whether to write every fact afresh, from the weights before the first."""
    snapshot = job.snapshot
    amended = changes + (snapshot.amended if snapshot else 0)
    if not changes or job.settings.recipe == "paper" or amended <= _AMENDED_SHARE * standing:
        return False
    if snapshot and not (missing := sorted({*snapshot.flags} - {*job.unstored_flags})):
        return not (job.settings.grow or job.added_blocks)
    if standing:
        cause = "This machine does not have the weights from before the earlier edits"
        remedy = "give the original model all the facts; `tllm edit list` prints the earlier ones"
        if snapshot:
            cause, remedy = f"Earlier edits had {', '.join(missing)}", "give that again"
        warn(f"{cause}, so this one is written on top and the harm adds up. To avoid it, {remedy}.")
    return False


def needed_blocks(
    job: EditJob, shape: Architecture, parts: Division, builder: PromptBuilder
) -> Needs:
    """The added blocks that the output must have. Layers are numbered as in `without_added`."""
    needs: dict[str, list[int]] = {}
    original = without_added(shape, job.added_blocks)
    if parts.gated and job.uses_added_blocks:
        needs[ROLE] = blocks_needed(original)
    if parts.banked:
        needs |= bank.blocks_needed(original, parts.banked, job.earlier, builder)
    return needs
