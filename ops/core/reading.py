"""How users' files are read and worded. The choices hold for every file of an operation."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Annotated, Any, Literal

from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Flag, Settings

__all__ = ["ReadOptions", "reading"]

Format = Literal["text", "table", "json", "yaml"]
DecimalMark = Literal["point", "comma"]
SpecialTokens = Literal["use", "spell"]
Join = Literal["space", "none"]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in {"True", "False"} else text)
    except (ValueError, RecursionError):
        return text


class ReadOptions(Settings):
    """How data is read, and turned into tokens. See docs/data.md."""

    columns: Annotated[Mapping[str, str], Flag("ROLE=NAME", name="column")] = {}
    """Read the column NAME as ROLE."""
    ignored: Annotated[tuple[str, ...], Flag("NAME", name="ignore-column")] = ()
    """Leave this field out."""
    encoding: str | None = None
    """The text encoding, for data that is not Unicode, such as windows-1252."""
    format: Format | None = None
    """The data's format, where its content leaves a doubt."""
    decimal: DecimalMark | None = None
    """The decimal mark, which settles how a number such as 1,287 is read."""
    template_args: Annotated[
        Mapping[str, Any], Flag("NAME=VALUE", name="template-arg", parse=_json_or_text)
    ] = {}
    """A variable for the chat template, such as enable_thinking=true."""
    special_tokens: SpecialTokens | None = None
    """Where data holds a special token: use it as one, or spell it as text."""
    join: Join = "space"
    """What joins a plain prompt to its reply, if neither has a space."""
    date: Annotated[str | None, Flag(hidden=True)] = None
    """What a chat template takes for now. Default: the run's start."""

    def check(self) -> None:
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
_defaults = cache(ReadOptions)


def read_options() -> ReadOptions:
    return _current.get() or _defaults()


@contextmanager
def reading(options: ReadOptions) -> Iterator[None]:
    """Operations in the block read their data in this way.

    Args:
        options: What the data flags would say, such as `ReadOptions(encoding="windows-1252")`.
    """
    token = _current.set(options)
    try:
        yield
    finally:
        _current.reset(token)
