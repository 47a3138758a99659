"""The registry of checks: for each claim's name, the function that measures it. No torch here.

`tllm audit` knows a family only through what it registers here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from tllm.ops.core.checkpoints.files import ModelFiles, as_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import RunOptions
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Claim, Retirement, Step
from tllm.ops.core.storage.provenance import note_input, read_input

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Status = Literal["held", "broken", "not checked", "superseded"]
# How what rounding does to the step's starting model is taken out of a value.
Control = Literal["difference", "ratio"]


@dataclass(frozen=True)
class Need(Generic[T]):
    """An input that a checkpoint must not carry, which audit takes as `--with NAME`."""

    name: str
    read: Callable[[Any], T]
    fingerprint: Callable[[T], str] | None = None  # by default, the words of its records
    metavar: str = "DATA"
    shared: bool = False  # one --with may serve several steps
    runs_code: bool = False  # then only --with may name it, and its place is not remembered

    def take(self, source: object) -> T:
        """Read it for a step, so that an audit on this machine finds and recognises it."""
        content = read_input(self.name, source, self.read)
        if self.fingerprint or self.runs_code:
            fingerprint = self.fingerprint(content) if self.fingerprint else None
            note_input(self.name, None if self.runs_code else source, fingerprint)
        return content


@dataclass(eq=False)
class Case:
    """One stored claim, with what it is measured on. The step and the claim may be a stranger's."""

    claim: Claim
    step: Step | None  # None if a key brought the claim
    number: int  # of the step, from 1; 0 is the model before them
    source: ModelFiles  # the model that is being measured
    options: RunOptions
    files: dict[str, Path] = field(default_factory=dict)  # by role, those that were found
    need: Need[Any] | None = None
    given: Any = None  # what `need` read
    baseline: Any = None  # what the check's `baseline` returned
    later: Sequence["Case"] = ()  # those of later steps
    traceable: bool = True  # whether it was made on weights that the lineage names
    memo: dict[Any, Any] | None = None  # if set, for work that checks of one fixed model can share
    retiring: frozenset[int] = frozenset()  # rows that the running step's data contradicts

    @property
    def retirements(self) -> list[tuple[int, Retirement]]:
        """By the number of the step that made each, among those that led to `source`."""
        return [
            (number, found)
            for number, step in enumerate(self.source.lineage.steps, 1)
            for found in step.retired
            if (found.step, found.check) == (self.number, self.claim.check) and number > self.number
        ]

    @property
    def left_out(self) -> frozenset[int]:
        """The rows of `given` that the claim no longer covers."""
        return self.retiring.union(*(found.rows for _, found in self.retirements))

    @property
    def settings(self) -> dict[str, Any]:
        """The step's, and the claim's parameters."""
        return (self.step.settings if self.step else {}) | self.claim.parameters

    @property
    def seed(self) -> int:
        return self.step.seed if self.step else 0


@dataclass(frozen=True, kw_only=True)
class KeyNeed(Need[T]):
    """A key. It says itself which claims are its own, and its own test decides if they hold."""

    is_one: Callable[[Path], bool]
    # From the key, its place, the lineage's cases of this need, and a maker of new cases.
    cases: Callable[[T, Place, Sequence[Case], Callable[[Claim], Case]], Sequence[Case]]
    metavar: str = "KEY"


@dataclass(frozen=True)
class Measured:
    """What a check returns if it has more to say than the value."""

    value: float
    note: str = ""
    holds: bool | None = None  # set by a check that has a test of its own
    then: float | None = None  # set if the claim now covers fewer rows than it did
    unsure: bool = False
    # Other data often gives the same rate. This finer figure, which the claim has as a parameter
    # of the same name, tells the step's own.
    total_score: float | None = None


class SupersededError(InputError):
    """A later step replaced, on purpose, all that the claim was about."""


def language_model(source: ModelFiles, options: RunOptions) -> "Model":
    """Causal or masked, as its config says."""
    from tllm.ops.core.models.loading import load_model

    return load_model(as_checkpoint(source), options)


@dataclass(frozen=True)
class Check:
    """See `check`."""

    measure: Callable[[Any, Case], float | Measured]
    needs: Need[Any] | None
    kept: str | None
    load: Callable[[ModelFiles, RunOptions], Any]
    prepare: Callable[[Case], None] | None
    baseline: Callable[[Any, Case], Any] | None
    control: Control | None = None
    served: Callable[[Any, Case], Measured] | str | None = None


@dataclass(frozen=True)
class Ruling:
    status: Status
    note: str
    broken_by: str | None = None


@dataclass(frozen=True)
class Judgement:
    """On claims that are facts about the steps, and that no measurement of weights shows."""

    rulings: Mapping[Case, Measured | Ruling]
    details: dict[str, Any]  # for the audit's result
    summary: Sequence[str]  # sentences for its reports


# From the claims, the steps, and the last step after which another tool changed the weights, or 0.
Judge = Callable[[Sequence[Case], Sequence[Step], int], Judgement]

CHECKS: dict[str, Check] = {}
JUDGES: dict[str, Judge] = {}
NEEDS: dict[str, Need[Any]] = {}


def _register(table: dict[str, T], name: str, value: T) -> None:
    if table.setdefault(name, value) is not value:
        raise ValueError(f"{name!r} is registered already.")


def check(
    name: str,
    *,
    needs: Need[Any] | None = None,
    kept: str | None = None,
    load: Callable[[ModelFiles, RunOptions], Any] = language_model,
    prepare: Callable[[Case], None] | None = None,
    baseline: Callable[[Any, Case], Any] | None = None,
    control: Control | None = None,
    served: Callable[[Any, Case], Measured] | str | None = None,
) -> Callable[[F], F]:
    """Register `measure(model, case)` for the claims of this name.

    It returns the value, or a `Measured`. An `InputError` leaves the claim not checked, and its
    message is the note.

    Args:
        name: The claim's `check`.
        needs: The input that `measure` gets as `case.given`.
        kept: The role of a file that takes the place of `needs`, if the claim names one.
        load: Makes `model`. --quantize rounds its `blocks`.
        prepare: Adjusts a case before any input is read, as for an earlier release's claim.
        baseline: Called like `measure` on the model that the step started from, if `needs` was
            read. `measure` gets its result as `case.baseline`.
        control: For a value that rounding worsens in any model. If it fails on rounded weights,
            it is corrected by what rounding does to the model that the step started from.
        served: Called like `measure` with a `ServedModel`, under --endpoint. Or else why replies
            cannot show the claim, if not for want of token probabilities.
    """

    def register(measure: F) -> F:
        if needs:
            _register(NEEDS, needs.name, needs)
        made = Check(measure, needs, kept, load, prepare, baseline, control, served)
        _register(CHECKS, name, made)
        return measure

    return register


def judge(name: str) -> Callable[[Judge], Judge]:
    """Register a function that rules on all of a lineage's claims of this name, with no model."""

    def register(rule: Judge) -> Judge:
        _register(JUDGES, name, rule)
        return rule

    return register
