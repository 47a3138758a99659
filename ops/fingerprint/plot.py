"""Similarity as a heat map, beside the layer profile of the closest pairs."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tllm.ops.core.lifecycle.plots import png

_NUMBERED_MODELS, _DRAWN_PAIRS = 12, 8


def _short(name: str) -> str:
    return Path(name).name[-24:]


def draw(metrics: Mapping[str, Any], pairs: Sequence[Mapping[str, Any]], writer: str) -> bytes:
    names, values = list(map(_short, metrics["models"])), metrics["jaccard"]
    side = max(4.5, len(names) / 4)
    figure = Figure(figsize=(2.5 * side + 3, side), layout="constrained")
    heat, layers = figure.subplots(1, 2)
    figure.colorbar(heat.imshow(values, vmin=0, vmax=1, cmap="Blues"), label="Jaccard")
    heat.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
    heat.set_yticks(range(len(names)), names, parse_math=False)
    for a, b in product(range(len(names) * (len(names) <= _NUMBERED_MODELS)), repeat=2):
        colour = "white" if values[a][b] > 0.6 else "black"
        heat.text(b, a, f"{values[a][b]:.2f}", ha="center", va="center", color=colour)
    for pair in sorted(pairs, key=lambda pair: -pair["jaccard"])[:_DRAWN_PAIRS]:
        label = " / ".join(map(_short, pair["models"])).replace("$", r"\$")
        layers.plot(
            list(map(float, pair["profile"])), list(pair["profile"].values()), "o-", label=label
        )
    layers.axhline(pairs[0]["shuffled"], color="grey", linestyle=":", label="shuffled")
    layers.set(xlabel="relative depth", ylabel="Jaccard", ylim=(0, None))
    layers.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return png(figure, writer)
