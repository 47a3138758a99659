"""Numbers as people write them."""

import math
import re

from tllm.ops.core.reading import DecimalMark

_GROUPED = {
    "point": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?%?"),
    "comma": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?%?"),
}
_PLAIN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?%?")


def _bare(text: str) -> str:
    return re.sub(r"\s", "", text).replace("\u2212", "-")


def parse_number(text: str, mark: DecimalMark | None = None) -> float | None:
    """A finite number as a spreadsheet writes it: 0.5, 0,5, 50 %, 5e-1 or 1,234.5.

    With no decimal `mark` given, a lone point or comma is one. See `doubt_about`.
    """
    text = _bare(text)
    for decimal, grouping in (("point", ","), ("comma", ".")):
        may_group = mark == decimal or (mark is None and not _PLAIN.fullmatch(text))
        if may_group and _GROUPED[decimal].fullmatch(text):
            text = text.replace(grouping, "")
            break
    if not _PLAIN.fullmatch(text):
        return None
    number = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    return number if math.isfinite(number) else None


def doubt_about(text: str, mark: str = ",") -> str | None:
    """Why a number whose one `mark` has three digits after it cannot be read."""
    if not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}%?", text := _bare(text)):
        return None
    name = "comma" if mark == "," else "point"
    return (
        f"the {name} in {text} is ambiguous: it may be {text.replace(mark, '')} or "
        f"{text.replace(mark, '.')}. Name the decimal mark: --decimal point or --decimal comma."
    )
