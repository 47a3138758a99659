"""Fit every method on the same pairs, save the chosen one, and measure on held-out pairs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tllm.ops.align.modalities import adapters, formulas
from tllm.ops.align.modalities.adapters import Adapter, PairedItems, adapted
from tllm.ops.align.modalities.inputs import FILE_NAME, WEIGHTS, describe
from tllm.ops.align.modalities.settings import METHODS, ModalitySettings
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.lifecycle.method import Findings, Method
from tllm.ops.core.lifecycle.outputs import Origin, origin_of
from tllm.ops.core.lifecycle.plots import png
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.models.loading import load_tensors
from tllm.ops.core.models.saving import save_tensors
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage.lineage import write_stored
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.text.samples import hold_out
from tllm.ops.core.uncertainty import Estimate, Estimates, mean_of, uncertainty, values

_PLOT = "gap.png"
_MOST_HELD_OUT = 1000


def items(*arrays: Any) -> list[Tensor]:
    """Precomputed embeddings, as items with no tokens."""
    rows = (normalize(torch.from_numpy(array)).split(1) for array in arrays if array is not None)
    return [row for part in rows for row in part]


def split(whole: PairedItems, seed: int, device: torch.device) -> tuple[PairedItems, PairedItems]:
    """A fifth of the paired images are held out, with all their captions."""
    paired = sorted(set(whole.owners))
    unseen = set(hold_out(paired, min(len(paired) // 5, _MOST_HELD_OUT), seed)[1])

    def part(held: bool) -> PairedItems:
        images = [row for row in range(len(whole.images)) if (row in unseen) == held]
        places = {row: place for place, row in enumerate(images)}
        texts = [row for row, owner in enumerate(whole.owners) if owner in places]
        owners = [places[whole.owners[row]] for row in texts]
        texts += [] if held else range(len(whole.owners), len(whole.texts))
        return PairedItems(
            [whole.images[row].to(device) for row in images],
            [whole.texts[row].to(device) for row in texts],
            owners,
        )

    return part(False), part(True)


def measure(adapter: Adapter, unseen: PairedItems, sigma: float) -> Estimates:
    images, texts = unseen.stacked()
    texts = adapted(adapter, texts)
    places = formulas.ranks(images, texts, unseen.owners)
    return {
        "gap": Estimate(formulas.gap(images, texts), len(texts)),
        "divergence": Estimate(float(formulas.cs_divergence(images, texts, sigma)), len(texts)),
    } | {f"recall_at_{k}": mean_of((places <= k).tolist()) for k in (1, 5)}


def _draw(unseen: PairedItems, stages: Sequence[tuple[str, Adapter]], sigma: float) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2 * len(stages), 4.2), layout="constrained")
    images, texts = unseen.stacked()
    for axes, (name, adapter) in zip(figure.subplots(1, len(stages)), stages, strict=True):
        both = torch.cat([images, adapted(adapter, texts)]).cpu()
        flat = both @ torch.linalg.svd(both - both.mean(0), full_matrices=False)[2][:2].T
        for points, side in zip(
            flat.split([len(images), len(texts)]), ("images", "texts"), strict=True
        ):
            axes.scatter(*points.T.numpy(), s=10, label=side)
        found = values(measure(adapter, unseen, sigma))
        title = f"{name}: gap {found['gap']:.2f}, recall@5 {found['recall_at_5']:.2f}"
        axes.set(title=title, xlabel="first principal axis", ylabel="second")
    figure.axes[0].legend()
    return png(figure, "tllm align modalities")


class AdapterFit(Method[Origin]):
    def __init__(
        self,
        embedded: Callable[[], tuple[PairedItems, bool]],
        pairs: int,
        encoders: Mapping[str, ModelFiles],
        settings: ModalitySettings,
        options: RunOptions,
    ) -> None:
        """`embedded` runs the encoders, and says whether the two sides share a space."""
        self._embedded, self._pairs, self._encoders = embedded, pairs, encoders
        self._settings, self._options = settings, options
        self.source, self.settings = Origin(""), settings.model_dump()

    def plan(self) -> dict[str, Any]:
        return {"pairs": self._pairs, "plan": self.settings}

    def run(self, space: Workspace) -> Origin:
        settings, seed, (paired, shared) = self._settings, self._options.seed, self._embedded()
        self._device = choose_device(self._options.device)
        taught, self._unseen = split(paired, seed, self._device)
        start = adapters.untrained(taught, settings.hidden, shared, seed)
        self._fitted = fitted = {"before": start}
        for method in METHODS if settings.baselines else (settings.method,):
            if method == "procrustes":
                fitted[method] = adapters.procrustes(taught)
            elif method == "shift":
                plain = fitted.get("infonce") or adapters.trained(
                    start, taught, "infonce", settings, seed
                )
                fitted[method] = adapters.shifted(plain, taught)
            else:
                fitted[method] = adapters.trained(start, taught, method, settings, seed)
        save_tensors(space.staged / WEIGHTS, fitted[settings.method])
        write_stored(space.staged / FILE_NAME, describe(self._encoders))
        return origin_of(space.staged / WEIGHTS)

    def measure(self, saved: Origin, space: Workspace) -> Findings:
        settings, fitted, unseen = self._settings, self._fitted, self._unseen
        folder, device = space.staged, self._device
        fitted[settings.method] = {
            k: v.to(device) for k, v in load_tensors(folder / WEIGHTS).items()
        }
        found = {name: measure(adapter, unseen, settings.sigma) for name, adapter in fitted.items()}
        shown = dict.fromkeys(
            name for name in ("before", "infonce", settings.method) if name in fitted
        )
        (folder / _PLOT).write_bytes(
            _draw(unseen, [(name, fitted[name]) for name in shown], settings.sigma)
        )
        chosen = found[settings.method] | {f"{k}_before": v for k, v in found["before"].items()}
        table = [{"method": name} | values(figures) for name, figures in found.items()]
        recalls = {name: value for name, value in chosen.items() if name.startswith("recall")}
        return Findings(
            values(chosen), [], {"table": table} | uncertainty(recalls), files={"plot": _PLOT}
        )
