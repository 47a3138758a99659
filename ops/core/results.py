"""What an operation returns, and the requirements that a user can place on it."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tllm.ops.core.errors import InputError, suggestion

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_REQUIREMENT = re.compile(
    r"\s*(\w+)\s*(>=|<=|==|!=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*"
)


@dataclass(frozen=True)
class Result:
    """The outcome of an operation.

    Attributes:
        output: The file or folder that was written, if there is one and it met its requirements.
        metrics: What was measured, by name. A metric that was not measured is None.
        details: Everything else that the operation reports.
        warnings: What the user was warned of.
        unmet: A sentence for each check that said no. The command then exits with 3.
        shown: The details that a terminal gets, if not all.
    """

    output: Path | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unmet: list[str] = field(default_factory=list)
    shown: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Requirement:
    """A bound on one metric, such as efficacy>=0.9."""

    metric: str
    comparison: str
    bound: float


def parse_requirements(texts: Sequence[str], metrics: Collection[str]) -> list[Requirement]:
    """Check the requirements before any work, against the metrics that will be reported."""
    requirements = []
    for text in texts:
        match = _REQUIREMENT.fullmatch(text)
        if not match:
            raise InputError(
                f"--require {text!r}: write a metric, a comparison and a number, in quotes "
                "so that the shell leaves it alone, as in 'efficacy>=0.9'."
            )
        if match[1] not in metrics:
            raise InputError(f"--require {text!r}: no such metric. {suggestion(match[1], metrics)}")
        requirements.append(Requirement(match[1], match[2], float(match[3])))
    return requirements


def unmet(requirements: Sequence[Requirement], metrics: Mapping[str, Any]) -> list[str]:
    """One sentence per failed requirement. What was not measured does not pass."""
    failures = []
    for wanted in requirements:
        value = metrics.get(wanted.metric)
        if value is None or not _COMPARISONS[wanted.comparison](value, wanted.bound):
            found = "was not measured" if value is None else f"is {value:g}"
            failures.append(
                f"{wanted.metric} {found}; required {wanted.comparison} {wanted.bound:g}"
            )
    return failures
