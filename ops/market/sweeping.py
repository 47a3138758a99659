"""Solve the market as models arrive one by one, for several numbers of platforms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tllm.ops.core.lifecycle.plots import png
from tllm.ops.core.progress import progress, warn
from tllm.ops.market.game import Game
from tllm.ops.market.reporting import structure, summary
from tllm.ops.market.solving import solve


def sweep(game: Game, counts: Sequence[int], seed: int) -> list[dict[str, Any]]:
    rows = []
    with progress("Sweeping", len(counts) * len(game.models)) as advance:
        for platforms in counts:
            before: float | None = None
            for size, name in enumerate(game.models, 1):
                part = replace(game.among(list(range(size))), platforms=platforms)
                found = summary(part, solution := solve(part, seed))
                if not solution.exhaustive:
                    warn("Some of these games were searched by best response, not exhaustively.")
                welfare = found["welfare"]
                lowers = bool(before and welfare is not None and welfare < before - game.tolerance)
                rows.append(
                    {"platforms": platforms, "pool": size, "arrival": name}
                    | {"structure": structure(solution), "welfare": welfare}
                    | {"optimum": found["optimum"], "lowers_welfare": lowers}
                )
                before = welfare
                advance(1)
    return rows


def draw(rows: Sequence[dict[str, Any]], writer: str) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()

    def points(chosen: Sequence[dict[str, Any]], name: str = "welfare") -> tuple[list[Any], ...]:
        return [row["pool"] for row in chosen], [row[name] for row in chosen]

    for count in dict.fromkeys(row["platforms"] for row in rows):
        own = [row for row in rows if row["platforms"] == count]
        (line,) = axes.plot(*points(own), ".-", label=f"{count} platform(s)")
        axes.plot(*points(own, "optimum"), ":", color=line.get_color(), label="their optimum")
    cycling = [row for row in rows if row["structure"] == "cycling"]
    axes.plot(*points(cycling), "ko", fillstyle="none", label="no equilibrium: mean of the cycle")
    harmful = [row for row in rows if row["lowers_welfare"]]
    axes.plot(*points(harmful), "rv", label="this arrival lowers welfare")
    axes.set(xlabel="models in the pool, in the table's order", ylabel="users' welfare")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize="small")
    return png(figure, writer)
