"""How users' files are read and worded. The choices hold for every file of an operation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from tllm.ops.core.errors import InputError

__all__ = ["ReadOptions", "reading"]

Format = Literal["text", "table", "json", "yaml"]
DecimalMark = Literal["point", "comma"]
SpecialTokens = Literal["use", "spell"]
Join = Literal["space", "none"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each field is the flag of about the same name. See docs/data.md."""

    columns: Mapping[str, str] = field(default_factory=dict)  # a column's name, by role
    ignored: tuple[str, ...] = ()
    encoding: str | None = None
    format: Format | None = None
    decimal: DecimalMark | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    special_tokens: SpecialTokens | None = None
    join: Join = "space"
    date: str | None = None  # what a chat template takes for now; by default, the run's start

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding}: unknown. Give one such as windows-1252."
            ) from None

    @property
    def wording(self) -> dict[str, Any]:
        """Those that turn rows into tokens. A step records them, for its audit."""
        return {
            name: getattr(self, name)
            for name in ("template_args", "special_tokens", "join", "date")
        }


_current: ContextVar[ReadOptions | None] = ContextVar("read_options", default=None)
_DEFAULTS = ReadOptions()


def read_options() -> ReadOptions:
    return _current.get() or _DEFAULTS


@contextmanager
def reading(options: ReadOptions) -> Iterator[None]:
    """Operations in the block read their data in this way."""
    token = _current.set(options)
    try:
        yield
    finally:
        _current.reset(token)
