"""Distillation on benign prompts, and how far it moves the student towards its teacher."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from statistics import stdev

import torch

from tllm.ops.align.claims import SCORED_ROWS
from tllm.ops.align.supervised import SFT
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.completion import complete
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models import similarity
from tllm.ops.core.models.loading import check_loadable
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import log, warn
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.prompts import Prompt
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.training.frozen_base import is_coarse, load_for_scoring, load_for_training
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.parameters import unfreeze
from tllm.ops.core.training.steps import LogRow
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.core.uncertainty import Estimate, uncertainty

_HALVES = 50


def answered(
    job: TrainingJob, source: Checkpoint, prompts: Sequence[Prompt], tokens: int
) -> list[Sample]:
    """The prompts with a model's greedy answers, which a resumed run will get again."""
    texts: list[str] = []
    complete(
        source,
        prompts,
        lambda row: texts.append(row["text"].strip()),
        sampling=Sampling(tokens, repetition_penalty=1.1),
        options=job.options,
        chat=job.settings.chat,
        batch_size=32,
    )
    found = [
        Sample(prompt.where, (*prompt.messages, Turn("assistant", text)), prompt.arguments)
        for prompt, text in zip(prompts, texts or ["A dry run."] * len(prompts), strict=True)
        if text
    ]
    if not found:
        raise InputError(f"{source.folder} answered every prompt with nothing.")
    if silent := len(prompts) - len(found):
        warn(f"{source.folder} answered {silent} prompt(s) with nothing, so they were left out.")
    return found


def _lead_error(
    teacher: torch.Tensor, student: torch.Tensor, control: torch.Tensor, k: int
) -> float | None:
    if len(teacher) < 4:
        return None
    chance = torch.Generator().manual_seed(0)
    orders = [torch.randperm(len(teacher), generator=chance) for _ in range(_HALVES)]
    halves = (similarity.half_graphs(states, k, orders) for states in (teacher, student, control))
    return stdev(
        similarity.jaccard(t, s) - similarity.jaccard(t, c) for t, s, c in zip(*halves, strict=True)
    )


class Distillation(SFT):
    def __init__(
        self,
        job: TrainingJob,
        teacher: Checkpoint,
        *,
        prompts: Sequence[Prompt],
        held_out: Sequence[Prompt],
        keep: Sequence[Sample],
        tokens: int,
        control: bool,
    ) -> None:
        check_loadable(job.checkpoint, job.options)
        self._job, self._teacher, self._prompts, self._keep = job, teacher, prompts, keep
        self._tokens, self._control = tokens, control
        # Training changes the state at which an answer begins, so that is the one to read.
        self._probes, self._teacher_probes = (
            similarity.asked_tokens(model, held_out, job.settings.chat)
            for model in (job.checkpoint, teacher)
        )
        log.info("Asking the teacher.")
        # Answers that were cut off must not teach the student to stop there.
        super().__init__(job, [*answered(job, teacher, prompts, tokens), *keep], [], closed=False)
        self.settings |= {"teacher": teacher.weights_hash, "max_new_tokens": tokens}
        self.sizes |= {"held_out_prompts": len(held_out)}
        # A dry run has not asked the teacher, so each answer counts at its longest.
        lengths = (len(example.tokens) for example in self._examples[:SCORED_ROWS])
        longest = [Example([0] * (n + tokens), list(range(n, n + tokens))) for n in lengths]
        self.working_set = WorkingSet(longest, models=1 + control, others=[teacher])

    def _states(self, model: Model) -> torch.Tensor:
        layer = similarity.layer_at(similarity.DEPTH, model.architecture.depth)
        return similarity.last_states(model, self._probes, [layer])[0]

    def observe(self, model: Model) -> None:
        self._before = self._states(model)

    def _control_states(self) -> torch.Tensor:
        """After the same training on the student's own answers. That model is not kept."""
        job = self._job
        log.info("Training the control on the student's own answers.")
        own = [*answered(job, job.checkpoint, self._prompts, self._tokens), *self._keep]
        model = load_for_training(job.checkpoint, job.options, self.plan)
        checkpointing = job.settings.gradient_checkpointing
        trainable = TrainableModel(model, self.plan, job.options.seed, checkpointing=checkpointing)
        with torch.enable_grad():
            Loop(SFT(job, own, [], closed=False).train_step(trainable), self.plan).run()
        if is_coarse(self.plan.base_dtype):  # like the result, it is read on the stored base
            tuned, options = trainable.tuned(), job.options
            del model, trainable
            gc.collect()
            model = load_for_scoring(job.checkpoint, options, self.plan.base_dtype)
            unfreeze(model.net, model.architecture, self.plan, options.seed)
            model.net.load_state_dict(tuned, strict=False)
        return self._states(model)

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        states = {"before": self._before, "after": self._states(saved)}
        states |= {"control": self._control_states()} if self._control else {}
        (teacher,) = similarity.cached_states(
            self._teacher, self._teacher_probes, [similarity.DEPTH], self._job.options
        )
        k, found = similarity.default_neighbours(len(teacher)), super().measure(saved, log)
        graph = similarity.neighbours(teacher, k)
        metrics = {
            f"similarity_{name}": similarity.jaccard(graph, similarity.neighbours(student, k))
            for name, student in states.items()
        }
        alignment = {name: similarity.cka(teacher, student) for name, student in states.items()}
        details = {"k": k, "cka": alignment}
        if self._control:
            lead = metrics["similarity_after"] - metrics["similarity_control"]
            error = _lead_error(teacher, states["after"], states["control"], k)
            metrics["similarity_lead"] = lead
            details |= uncertainty({"similarity_lead": Estimate(lead, len(teacher), error)})
        return replace(found, metrics=found.metrics | metrics, details=details)
