"""A steering profile: vectors for one model, in a small safetensors file. No torch here."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from pydantic import Field, FiniteFloat, ValidationError

from tllm.ops.core.checkpoints.files import Checkpoint, find_by_weights, open_checkpoint
from tllm.ops.core.errors import InputError, check_choice, first_line
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage import state
from tllm.ops.core.storage.lineage import Stored, check_version
from tllm.ops.core.storage.places import remember_place

if TYPE_CHECKING:  # numpy is slow to import, and --help needs none of it
    import numpy as np
    from numpy.typing import NDArray

PROFILE_VERSION = 1
_KEY = "tllm-profile"  # the only metadata key, since several would be written in random order
_PAIRS = "pairs.json"

Vector: TypeAlias = "NDArray[np.float32]"


class Identity(Stored):
    """The model that a profile was fitted on."""

    name: str  # a hub name, or empty; in profiles of 0.1.0 perhaps a path relative to them
    weights: str
    model_type: str
    depth: int
    width: int


class Gate(Stored):
    """A topic is steered for prompts whose state lies within `threshold` of its centre."""

    layer: int = Field(ge=0)
    reads: Literal["nearest", "last"]  # which of the prompt's tokens
    threshold: FiniteFloat


class Topic(Stored):
    """x ← x - strength · vector, after block `layer`."""

    name: str
    method: str
    layer: int = Field(ge=0)
    strength: FiniteFloat
    gate: Gate | None = None
    held_out: list[tuple[str, str]] = Field(default=[], exclude=True)  # private, so never written


class ProfileManifest(Stored):
    format_version: int = PROFILE_VERSION
    model: Identity
    chat: bool
    topics: list[Topic] = Field(min_length=1)


@dataclass(frozen=True)
class SteeringVector:
    """A topic with its numbers."""

    topic: Topic
    vector: Vector
    centre: "Vector | None" = None  # the gate's
    scale: float = 1.0  # the user's --strength

    @property
    def state_folder(self) -> Path:
        """Where the machine that fitted it keeps what it knows of the pairs."""
        return state.entry("topics", hashlib.sha256(self.vector.tobytes()).hexdigest())

    def keep_pairs(self, records: Iterable[int]) -> None:
        """`records` are the digests of all that it was fitted on."""
        state.keep(self.state_folder / _PAIRS, json.dumps(self.topic.held_out).encode())
        state.keep_records(self.state_folder, records)

    def held_out(self) -> list[tuple[str, str]]:
        """Pairs to measure the effect on again. Another machine has none."""
        kept = self.state_folder / _PAIRS
        return self.topic.held_out or (json.loads(kept.read_bytes()) if kept.exists() else [])

    @property
    def shift(self) -> Vector:
        """What is added to the residual stream."""
        import numpy as np

        return np.float32(-self.topic.strength * self.scale) * self.vector


@dataclass(frozen=True)
class Profile:
    path: Path
    model: Identity
    chat: bool
    directions: list[SteeringVector]

    @property
    def model_reference(self) -> str:
        if not self.model.name:
            found = find_by_weights(self.path, self.model.weights, open_checkpoint, "--model")
            return str(found.folder)
        beside = self.path.parent / self.model.name
        return str(beside) if beside.is_dir() else self.model.name

    def check_model(self, checkpoint: Checkpoint) -> None:
        """Its own model passes. One that tllm derived from it gets a warning."""
        shape, own = checkpoint.architecture, self.model
        fits = (shape.depth, shape.width) == (own.depth, own.width)
        if fits and checkpoint.weights_hash == own.weights:
            return
        if not fits or all(s.weights_before != own.weights for s in checkpoint.lineage.steps):
            name = own.name and f" ({own.name})"
            raise InputError(
                f"{self.path} was fitted on another model{name}, and vectors do not move "
                "between models. Name that one with --model, or run `tllm steer fit` on this one."
            )
        warn(f"{self.path} was fitted on an ancestor of this model. Fit it again to be sure of it.")

    def content(self) -> bytes:
        import numpy as np
        from safetensors.numpy import save

        topics = [direction.topic for direction in self.directions]
        description = ProfileManifest(model=self.model, chat=self.chat, topics=topics)
        tensors = {
            f"{kind}.{index}": np.ascontiguousarray(value)
            for index, direction in enumerate(self.directions)
            for kind, value in (("vector", direction.vector), ("centre", direction.centre))
            if value is not None
        }
        return save(tensors, {_KEY: description.model_dump_json()})


def identify(checkpoint: Checkpoint) -> Identity:
    shape = checkpoint.architecture
    named = checkpoint.base_name if checkpoint.kind == "full" else None
    if not named:
        remember_place(checkpoint.weights_hash, checkpoint.folder)
    return Identity(
        name=named or "",
        weights=checkpoint.weights_hash,
        model_type=shape.model_type,
        depth=shape.depth,
        width=shape.width,
    )


def is_profile(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return _KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def read_profile(source: Place) -> Profile:
    from safetensors import SafetensorError, safe_open

    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{source}: no such file. Make a profile with `tllm steer fit`.")
    if not is_profile(path):
        raise InputError(f"{source} is cut short, or is not a profile from `tllm steer fit`.")
    try:
        with safe_open(path, "numpy") as file:
            content = dict(json.loads(file.metadata()[_KEY]))
            check_version(content, path, PROFILE_VERSION)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stated = ProfileManifest.model_validate(content)
        directions = [_direction(stated, index, tensors) for index in range(len(stated.topics))]
    except (ValueError, TypeError, KeyError, RecursionError, SafetensorError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else None
        raise InputError(
            f"{source}: the profile is damaged ({cause or first_line(error)}). Fit it again."
        ) from error
    return Profile(path, stated.model, stated.chat, directions)


def _direction(
    stated: ProfileManifest, index: int, tensors: Mapping[str, Vector]
) -> SteeringVector:
    import numpy as np

    topic, model = stated.topics[index], stated.model
    found = [tensors[f"{kind}.{index}"] for kind in ("vector", "centre")[: 1 + bool(topic.gate)]]
    if max(topic.layer, topic.gate.layer if topic.gate else 0) >= model.depth or not all(
        v.shape == (model.width,) and v.dtype == np.float32 and np.isfinite(v).all() for v in found
    ):
        raise ValueError(f"the numbers for '{topic.name}' do not fit its model")
    return SteeringVector(topic, found[0], found[1] if topic.gate else None)


def read_profiles(
    sources: Sequence[Place],
    strengths: Sequence[float] = (),
    topics: Collection[str] = (),
    *,
    gate: bool = True,
) -> list[Profile]:
    """The profiles as --profile, --strength, --topic and --no-gate ask for them."""
    import numpy as np

    if not sources and (strengths or topics or not gate):
        raise InputError("--strength, --topic and --no-gate apply to a profile. Add --profile.")
    if len(strengths) not in {0, 1, len(sources)} or not np.isfinite(strengths).all():
        raise InputError("--strength takes one finite number for all profiles, or one for each.")
    profiles = list(map(read_profile, sources))
    for name in topics:
        check_choice("topic", name, {d.topic.name for p in profiles for d in p.directions})
    scales = strengths if len(strengths) > 1 else [*strengths, 1.0][:1] * len(sources)

    def chosen(profile: Profile, scale: float) -> list[SteeringVector]:
        return [
            replace(direction, scale=scale, centre=direction.centre if gate else None)
            for direction in profile.directions
            if not topics or direction.topic.name in topics
        ]

    return [replace(p, directions=chosen(p, s)) for p, s in zip(profiles, scales, strict=True)]


def by_layer(directions: Sequence[SteeringVector]) -> dict[int, Vector]:
    """What the directions add after each block, whatever their gates say."""
    shifts: dict[int, Vector] = {}
    for direction in directions:
        layer = direction.topic.layer
        shifts[layer] = shifts[layer] + direction.shift if layer in shifts else direction.shift
    return shifts
