"""The loop: AdamW on a step's gradients, with a log and a state that --resume can take up."""

import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from tllm.ops.core import ranks
from tllm.ops.core.errors import RunError
from tllm.ops.core.progress import log, progress
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.steps import Descent, LogRow


class DivergedError(RunError):
    """Training failed in a way that resuming would only repeat."""


class Tunable(Protocol):
    @property
    def weights(self) -> list[Tensor]: ...
    @property
    def sharded(self) -> bool: ...
    def norm(self, vector: list[Tensor]) -> float: ...


class Stepper(Protocol):
    """What the loop needs of a training step. `TrainStep` explains each part."""

    kept: dict[str, Tensor]

    @property
    def trainable(self) -> Tunable: ...
    def gradient(self, step: int) -> tuple[list[Tensor], LogRow]: ...
    def review(self, log: Sequence[LogRow]) -> LogRow: ...
    def exhausted(self) -> bool: ...
    def workload(self) -> LogRow: ...


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold a KeyboardInterrupt back until the block is done."""
    main, caught = threading.current_thread() is threading.main_thread(), []
    numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM)
        if main and signal.getsignal(number) is signal.default_int_handler
    ]
    for number in numbers:
        signal.signal(number, lambda received, _: caught.append(received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
    if caught:
        raise KeyboardInterrupt


class Loop:
    """Changes the step's model in place."""

    def __init__(
        self,
        train_step: Stepper,
        plan: TrainPlan,
        resume_state: ResumeState | None = None,
        save_seconds: float = 0,
        descent: Descent | None = None,
    ) -> None:
        self._descent = descent
        self._train_step, self._plan, self._trainable = train_step, plan, train_step.trainable
        self._resume_state, self._save_seconds = resume_state, save_seconds
        self._weights = self._trainable.weights
        decayed, others = ([w for w in self._weights if (w.dim() > 1) == x] for x in (True, False))
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0}]
        self._adam = torch.optim.AdamW(groups, weight_decay=plan.weight_decay, fused=True)
        # Replicas share one state, which rank 0 writes. Shards each have their own.
        self._part = ranks.rank() if self._trainable.sharded else 0
        self._log: list[LogRow] = []
        self.resumed_steps = 0

    def run(self, on_row: Callable[[LogRow], None] = lambda _: None) -> list[LogRow]:
        """Train to the end. Returns the log, which `on_row` gets line by line."""
        self._restore()
        for row in self._log:
            on_row(row)
        try:
            self._train(on_row)
        except KeyboardInterrupt:
            # Ranks are stopped at different moments, so only a lone process can save now.
            if self._log and ranks.world_size() == 1:
                self.save()
            raise
        return self._log

    def _train(self, on_row: Callable[[LogRow], None]) -> None:
        saved_at = time.monotonic()
        with progress("Training", self._plan.steps - len(self._log)) as advance:
            while not self._finished() and not self._train_step.exhausted():
                on_row(self._step())
                advance(1)
                due = time.monotonic() - saved_at >= self._save_seconds
                if self._resume_state and ranks.everywhere(due):
                    self.save()
                    saved_at = time.monotonic()

    def _finished(self) -> bool:
        return len(self._log) == self._plan.steps or bool(self._log and "stopped" in self._log[-1])

    def _step(self) -> LogRow:
        step, before = len(self._log), self._train_step.workload()
        gradient, row = self._train_step.gradient(step)
        norm = self._trainable.norm(gradient)
        if not math.isfinite(norm + row.get("loss", 0)):
            raise DivergedError(
                f"The loss or its gradient is not finite at step {step + 1}, so nothing was "
                "saved. Lower --lr."
            )
        with _uninterrupted():  # weights, optimiser and log move on together
            if self._descent:
                torch._foreach_sub_(self._weights, self._descent(gradient, row))
            else:
                self._adam_step(gradient, norm, self._plan.rate(step))
            del gradient
            row = {
                "step": step + 1,
                "lr": self._plan.rate(step),
                **row,
                "gradient_norm": norm,
                **{
                    key: round(now - before[key], 4)
                    for key, now in self._train_step.workload().items()
                },
            }
            row |= self._train_step.review([*self._log, row])
            self._log.append(row)
        return row

    def _adam_step(self, gradient: list[Tensor], norm: float, rate: float) -> None:
        if 0 < self._plan.max_grad_norm < norm:
            torch._foreach_mul_(gradient, self._plan.max_grad_norm / norm)
        for weight, part in zip(self._weights, gradient, strict=True):
            weight.grad = part
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()

    def save(self) -> None:
        """Keep the state that --resume needs."""
        if self._resume_state is None:
            return
        name = f"state-{len(self._log)}-{self._part}"
        state = {f"weight.{index}": weight for index, weight in enumerate(self._weights)}
        for index, moments in self._adam.state_dict()["state"].items():
            state |= {f"adam.{index}.{key}": value for key, value in moments.items()}
        state |= {f"kept.{key}": value for key, value in self._train_step.kept.items()}
        state["log"] = torch.frombuffer(
            bytearray(json.dumps(self._log), "ascii"), dtype=torch.uint8
        )
        writer = self._part == ranks.rank()
        # The older state goes only when every part of the new one is on disk.
        if ranks.everywhere(not writer or self._resume_state.keep(name, state)) and writer:
            for other in self._resume_state.names(f"state-*-{self._part}"):
                if other != name:
                    self._resume_state.drop(other)

    def _restore(self) -> None:
        if self._resume_state is None:
            return
        firsts = self._resume_state.names("state-*-0")
        for steps in sorted((int(name.split("-")[1]) for name in firsts), reverse=True):
            state = self._resume_state.recall(f"state-{steps}-{self._part}")
            if ranks.everywhere(state is not None) and state:
                self._take_up(state)
                log.info(f"Resuming after step {steps}.")
                return

    def _take_up(self, state: dict[str, Tensor]) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for name, value in state.items():
            kind, _, rest = name.partition(".")
            if kind == "weight":
                self._weights[int(rest)].copy_(value)
            elif kind == "adam":
                index, key = rest.split(".")
                moments.setdefault(int(index), {})[key] = value.clone()
            elif kind == "kept":
                self._train_step.kept[rest] = value.clone()
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})
        self._log = json.loads(state["log"].numpy().tobytes())
        self.resumed_steps = len(self._log)
