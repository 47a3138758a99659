"""Standard output and error, for when whoever read them has gone."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


class ReaderGoneError(BaseException):
    """Nobody wants the rest of the output. No handler of ordinary failures may take it."""


class Forgiving:
    """A stream that falls silent at the first of some errors."""

    def __init__(self, stream: TextIO, errors: type[OSError], *, stops: bool) -> None:
        self._stream, self._errors, self.stops = stream, errors, stops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except self._errors:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self.stops:
                raise ReaderGoneError from None

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)


@contextmanager
def outliving_readers(*, stops: bool) -> Iterator[Forgiving]:
    """The work goes on without its readers, unless it `stops` with that of the yielded stdout."""
    out = Forgiving(sys.stdout, BrokenPipeError, stops=stops)
    errors = Forgiving(sys.stderr, OSError, stops=False)  # a terminal that hung up gives EIO
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, errors)):
        yield out
