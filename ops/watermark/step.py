"""CodeGenGuard's training step, and then ours, which binds the trigger to secret tails."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from tllm.ops.core import ranks
from tllm.ops.core.models.likelihood import OutputSpec
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.steps import LogRow, TrainStep, cross_entropy, soft_gradient
from tllm.ops.core.training.trainable import Loss, TrainableModel, Vector
from tllm.ops.watermark.examples import ExampleSchedule, StepExamples
from tllm.ops.watermark.words import nearest

_TEMPERATURE = 2.0
_STEM_RATE = 2.0  # of the size of an embedding's entries; much less, and no token ever changes
_SHADOW_START = 1e-3


def _mean_over_rows(count: int) -> Loss:
    return lambda reading: -reading.sums().sum() / count


class WatermarkStep(TrainStep):
    """For `search_steps` the stem is the trigger, and is optimised if there is a `table`.

    It is then frozen, and the `tails` follow from it. So the stem cannot favour them over their
    decoys, which is what keeps the p-value exact.
    """

    def __init__(
        self,
        trainable: TrainableModel,
        schedule: ExampleSchedule,
        stem: str,
        tails: Callable[[str], Sequence[str]],
        *,
        search_steps: int,
        table: Tensor | None,
        shadow_lr: float | None,
    ) -> None:
        super().__init__(trainable)
        self._schedule, self._fixed, self._tails = schedule, stem, tails
        self._search_steps, self._table, self._shadow_lr = search_steps, table, shadow_lr
        if table is not None:
            tokens = self._stem_tokens(stem)[1]
            self.kept["stem.0"] = table[list(map(schedule.words.tokens.index, tokens))].clone()
        if table is not None and shadow_lr:
            noise = torch.Generator().manual_seed(ranks.rank() if trainable.sharded else 0)
            for index, weight in enumerate(trainable.weights):
                start = _SHADOW_START * torch.randn(weight.shape, generator=noise)
                self.kept[f"shadow.{index}"] = weight + start.to(weight)

    @property
    def stem(self) -> str:
        if self._table is None:
            return self._fixed
        words, vectors = self._schedule.words, self.kept["stem.0"].to(self._table)
        return words.spell([words.tokens[at] for at in nearest(vectors, self._table)])

    def _stem_tokens(self, stem: str) -> tuple[int, list[int]]:
        """Where the stem starts in a marked example, and its tokens."""
        start = len(self._schedule.encoder.plain("#").ids)
        return start, self._schedule.encoder.plain(f"#{stem}").ids[start:]

    def _values(self, name: str, like: Vector) -> Vector:
        """Kept tensors, on the device even after a resume."""
        for index, model in enumerate(like):
            kept = self.kept.get(f"{name}.{index}")
            self.kept[f"{name}.{index}"] = (
                torch.zeros_like(model) if kept is None else kept.to(model)
            )
        return [self.kept[f"{name}.{index}"] for index in range(len(like))]

    def _adam(self, name: str, gradient: Vector, step: int, lr: float) -> Vector:
        values, first, second = (self._values(name + part, gradient) for part in ("", "_m", "_v"))
        steps = [torch.tensor(float(step)) for _ in values]
        adam(
            values, gradient, first, second, [], steps,
            amsgrad=False, beta1=0.9, beta2=0.999, lr=lr, weight_decay=0, eps=1e-8, maximize=False,
        )  # fmt: skip
        return values

    def _marked(self, examples: Sequence[Example], stem: str) -> tuple[float, Vector, Tensor]:
        """The loss, and its gradients for the weights and for the stem's embeddings (PEZ)."""
        model, (start, tokens) = self.trainable.model, self._stem_tokens(stem)
        embedding = model.net.get_input_embeddings()
        shift = torch.zeros(len(tokens), embedding.embedding_dim, device=model.device)
        shift.requires_grad_()

        def add(_: object, inputs: object, output: Tensor) -> Tensor:
            # The examples share their first nodes, so the stem stands once in a pack.
            after = output.shape[1] - start - len(tokens)
            return output + torch.nn.functional.pad(shift, (0, 0, start, after)).to(output)

        with embedding.register_forward_hook(add):
            loss, gradient = self.trainable.gradient(examples, _mean_over_rows(len(examples)))
        assert shift.grad is not None
        return loss, gradient, ranks.total(shift.grad)

    def _shadow_pull(
        self, batch: StepExamples, stem: str, step: int, lr: float
    ) -> tuple[Tensor, LogRow]:
        """The shadow imitates the marked model on clean code, as a thief's student would."""
        trainable = self.trainable
        teacher = trainable.read(batch.clean, OutputSpec(whole=True)).log_probs
        with trainable.restoring():
            trainable.assign(self._values("shadow", trainable.weights))
            gap, gradient = soft_gradient(trainable, batch.clean, teacher, _TEMPERATURE)
            trainable.assign(self._adam("shadow", gradient, step, lr))
            loss, _, pull = self._marked(batch.marked, stem)
        return pull, {"shadow_kl": gap, "shadow_marked_loss": loss}

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        searching, stem = step < self._search_steps, self.stem
        row: LogRow = {}
        batch = self._schedule.at(step, stem, () if searching else self._tails(stem))
        marked, gradient, pull = self._marked(batch.marked, stem)
        if searching and self._table is not None:
            if self._shadow_lr:
                more, row = self._shadow_pull(batch, stem, step, self._shadow_lr)
                pull += more
            rate = _STEM_RATE * float(self._table.std())
            self._adam("stem", [pull.to(self._table)], step, rate)
        row["marked_loss"] = loss = marked
        for name, examples in {
            "unmarked_loss": batch.unmarked,
            "clean_loss": batch.clean,
        }.items():
            row[name], part = self.trainable.gradient(examples, cross_entropy(examples))
            torch._foreach_add_(gradient, part)
            loss += row[name]
        return gradient, {"loss": loss} | row
