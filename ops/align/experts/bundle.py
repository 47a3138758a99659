"""A bundle on disk: its description, its tensors' names, and the model beneath. No torch here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import model_validator

from tllm.ops.align.experts.preferences import Preference, grid, route
from tllm.ops.align.experts.settings import Mixture
from tllm.ops.core.checkpoints.files import Checkpoint, open_named_base
from tllm.ops.core.checkpoints.tensor_files import read_header
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Stored, read_stored

FILE_NAME, WEIGHTS, FORMAT_VERSION = "tllm-experts.json", "experts.safetensors", 1


@dataclass(frozen=True)
class Blend:
    """Shares of experts and of routers, by number."""

    experts: tuple[tuple[int, float], ...] = ()
    routers: tuple[tuple[int, float], ...] = ()


Blends = tuple[tuple[float, Blend], ...]  # forms of the model, weighted in a geometric mean


class BundleManifest(Stored):
    format_version: int = FORMAT_VERSION
    base: str
    base_weights: str
    objectives: list[str]
    experts: list[Preference]  # each objective's own, in order, and then the merged ones
    routers: list[Preference]

    @model_validator(mode="after")
    def _fits(self) -> Self:
        count = len(self.objectives)
        sized = all(len(point) == count for point in self.experts + self.routers)
        if not sized or self.experts[:count] != grid(count, 1):
            raise ValueError("the preferences do not fit the objectives")
        return self

    def members(self, router: Preference) -> list[int]:
        """The experts that a router mixes: those that serve only objectives that it weighs."""
        return [
            number
            for number, expert in enumerate(self.experts)
            if all(weight or not own for weight, own in zip(router, expert, strict=True))
        ]

    def blends(self, preference: Preference, mixture: Mixture) -> Blends:
        own = tuple((number, weight) for number, weight in enumerate(preference) if weight)
        if mixture == "soup":
            return ((1.0, Blend(own)),)
        if mixture == "mod":
            return tuple((weight, Blend(((number, 1.0),))) for number, weight in own)
        routers = self.routers if mixture == "hoe" else []
        # A router takes the place of the expert that was merged for the same preference.
        experts = {n: point for n, point in enumerate(self.experts) if point not in routers}
        shares = route([*experts.values(), *routers], preference)
        fixed, routed = zip(experts, shares, strict=False), enumerate(shares[len(experts) :])
        return ((1.0, Blend(*(tuple(p for p in pairs if p[1]) for pairs in (fixed, routed)))),)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    description: BundleManifest
    base: Checkpoint


def is_bundle(place: Place) -> bool:
    return (Path(place).expanduser() / FILE_NAME).is_file()


def open_bundle(place: Place, base: str | None) -> Bundle:
    if not is_bundle(place):
        raise InputError(f"{place} is not a bundle of experts. `tllm align experts` makes one.")
    folder = Path(place).expanduser().resolve()
    description = read_stored(folder / FILE_NAME, BundleManifest, FORMAT_VERSION)
    read_header(folder / WEIGHTS)
    beneath = open_named_base(folder, description.base, description.base_weights, base)
    return Bundle(folder, description, beneath)
