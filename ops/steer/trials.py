"""Score the same examples under many shifts. The blocks below a shift run only once."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.forward import final_states, final_states_after, steered, tracing
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, batches, pack
from tllm.ops.core.text.examples import Example

Shifts = Mapping[int, Tensor]  # [d] by layer


class _Batch:
    def __init__(self, model: Model, examples: Sequence[Example], layers: Sequence[int]) -> None:
        self._model, self._tree = model, pack([example.tokens[:-1] for example in examples])
        paths = zip(examples, self._tree.paths, strict=True)
        self._nodes = [path[at - 1] for example, path in paths for at in example.scored]
        self.labels = torch.tensor([label for example in examples for label in example.labels])
        with tracing(model, layers, projections=False) as found:
            final = final_states(model, self._tree)
        self._states, self.before = found.states, self._log_probs(final)

    def after(self, shifts: Shifts) -> Tensor:
        first = min(shifts)
        with steered(self._model, shifts):
            final = final_states_after(self._model, self._tree, first, self._states[first])
        return self._log_probs(final)

    def _log_probs(self, final: Tensor) -> Tensor:
        return self._model.logits(final[self._nodes]).log_softmax(1)


class ShiftScorer:
    """Shifts may name any of `layers`."""

    @torch.no_grad()
    def __init__(self, model: Model, examples: Sequence[Example], layers: Sequence[int]) -> None:
        groups = list(batches([example.tokens for example in examples], PACK_NODES))
        self._batches = [_Batch(model, [examples[i] for i in group], layers) for group in groups]
        self._counts = [len(examples[i].scored) for group in groups for i in group]

    @torch.no_grad()
    def _changes(self, shifts: Shifts) -> Iterator[tuple[_Batch, Tensor]]:
        for batch in self._batches:
            yield batch, batch.before - batch.after(shifts)

    def costs(self, shifts: Shifts) -> tuple[float, float]:
        """KL(unsteered ‖ steered) and the rise in loss, both in nats a token."""
        divergence = rise = 0.0
        for batch, change in self._changes(shifts):
            divergence += float((batch.before.exp() * change).sum())
            rise += float(change[range(len(change)), batch.labels].sum())
        return divergence / sum(self._counts), rise / sum(self._counts)

    def rises(self, shifts: Shifts) -> list[float]:
        """How much each example's loss a token goes up, in no particular order."""
        parts = [change[range(len(change)), b.labels] for b, change in self._changes(shifts)]
        return [float(rise.mean()) for rise in torch.cat(parts).split(self._counts)]
