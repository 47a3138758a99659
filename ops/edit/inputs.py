"""What `edit` has read and checked, for the code that needs torch."""

from dataclasses import dataclass, field

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.lifecycle.outputs import Destination
from tllm.ops.core.options import RunOptions
from tllm.ops.edit.facts.keep import Kept
from tllm.ops.edit.facts.records import Fact, FactKey
from tllm.ops.edit.history import LiveFact
from tllm.ops.edit.locate.snapshot import Snapshot
from tllm.ops.edit.settings import EditSettings


@dataclass(frozen=True, kw_only=True)
class EditJob:
    """Checked inputs."""

    checkpoint: Checkpoint
    facts: list[Fact]  # to teach; there may be none
    earlier: list[Fact]  # the live facts that stay
    removed: list[Fact] = field(default_factory=list)  # with the old versions of `facts`
    live: dict[FactKey, LiveFact] = field(default_factory=dict)  # both, as the checkpoint has them
    sync: bool = False  # then `facts` is at first the whole file
    gate_units: dict[int, list[int]]  # that earlier edits took over
    added_blocks: dict[str, list[int]]  # layers that earlier edits added, by role
    snapshot: Snapshot | None = None  # if the cache has it
    keep: list[Kept]
    corpus: list[str] | None
    eval_text: list[str] | None
    settings: EditSettings
    options: RunOptions
    out: Destination
    patch: bool

    @property
    def taken_back(self) -> list[Fact]:
        """The removed facts whose prompts get no new target."""
        taught = {fact.key for fact in self.facts}
        return [fact for fact in self.removed if fact.key not in taught]

    @property
    def unstored_flags(self) -> list[str]:
        """Those that shape a write. A later edit can repeat it only if it is given them too."""
        settings = self.settings
        given = {"keep": self.keep, "corpus": self.corpus, "system": settings.system}
        given_too = {"method": settings.method != "auto", "no-finish": settings.finish is False}
        flags = [f"--{name}" for name, value in (given | given_too).items() if value]
        return flags + settings.locating_flags

    @property
    def uses_added_blocks(self) -> bool:
        """Whether gates go there, and leave the model's own units alone."""
        return self.settings.grow or bool(self.added_blocks)
