"""Rows and text from the data folder."""

import gzip
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def _text(path: Path) -> str:
    return gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()


def read(path: Path) -> list[Row]:
    """A JSON Lines file, gzipped or not."""
    return list(map(json.loads, _text(path).splitlines()))


def write(path: Path, rows: Iterable[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def wikitext(data: Path, split: str = "test") -> str:
    """Without the markers of the word-level edition."""
    text = _text(data / f"wikitext-2/{split}.txt.gz")
    return re.sub(r" @([-,.])@ ", r"\1", text).replace("<unk> ", "")
