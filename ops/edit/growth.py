"""The blocks that edits add to a model: which it has, which this edit needs, and adding those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.checkpoints.depth import restacked
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.insertion import Insertion
from tllm.ops.core.models.loading import load_model, skeleton
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.saving import round_adapter, saved_size
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.edit.bank.layout import ANSWERS
from tllm.ops.edit.inputs import EditJob

# By role, the original layer that each block follows: four blocks after layer 3 are [3] * 4.
Needs = Mapping[str, Sequence[int]]
Loader = Callable[[], tuple[EditJob, Model]]


def original_layers(shape: Architecture, added: Mapping[str, Sequence[int]]) -> list[int]:
    """The numbers that the layers which no edit added have now."""
    return sorted(set(range(shape.depth)).difference(*added.values()))


def without_added(shape: Architecture, added: Mapping[str, Sequence[int]]) -> Architecture:
    """The shape of the model before any edit added to it."""
    layers = original_layers(shape, added)
    return replace(
        shape,
        blocks=tuple(shape.blocks[layer] for layer in layers),
        projections=tuple(shape.projections[layer] for layer in layers),
    )


class Growth:
    """What an edit adds to its source, which may be nothing. Making one reads no weights."""

    def __init__(self, job: EditJob, needs: Needs) -> None:
        """The blocks that a role has already count as the first that it needs."""
        self._job, had = job, job.added_blocks
        missing = [
            (role, layer)
            for role in sorted(needs, key=lambda role: role == ANSWERS)
            for layer in needs[role][len(had.get(role, ())) :]
        ]
        if missing and not job.settings.grow:
            raise InputError(
                f"These facts need {len(missing)} more block(s) than the model has. "
                "Add --grow, which makes the model larger."
            )
        places = [self._place(role, layer) for role, layer in missing]
        # At one place, a block that continues a role's run comes before any other.
        order = sorted(
            range(len(missing)), key=lambda i: places[i] not in had.get(missing[i][0], ())
        )
        order.sort(key=lambda i: missing[i][0] == ANSWERS)
        self._insertion = Insertion(job.checkpoint, [places[i] for i in order]) if order else None
        self.blocks = {role: self._moved(layers) for role, layers in had.items()}
        for i, layer in (
            sorted(zip(order, self._insertion.added, strict=True)) if self._insertion else ()
        ):
            self.blocks.setdefault(missing[i][0], []).append(layer)

    def _place(self, role: str, original: int) -> int:
        """The source's layer that a new block follows."""
        shape, had = self._job.checkpoint.architecture, self._job.added_blocks
        if role == ANSWERS:  # these blocks are always the last
            return shape.depth - 1
        starts = [*original_layers(shape, had), shape.depth]
        here = range(starts[original], starts[original + 1])
        own = [layer for layer in here if layer in had.get(role, ())]
        return max(own or [layer for layer in here if layer not in had.get(ANSWERS, ())])

    def _moved(self, layers: Sequence[int]) -> list[int]:
        return [self._insertion.kept[layer] if self._insertion else layer for layer in layers]

    @property
    def new_parameters(self) -> int:
        """Those that this edit adds."""
        return self._insertion.parameters if self._insertion else 0

    def needed_bytes(self) -> int:
        """Of disk: the output, and the copy with empty blocks that is edited."""
        job = self._job
        if self._insertion is None:
            return 0 if job.patch else saved_size(job.checkpoint, job.options.dtype)
        grown = replace(job.checkpoint, base_tensors=self._insertion.tensors, patched={})
        return saved_size(grown, job.options.dtype) + saved_size(grown, "auto")

    def details(self) -> dict[str, Any]:
        """The blocks that all edits so far have added, and their size as a share of the rest."""
        source = self._insertion or self._job.checkpoint
        net = self._insertion.skeleton if self._insertion else skeleton(self._job.checkpoint)
        names = [source.architecture.blocks[n] for own in self.blocks.values() for n in own]
        added = sum(p.numel() for name in names for p in net.get_submodule(name).parameters())
        share = added / (net.num_parameters() - added)
        return {"added_blocks": self.blocks, "added_parameters": share}

    @contextmanager
    def loader(self, space: Workspace) -> Iterator[Loader]:
        """What loads the model to edit, with the job as if that model had been its source."""
        with TemporaryDirectory(dir=None if ranks.rank() else space.staged) as folder:
            yield lambda: self._load(Path(folder))

    def _load(self, folder: Path) -> tuple[EditJob, Model]:
        job = self._job
        if self._insertion is None:
            model = load_model(job.checkpoint, job.options)
            round_adapter(model, job.checkpoint, job.options.dtype)
            return job, model
        grown, model = self._insertion.load(folder, job.options)
        units = dict(zip(self._moved(list(job.gate_units)), job.gate_units.values(), strict=True))
        return replace(job, checkpoint=grown, added_blocks=self.blocks, gate_units=units), model

    def original_config(self) -> dict[str, Any]:
        """The source's config as it was before any edit added blocks."""
        checkpoint, shape = self._job.checkpoint, self._job.checkpoint.architecture
        if not self._job.added_blocks:
            return checkpoint.config
        layers = original_layers(shape, self._job.added_blocks)
        return restacked(checkpoint.config, shape.depth, layers)

    def store(self, own: Path, borrowed: Path) -> Store:
        if not self.blocks:
            return Store(own, borrowed)
        return _GrownStore(own, borrowed, cache.digest(self.blocks))


@dataclass(frozen=True)
class _GrownStore(Store):
    """Samples and the bank's states are the original model's. The rest is filed by the layout."""

    layout: str

    def _filed(self, name: str) -> str:
        return name if name.startswith(("samples-", "bank-")) else f"grown-{self.layout}-{name}"

    def holds(self, pattern: str) -> bool:
        return super().holds(self._filed(pattern))

    def recall(self, name: str) -> dict[str, Tensor] | None:
        return super().recall(self._filed(name))

    def remember(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        super().remember(self._filed(name), tensors)
