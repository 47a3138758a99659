"""A model in training. It gives gradients and readings of a batch, however that is shared out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tllm.ops.core import ranks
from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.models.devices import is_out_of_memory, to_float64
from tllm.ops.core.models.forward import checkpoint_blocks
from tllm.ops.core.models.likelihood import LOG_PROBS, OutputSpec, run_examples
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import micro_batches
from tllm.ops.core.training.parallel import Parallel, local, whole
from tllm.ops.core.training.parameters import unfreeze
from tllm.ops.core.training.settings import TrainPlan

Vector = list[Tensor]  # a value for each trainable tensor; under FSDP, for this rank's shards


@dataclass(frozen=True)
class ModelOutput:
    """What the model made of some examples, at each of their scored tokens."""

    rows: list[int]  # their places in the batch
    log_probs: Sequence[Tensor]  # each [tokens]
    states: Sequence[Tensor]  # each [tokens, layers, d]

    def sums(self) -> Tensor:
        """Each example's log-probability."""
        return torch.stack([row.sum() for row in self.log_probs])


# A micro-batch's part of the batch's loss. The parts are summed, so a mean divides by the whole
# batch's count.
Loss = Callable[[ModelOutput], Tensor]
Runner = Callable[
    [Model, Sequence[Example], OutputSpec], tuple[Tensor, Tensor]
]  # as `run_examples`


class _Pass(nn.Module):
    """DDP and FSDP hook into a module's `forward`, so the whole pass must be one."""

    def __init__(self, model: Model, runner: Runner) -> None:
        super().__init__()
        self.net, self._model, self._runner = model.net, model, runner

    def forward(self, examples: Sequence[Example], wanted: OutputSpec) -> tuple[Tensor, Tensor]:
        return self._runner(self._model, examples, wanted)


class TrainableModel:
    """Takes the model over. Every rank must make the same calls, and gets the same answers.

    With `prepared`, the caller has already made trainable what is to be tuned.
    """

    def __init__(
        self,
        model: Model,
        plan: TrainPlan,
        seed: int,
        *,
        checkpointing: bool = False,
        runner: Runner = run_examples,
        prepared: bool = False,
    ) -> None:
        self.model, self._budget = model, plan.micro_batch_tokens
        self.tokens_seen = 0
        if not prepared:
            unfreeze(model.net, model.architecture, plan, seed)
        if checkpointing:
            checkpoint_blocks(model)
        self._parallel = Parallel(_Pass(model, runner), model.blocks, model.device)
        self._parameters = {n: p for n, p in model.net.named_parameters() if p.requires_grad}
        if not self._parameters:
            raise InputError("No parameter is trainable. Check --lora-targets.")

    def close(self) -> None:
        """Call this before leaving the process group."""
        self._parallel.close()

    @property
    def sharded(self) -> bool:
        return self._parallel.sharded

    @property
    def size(self) -> int:
        """How many numbers are tuned."""
        return sum(parameter.numel() for parameter in self._parameters.values())

    @property
    def weights(self) -> Vector:
        """The trainable values themselves, to change in place."""
        return list(map(local, self._parameters.values()))

    def tuned(self) -> dict[str, Tensor]:
        """The trainable parameters themselves, by name. Shards are gathered, for rank 0 alone."""
        if not self.sharded:
            return {name: parameter.detach() for name, parameter in self._parameters.items()}
        gathered = ((name, whole(parameter)) for name, parameter in self._parameters.items())
        return {name: value for name, value in gathered if ranks.rank() == 0}

    def copy(self) -> Vector:
        return [weight.clone() for weight in self.weights]

    def assign(self, values: Vector) -> None:
        torch._foreach_copy_(self.weights, values)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Undo, exactly, whatever the block does to the weights."""
        saved = self.copy()
        try:
            yield
        finally:
            self.assign(saved)

    def dots(self, first: Vector, second: Vector) -> Tensor:
        """The inner product of each pair of tensors, over all shards."""
        products = [a.flatten() @ b.flatten() for a, b in zip(first, second, strict=True)]
        found = to_float64(torch.stack([product.to(self.model.device) for product in products]))
        return ranks.total(found) if self.sharded else found

    def norm(self, vector: Vector) -> float:
        return float(self.dots(vector, vector).sum().sqrt())

    def gradient(
        self,
        examples: Sequence[Example],
        loss: Loss,
        wanted: OutputSpec = LOG_PROBS,
        together: int = 1,
    ) -> tuple[float, Vector]:
        """The batch's loss and its gradient. Runs of `together` examples share a micro-batch."""
        while True:
            try:
                value = self._accumulate(examples, loss, wanted, together)
                break
            except Exception as error:
                # Ranks would fall out of step if one of them cut its batches alone.
                if not is_out_of_memory(error):
                    raise
                if ranks.world_size() > 1 or self._budget < min(len(e.tokens) for e in examples):
                    raise RunError(
                        "Out of memory. Try --gradient-checkpointing, --lora-rank 16, or a "
                        "lower --micro-batch-tokens."
                    ) from error
            self._take_gradient()
            self._budget //= 2
            warn(f"Memory ran out, so micro-batches were cut to {self._budget} tokens.")
        self.tokens_seen += sum(len(example.tokens) for example in examples)
        return value, self._take_gradient()

    @torch.no_grad()
    def read(
        self, examples: Sequence[Example], wanted: OutputSpec = LOG_PROBS, task: str | None = None
    ) -> ModelOutput:
        """The whole batch's reading, with no gradient. Progress is shown if it has a `task`."""
        counts, device = [len(example.scored) for example in examples], self.model.device
        entries = [self.model.architecture.vocabulary] * wanted.whole
        entries += [2 + 2 * wanted.top] * bool(wanted.top)
        scores = torch.zeros(sum(counts), *entries, device=device)
        states = scores.new_zeros(len(scores), len(wanted.layers), self.model.architecture.width)
        found = ModelOutput(list(range(len(examples))), scores.split(counts), states.split(counts))
        mine = self._my_micro_batches(examples, 1)
        with progress(task, len(mine)) as advance:
            for rows in mine:
                part = self._run(examples, rows or [0], wanted)
                for index, row in enumerate(rows):
                    found.log_probs[row].copy_(part.log_probs[index])
                    found.states[row].copy_(part.states[index])
                advance(1)
        ranks.total(scores)
        if wanted.layers:
            ranks.total(states)
        return found

    def _my_micro_batches(self, examples: Sequence[Example], together: int) -> list[list[int]]:
        starts = range(0, len(examples), together)
        lengths = [sum(len(e.tokens) for e in examples[at : at + together]) for at in starts]
        groups = ranks.my_share(micro_batches(lengths, self._budget, ranks.world_size()))
        return [[starts[unit] + i for unit in group for i in range(together)] for group in groups]

    def _run(self, examples: Sequence[Example], rows: list[int], wanted: OutputSpec) -> ModelOutput:
        chosen = [examples[row] for row in rows]
        scores, states = self._parallel(chosen, wanted)
        counts = [len(example.scored) for example in chosen]
        return ModelOutput(rows, scores.split(counts), states.split(counts))

    def _accumulate(
        self, examples: Sequence[Example], loss: Loss, wanted: OutputSpec, together: int
    ) -> float:
        total = torch.zeros(1, dtype=torch.float64)
        mine = self._my_micro_batches(examples, together)
        for index, rows in enumerate(mine, 1):
            with self._parallel.accumulating(last=index == len(mine)):
                # A rank with no rows runs some anyway, at no weight, to join the exchange.
                part = loss(self._run(examples, rows or list(range(together)), wanted)) * bool(rows)
                self._parallel.backward(part)
            total += part.item()
        return ranks.total(total).item()

    def _take_gradient(self) -> Vector:
        gradient = []
        for parameter in self._parameters.values():
            found, parameter.grad = parameter.grad, None
            gradient.append(torch.zeros_like(local(parameter)) if found is None else local(found))
        return gradient
