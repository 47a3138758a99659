"""The evidence of descent by layer, for a reader who is no specialist."""

import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tllm.ops.core.lifecycle.plots import png
from tllm.ops.fingerprint.descent.start import LayerMatch
from tllm.ops.fingerprint.descent.update import DERIVED, UNRELATED, Carried
from tllm.ops.fingerprint.descent.verdicts import Finding

_STRONG, _WEAK, _NONE, _BAND = "#b2182b", "#f4a582", "#8c8c8c", "#c6dbef"
_SHARED = "#4292c6"  # a match that accuses nobody
_HEADLINES = {
    "detected": "Detected: the suspect and your model are related",
    "not detected": "Not detected: no evidence that the suspect comes from your model",
    "inconclusive": "Inconclusive: the weights do not settle it",
}


def _bars(axes: Any, kinds: dict[tuple[str, str], dict[int, float]]) -> None:
    """Heights by layer, under their label and colour. A dot shows a bar that has no height."""
    for (label, colour), heights in kinds.items():
        if shown := [min(max(height, 0), 1.1) for height in heights.values()]:
            axes.bar(list(heights), shown, color=colour, label=label, zorder=2)
            flat = [n for n, height in zip(heights, shown, strict=True) if height < 0.01]
            axes.plot(flat, [0] * len(flat), "s", color=colour, markersize=4, clip_on=False)
    axes.set(xlabel="Layer of your model", ylim=(0, 1.15))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _start(axes: Any, layers: list[LayerMatch], has_base: bool) -> None:
    note = "Any fine-tune of the base scores high." if has_base else "Unrelated ones score near 0%."
    axes.set_title(f"Did the two models begin as one? {note}", loc="left")
    axes.set_ylabel("Likeness to the suspect")
    kinds = [
        ("The layer is in the suspect", _SHARED if has_base else _STRONG),
        ("A trace, too strong for chance", _WEAK),
        ("No more than chance", _NONE),
    ]
    heights: dict[tuple[str, str], dict[int, float]] = {kind: {} for kind in kinds}
    for match in layers:
        heights[kinds[2 - match.related - match.found]][match.layer] = match.similarity
    _bars(axes, heights)


def _changes(axes: Any, changes: dict[int, Carried]) -> None:
    axes.set_title("Does the suspect carry the changes that you made to the base?", loc="left")
    axes.set_ylabel("Share of your changes")
    axes.axhspan(0, UNRELATED, color=_BAND, label="Others' fine-tunes\nusually stay here")
    axes.axhline(DERIVED, color="black", linestyle="--", label="A copy is above this")
    shares = {layer: found.detail.value for layer, found in changes.items()}
    above = {layer: share for layer, share in shares.items() if share > DERIVED}
    below = {layer: share for layer, share in shares.items() if layer not in above}
    _bars(axes, {("Carried", _STRONG): above, ("Not carried", _NONE): below})


def draw(finding: Finding, names: tuple[str, str], writer: str, *, has_base: bool) -> bytes:
    panels = bool(finding.start) + bool(finding.changes)
    figure = Figure(figsize=(10, 1.8 + 2.8 * panels), layout="constrained")
    words, *rest = figure.subplots(1 + panels, squeeze=False, height_ratios=[1] + [2] * panels)[
        :, 0
    ]
    figure.suptitle(_HEADLINES[finding.verdict], weight="bold", size=14)
    reason = finding.reason[0].upper() + finding.reason[1:]
    lines = [f"Your model: {names[0]}", f"Suspect: {names[1]}", "", *textwrap.wrap(reason, 100)]
    words.text(0, 1, "\n".join(lines), va="top", parse_math=False, in_layout=False)
    words.set_axis_off()
    if finding.start:
        _start(rest[0], finding.start.layers, has_base)
        if finding.changes:
            rest[1].sharex(rest[0])
            _changes(rest[1], finding.changes)
    return png(figure, writer)
