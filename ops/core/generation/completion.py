"""Prompts in, a row of output for each. Torch is imported once they are checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import refuse_all
from tllm.ops.core.lifecycle.memory import to_generate
from tllm.ops.core.lifecycle.operation import planned
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.progress import progress
from tllm.ops.core.results import Result
from tllm.ops.core.settings import check_system
from tllm.ops.core.text.examples import PREVIEWED, Example, Preview
from tllm.ops.core.text.prompts import Prompt, encode_prompt
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.tokens import Encoder

if TYPE_CHECKING:
    from torch import Tensor

    from tllm.ops.core.generation.decoding import EnsembleMember
    from tllm.ops.core.models.model import Model
    from tllm.ops.core.models.packing import Tokens


class Steerer(Protocol):
    def __call__(self, prompts: Sequence[Tokens]) -> dict[int, Tensor]:
        """What to add to each layer's hidden states: [prompts, d]."""

    def applied(self, prompt: Tokens) -> list[str]:
        """The topics that were steered for a prompt."""


def complete(
    checkpoint: Checkpoint,
    prompts: Sequence[Prompt],
    emit: Callable[[dict[str, Any]], None],
    *,
    sampling: Sampling,
    options: RunOptions,
    chat: bool | None = None,
    system: str | None = None,
    batch_size: int = 16,
    steering: Callable[[Model], Steerer] | None = None,
    adapt: Callable[[Model], Sequence[EnsembleMember]] | None = None,
) -> Result:
    """Hand one row per prompt to `emit`, in order, as each batch finishes.

    `adapt` may change the model once it is loaded, and gives the ensemble that answers.
    """
    check_system(system, chat)

    import torch

    from tllm.ops.core.generation.decoding import ALONE, generate
    from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer

    encoder = Encoder(load_tokenizer(checkpoint))
    encoded = [encode_prompt(encoder, prompt, chat, system) for prompt in prompts]
    context = checkpoint.architecture.context
    refuse_all(
        [
            f"{prompt.where}: the prompt has {len(ids)} tokens; the model takes 1 to {context - 1}."
            for prompt, ids in zip(prompts, encoded, strict=True)
            if not 0 < len(ids) < context
        ]
    )
    if options.dry_run:
        check_loadable(checkpoint, options)
        preview = Preview()
        shown = zip(prompts, encoded[:PREVIEWED], strict=False)
        preview.add(encoder, [Example(ids, [], Sample(p.where)) for p, ids in shown])
        plan = {"model": str(checkpoint.folder), "prompts": len(prompts), "preview": preview.rows}
        rows, longest = min(batch_size, len(prompts)), max(map(len, encoded), default=0)
        needed = to_generate(checkpoint, options, rows, sampling.max_new_tokens, longest)
        return planned(**plan, estimate=needed)
    model = load_model(checkpoint, options)
    ensemble = adapt(model) if adapt else ALONE
    generator = torch.Generator().manual_seed(options.seed)
    steer = steering(model) if steering else None
    answers = generate(
        model,
        encoded,
        sampling,
        batch_size=batch_size,
        generator=generator,
        steer=steer or (lambda _: {}),
        ensemble=ensemble,
    )
    tokens = 0
    with progress("Generating", len(prompts)) as advance:
        for prompt, ids, answer in zip(prompts, encoded, answers, strict=True):
            tokens += len(answer)
            cut_off = len(answer) == min(sampling.max_new_tokens, context - len(ids))
            emit(
                prompt.echo
                | ({"system": system} if prompt.under(system) is not prompt else {})
                | {
                    "text": encoder.continuation(ids, answer),
                    "tokens": len(answer),
                    "finish": "length" if cut_off else "stop",
                }
                | ({"steered": steer.applied(ids)} if steer else {})
            )
            advance(1)
    metrics = {"prompts": len(prompts), "tokens": tokens}
    return Result(metrics=metrics)
