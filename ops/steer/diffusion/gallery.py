"""Sample every setting from shared seeds, and write the images, their grid and their table."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as pillow
from PIL import ImageDraw

from tllm.ops.core.data.images import Image
from tllm.ops.core.lifecycle.method import Findings, Method
from tllm.ops.core.lifecycle.outputs import Origin
from tllm.ops.core.progress import progress
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.uncertainty import mean_of
from tllm.ops.steer.diffusion.sampler import Sampler
from tllm.ops.steer.diffusion.settings import DiffusionSettings

Case = tuple[str | None, int]  # a prompt, if the pipeline takes one, and a seed
Reward = Callable[[Image, str | None], float]
GRID, TABLE = "grid.png", "table.csv"
_CELL, _MARGIN, _MOST_COLUMNS = 128, 64, 16


def _pixels(image: Image) -> Any:
    return np.asarray(image, dtype=np.float64) / 255


def brightness(image: Image, _: str | None) -> float:
    return float(_pixels(image).mean())


def _label(point: Sequence[float]) -> str:
    return "+".join(f"{strength:g}" for strength in point)


def _grid(rows: dict[str, list[Image]]) -> Image:
    columns = min(max(map(len, rows.values())), _MOST_COLUMNS)
    sheet = pillow.new("RGB", (_MARGIN + columns * _CELL, len(rows) * _CELL), "white")
    for row, (label, images) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((4, (row + 0.45) * _CELL), label, "black")
        for column, image in enumerate(images[:columns]):
            way = pillow.Resampling.NEAREST if image.width < _CELL else pillow.Resampling.LANCZOS
            sheet.paste(
                image.resize((_CELL - 2,) * 2, way), (_MARGIN + column * _CELL, row * _CELL)
            )
    return sheet


def write_gallery(
    sampler: Sampler,
    points: Sequence[tuple[float, ...]],
    cases: Sequence[Case],
    reward: Reward | None,
    settings: DiffusionSettings,
    folder: Path,
) -> list[dict[str, Any]]:
    """Gives the table. Distance is the RMS difference in pixels from the reference's same seed."""
    for point in points:
        if min(1 - sum(point), *point) < 0:  # only these can lack a variance, so try them first
            sampler(point, cases[:1], min(settings.steps, 3))
    rows: dict[str, list[Image]] = {_label(point): [] for point in points}
    with progress("Sampling", len(points) * len(cases)) as advance:
        for point in points:
            for at in range(0, len(cases), settings.batch_size):
                made = sampler(point, cases[at : at + settings.batch_size], settings.steps)
                rows[_label(point)] += made
                advance(len(made))
    starts, table = rows.get(_label([0.0] * len(points[0]))), []
    for label, images in rows.items():
        for number, image in enumerate(images):
            image.save(folder / f"strength-{label}-{number}.png")
        pairs = zip(images, cases, strict=True)
        gained = reward and mean_of([reward(image, prompt) for image, (prompt, _) in pairs])
        gaps = [_pixels(a) - _pixels(b) for a, b in zip(images, starts or [], strict=False)]
        table.append(
            {
                "strength": label,
                "reward": gained and gained.value,
                "reward_error": gained and gained.standard_error,
                "distance": float(np.mean([np.sqrt((g**2).mean()) for g in gaps]))
                if gaps
                else None,
            }
        )
    _grid(rows).save(folder / GRID)
    with (folder / TABLE).open("w", newline="", encoding="ascii") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)
    return table


class Gallery(Method[Origin]):
    """It changes no weights. `hashes` are the reference's, and then the anchors'."""

    def __init__(
        self,
        sampler: Callable[[], Sampler],
        hashes: Sequence[str],
        points: Sequence[tuple[float, ...]],
        cases: Sequence[tuple[str | None, int]],
        reward: Callable[[Any, str | None], float] | None,
        settings: DiffusionSettings,
    ) -> None:
        self._sampler, self._points, self._cases = sampler, points, cases
        self._reward, self._settings, self._images = reward, settings, len(cases) * len(points)
        self.source = Origin(hashes[0])
        self.settings = settings.model_dump() | {"anchors": hashes[1:]}

    def plan(self) -> dict[str, Any]:
        return {"strengths": self._points, "images": self._images}

    def run(self, space: Workspace) -> Origin:
        sampler = self._sampler()
        self._method = sampler.method
        self._table = write_gallery(
            sampler, self._points, self._cases, self._reward, self._settings, space.staged
        )
        return Origin(self.source.weights_hash)

    def measure(self, saved: Origin, space: Workspace) -> Findings:
        first, last = self._table[0], self._table[-1]
        gain = last["reward"] - first["reward"] if self._reward and last is not first else None
        metrics = {"images": self._images, "reward_gain": gain}
        metrics |= {"reward": last["reward"], "distance": last["distance"]}
        details = {"method": self._method, "table": self._table}
        return Findings(metrics, [], details, files={"grid": GRID, "csv": TABLE})
