"""Rows from an .xlsx workbook."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection
from datetime import datetime
from typing import Any

from tllm.ops.core.data.formats import Rows
from tllm.ops.core.data.grids import Grid, find_header, grid_rows, no_header
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.progress import warn
from tllm.ops.core.storage import text_files


def is_workbook(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in data


def _shown(cell: Any) -> str:
    """Its value, with the unit that its format shows. No digit is rounded away."""
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    form = re.sub(r"\[\$([^\]-]*)[^\]]*\]", r"\1", cell.number_format).partition(";")[0]
    if "%" in form:
        return f"{100 * value:.13g}%"
    if currency := re.search("[$€£¥]", form):
        amount = f"{value:.2f}" if "0.00" in form or value % 1 else f"{value:.0f}"
        leads = currency.start() < len(re.split("[0#]", form)[0])
        return currency[0] + amount if leads else f"{amount} {currency[0]}"
    return f"{value:.15g}".zfill(len(form) if set(form) == {"0"} else 0)


def _grid(sheet: Any) -> Grid:
    sheet.reset_dimensions()  # some writers state too small a size
    return ((line, list(map(_shown, row))) for line, row in enumerate(sheet.iter_rows(), 1))


def workbook_rows(data: bytes, name: str, columns: Collection[str]) -> Rows:
    """From the one visible sheet that has the columns."""
    from openpyxl import load_workbook

    try:
        parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
        if sum(part.file_size for part in parts) > text_files.MAX_FILE_BYTES:
            raise text_files.too_large(name)
        with warnings.catch_warnings(action="ignore"):  # of styles, which do not matter here
            book = load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        found = [(s, header[1]) for s in sheets if (header := find_header(_grid(s), columns))]
        if len(found) > 1:
            titles = ", ".join(repr(sheet.title) for sheet, _ in found)
            raise InputError(f"{name}: the sheets {titles} all hold such rows. Hide all but one.")
        if not found:
            yield 1, no_header(columns)
            return
        ((sheet, line),) = found
        if any(other is not sheet and next(_grid(other), None) for other in sheets):
            warn(f"{name}: only the sheet {sheet.title!r} has the columns, so only it was read.")
        yield from grid_rows(_grid(sheet), line)
    except InputError:
        raise
    except Exception as error:  # the library passes on whatever its parsers raise
        raise InputError(f"{name}: damaged workbook ({first_line(error)}).") from error
