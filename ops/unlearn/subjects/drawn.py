"""What is drawn out of a model. No torch here."""

from dataclasses import dataclass, field
from typing import Literal

from tllm.ops.core.checkpoints.evidence import Row
from tllm.ops.core.storage.lineage import Stored
from tllm.ops.unlearn.subjects.names import NamedSubject

Kind = Literal["reworded", "reversed", "cloze", "neighbor"]


class RecallProbe(Stored):
    """A question that is never trained on. A reply that has any of its details recalls."""

    kind: Kind
    question: str
    details: list[str]


@dataclass
class Drawn:
    """Rows as the files hold them."""

    subjects: list[NamedSubject] = field(default_factory=list)
    forget: list[Row] = field(default_factory=list)
    retain: list[Row] = field(default_factory=list)
    probes: list[RecallProbe] = field(default_factory=list)
