"""From a path or standard input to text, whether or not the file was compressed."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tllm.ops.core.errors import InputError
from tllm.ops.core.reading import read_options
from tllm.ops.core.settings import Place

MAX_FILE_BYTES = 512 * 2**20
_CHUNK = 2**22
PIECE_CHARACTERS = 2**23
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Office document; unpack it, or save it as CSV or .xlsx",
    b"\xd0\xcf\x11\xe0": "an old Office document; save it as CSV or .xlsx",
    b"%PDF": "a PDF; save its content as text",
    b"{\\rtf": "rich text (RTF); save it as plain text",
}


def source_name(source: Place) -> str:
    """What messages call a source."""
    return "stdin" if source == "-" else os.fspath(source)


def visible_files(folder: Path) -> list[Path]:
    """Not what tools leave in hidden places, which is mostly copies of the rest."""

    def is_visible(path: Path) -> bool:
        return not any(part.startswith((".", "__MACOSX")) for part in path.parts)

    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in files if is_visible(path.relative_to(folder))]


def too_large(name: str) -> InputError:
    return InputError(
        f"{name}: more than {MAX_FILE_BYTES // 2**20} MiB once unpacked. Use a part of it."
    )


def read_bytes(source: Place) -> bytes:
    """The content of a file or of `-`, unpacked if it is gzip."""
    name = source_name(source)
    try:
        if source == "-":
            if sys.stdin.isatty():
                raise InputError("'-' reads standard input, but nothing is piped in.")
            data = _bounded(sys.stdin.buffer, name)
        else:
            with Path(source).expanduser().open("rb") as file:
                data = _bounded(file, name)
        if data.startswith(b"\x1f\x8b"):
            data = _bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: the gzip data is damaged or cut short ({error}).") from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Check the path.") from error
    return data


def _bounded(stream: BinaryIO | gzip.GzipFile, name: str) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(_CHUNK):
        data.write(chunk)
        if data.tell() > MAX_FILE_BYTES:
            raise too_large(name)
    return data.getvalue()


def decoded_pieces(data: bytes, name: str, encoding: str | None) -> Iterator[str]:
    """Text with no byte-order mark and only \\n line ends, cut between lines if it is huge."""
    for magic, kind in _FOREIGN.items():
        if data.startswith(magic):
            raise InputError(f"{name}: this is {kind}.")
    encoding = encoding or json.detect_encoding(data)  # Unicode's, by their marks
    stream = io.TextIOWrapper(io.BytesIO(data), encoding)
    try:
        while piece := stream.read(PIECE_CHARACTERS) + stream.readline(PIECE_CHARACTERS):
            if "\0" in piece:
                raise InputError(f"{name}: this is binary data, not text.")
            yield piece.lstrip("\ufeff").replace("\n\ufeff", "\n")  # joined files keep their marks
    except UnicodeError as error:
        line = data.decode(encoding, "replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(
            f"{name}:{line}: this is not {encoding.removesuffix('-sig').upper()} text. Name its "
            "--encoding, such as windows-1252 (Western), windows-1251 (Cyrillic) or windows-1253 "
            "(Greek), or save it as UTF-8."
        ) from error


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    return "".join(decoded_pieces(data, name, encoding))


def read_text(source: Place) -> str:
    """A data file's text, in the user's --encoding."""
    return decode(read_bytes(source), source_name(source), read_options().encoding)


def lines_of(text: str) -> Iterator[str]:
    """With their ends, and without a second copy of the text."""
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))
