"""From a path or standard input to text, however the file was compressed and encoded."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from pathlib import Path
from typing import BinaryIO

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn

MAX_FILE_BYTES = 512 * 2**20
_CHUNK = 2**22
_MARKS = (  # UTF-32's mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office document; save it as CSV",
    b"%PDF": "a PDF; save its content as text",
    b"{\\rtf": "rich text (RTF); save it as plain text",
}

Source = str | os.PathLike[str]


def source_name(source: Source) -> str:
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


def read_bytes(source: Source) -> bytes:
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


def decode(data: bytes, name: str) -> str:
    """Text with no byte-order mark and only \\n line ends."""
    for magic, kind in _FOREIGN.items():
        if data.startswith(magic):
            raise InputError(f"{name}: this is {kind}.")
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    encoding = marked or _unmarked_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = _windows_text(data, name, error)
    if "\0" in text:
        raise InputError(f"{name}: this is binary data, not text.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves marks at the starts of lines, and DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _unmarked_encoding(data: bytes) -> str:
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _windows_text(data: bytes, name: str, error: UnicodeDecodeError) -> str:
    line = data.count(b"\n", 0, error.start) + 1
    refusal = InputError(f"{name}:{line}: damaged text or mixed encodings. Save the file as UTF-8.")
    # Valid UTF-8 letters elsewhere mean a mixed file, which any one decoding would garble.
    if error.encoding != "utf-8" or re.search(r"[^\x00-\x7f]", data.decode(errors="ignore")):
        raise refusal from error
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        raise refusal from error
    warn(f"{name} is not UTF-8, so it was read as Windows-1252. Check line {line}.")
    return text
