"""The plan as a picture."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tllm.ops.core.lifecycle.plots import plot_file, png
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.publishing import OutputFile
from tllm.ops.dp_tune.budget.batch_size import NEAR, Candidate

if TYPE_CHECKING:
    from tllm.ops.dp_tune.sgd.clip_bound import ProxyStudy

_WRITER = "tllm dp-tune plan"
_NAMED_CLASSES = 25


def destination(place: Place, force: bool) -> OutputFile:
    return plot_file(place, force, _WRITER, "dp")


def draw(
    table: Sequence[Candidate], chosen: int, fewest_steps: int, proxy: "ProxyStudy | None"
) -> bytes:
    from matplotlib.figure import Figure

    count = 1 + bool(proxy) + bool(proxy and proxy.class_weights)
    figure = Figure(figsize=(5 * count, 4), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    _batches(panels[0], table, chosen, fewest_steps)
    if proxy:
        _norms(panels[1], proxy)
    if proxy and proxy.class_weights:
        _classes(panels[2], proxy.class_weights)
    return png(figure, _WRITER)


def _batches(axes: Any, table: Sequence[Candidate], chosen: int, fewest_steps: int) -> None:
    def points(rows: Sequence[Candidate]) -> tuple[list[int], list[float]]:
        return [row.batch_size for row in rows], [row.cumulative_noise for row in rows]

    few = [row for row in table if row.steps < fewest_steps]
    least = min(row.cumulative_noise for row in [r for r in table if r not in few] or table)
    axes.plot(*points(table), "o-")
    if few:
        axes.plot(*points(few), "o", color="silver", label=f"under {fewest_steps} steps")
    axes.axhspan(least, NEAR * least, alpha=0.15, label="near the least")
    axes.axvline(chosen, color="C1", label=f"recommended: {chosen}")
    axes.set(xscale="log", xlabel="expected batch size", ylabel="cumulative noise σ√T")
    sizes, _ = points(table)
    axes.set_xticks(sizes, map(str, sizes), rotation=45)
    axes.minorticks_off()
    axes.legend()


def _norms(axes: Any, proxy: "ProxyStudy") -> None:
    axes.ecdf(proxy.norms)
    axes.axvline(proxy.clip, color="C1", label=f"clipping bound: {proxy.clip:.3g}")
    axes.set(xscale="log", xlabel="gradient norm", ylabel="share of proxy rows below")
    axes.set_xlim(left=max(min(*proxy.norms, proxy.clip) / 2, max(proxy.norms) * 1e-6))
    axes.legend()


def _classes(axes: Any, weights: dict[str, float]) -> None:
    ranked = sorted(weights, key=weights.__getitem__)
    axes.barh(range(len(ranked)), [weights[label] for label in ranked])
    if len(ranked) <= _NAMED_CLASSES:
        axes.set_yticks(range(len(ranked)), [label[:24] for label in ranked], parse_math=False)
    axes.set(xlabel="weight that clipping leaves", ylabel="class")
