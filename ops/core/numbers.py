"""Numbers as people write them."""

import math
import re


def parse_number(text: str) -> float | None:
    """A finite number as a spreadsheet writes it: 0.5, 0,5, 50 % or 5e-1."""
    text = re.sub(r"\s", "", text).replace("\u2212", "-")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?%?", text):
        return None
    number = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    return number if math.isfinite(number) else None
