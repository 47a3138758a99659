"""A fitted model on disk, its picture, and sampled user types as a table."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tllm.ops.align.preferences.orders import Floats
from tllm.ops.align.preferences.probit import Probit
from tllm.ops.core.data.tables import spreadsheet_text
from tllm.ops.core.errors import InputError, suggestion
from tllm.ops.core.lifecycle.plots import png
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import check_version

FORMAT_VERSION, _KEY = 1, "tllm_preferences"
_TYPES_HEADER = b"model,sampled_type_1"
_LABELLED = 40


@dataclass(frozen=True)
class Fitted:
    items: list[str]
    model: Probit

    def numbers(self, names: Sequence[str], flag: str) -> list[int]:
        for name in names:
            if name not in self.items:
                raise InputError(f"--{flag}: no item is {name!r}. {suggestion(name, self.items)}")
            if names.count(name) > 1:
                raise InputError(f"--{flag}: {name!r} is given twice.")
        return list(map(self.items.index, names))


def model_bytes(items: Sequence[str], method: str, arrays: Mapping[str, Floats]) -> bytes:
    described = {"format_version": FORMAT_VERSION, "items": list(items), "method": method}
    return save(
        {k: np.ascontiguousarray(v) for k, v in arrays.items()}, {_KEY: json.dumps(described)}
    )


def holds_model(path: Path) -> bool:
    with path.open("rb") as file:
        return _KEY.encode() in file.read(256)


def read_model(place: Place) -> Fitted:
    path = Path(place).expanduser()
    try:
        with safe_open(path, "np") as file:
            described = json.loads(file.metadata()[_KEY])
            check_version(described, path, FORMAT_VERSION)
            items, means = list(map(str, described["items"])), file.get_tensor("means")
            stored = file.get_tensor("covariance") if "covariance" in file.keys() else None  # noqa: SIM118
        if stored is None:
            warn(f"{path} was fitted on pairs, so it treats the items as independent.")
        covariance = (
            Probit(means, np.eye(len(items))).normalised().covariance if stored is None else stored
        )
        if not np.isfinite(covariance + means).all() or covariance.shape != (len(items),) * 2:
            raise ValueError
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is not a whole file from `tllm align preferences`.") from None
    return Fitted(items, Probit(means, covariance))


def types_bytes(items: Sequence[str], scores: Floats) -> bytes:
    """`scores` is [items, types]."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["model", *(f"sampled_type_{n + 1}" for n in range(scores.shape[1]))])
    for name, row in zip(items, scores, strict=True):
        writer.writerow([spreadsheet_text(name), *(f"{score:.6f}" for score in row)])
    return text.getvalue().encode()


def holds_types(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_TYPES_HEADER)) == _TYPES_HEADER


def draw_model(
    items: Sequence[str], model: Probit, interval: Floats | None, correlated: bool, writer: str
) -> bytes:
    from matplotlib.figure import Figure

    size = len(items)
    figure = Figure(figsize=(4 + 6 * correlated, 5.5), layout="constrained")
    means, *others = figure.subplots(
        1, 1 + correlated, squeeze=False, sharey=True, width_ratios=[1, 2][: 1 + correlated]
    )[0]
    means.plot(model.means, range(size), "o", markersize=4)
    if interval is not None:
        means.hlines(range(size), *interval)
    means.set(xlabel="mean utility", ylim=(size - 0.5, -0.5))
    for heat in others:
        shown = heat.imshow(model.correlation, vmin=-1, vmax=1, cmap="RdBu_r", aspect="auto")
        figure.colorbar(shown, label=f"correlation (independent items have {-1 / (size - 1):.2f})")
        if size <= _LABELLED:
            heat.set_xticks(range(size), items, rotation=40, ha="right", parse_math=False)
    if size <= _LABELLED:
        means.set_yticks(range(size), items, parse_math=False)
    return png(figure, writer)
