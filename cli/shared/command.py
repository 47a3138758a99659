"""A command's registration. It names its operation, which is imported only when it is needed."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any

from tllm.cli.shared.output import show_row
from tllm.ops.core.results import Result


class Purpose(Enum):
    """The headings of `tllm --help`."""

    CORRECT = "Correct and forget"
    TRAIN = "Steer and train"
    PROVE = "Prove ownership"
    RUN = "Run and serve"
    CHECK = "Check a model"
    STUDY = "Study a market"


@dataclass(frozen=True)
class Streamed:
    """The result of a command that has printed rows, so that no result line follows them."""

    result: Result
    text: str | None = None  # to be printed in its place


@dataclass(frozen=True)
class Invocation:
    """An operation with the arguments that the user's flags make."""

    operation: Callable[..., Result]
    arguments: dict[str, Any]
    flags: Mapping[str, Any]  # those that were given, as typed
    as_json: bool

    def call(self, **more: Any) -> Result:
        return self.operation(**(self.arguments | more))

    def stream(self, **more: Any) -> Result | Streamed:
        """For an operation that hands its rows to `emit`."""
        result = self.call(**(more or {"emit": show_row}))
        return result if self.flags.get("dry_run") else Streamed(result)


@dataclass(frozen=True)
class Command:
    """One command. Its flags come from the operation's arguments and settings.

    Attributes:
        name: What follows `tllm`. A command whose name extends this one is its subcommand.
        operation: Such as "tllm.ops.edit:edit_facts". A mere group of commands has none.
        summary: Its first sentence is the command's line in a list of commands.
        example: Shell that shows it at work, and what its input looks like.
        main: The flags that help shows first, with spaces between.
        purpose: The heading of a top-level command in `tllm --help`.
        defaults: For arguments that Python callers must give, such as `out`.
        reads_data: Whether it has the data flags.
        uses_model: Whether, with these flags, an absent --model means the default model.
        run: Calls the operation, and shows anything other than a result.
    """

    name: str
    operation: str | None
    _: KW_ONLY
    summary: str
    example: str
    main: str = ""
    purpose: Purpose | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    reads_data: bool = True
    uses_model: Callable[[Mapping[str, Any]], bool] = lambda _: True
    run: Callable[[Invocation], Result | Streamed] = Invocation.call

    @property
    def first_sentence(self) -> str:
        return self.summary.partition(". ")[0].rstrip(".") + "."
