"""`tllm generate` for a model that fills masks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tllm.ops.align.masked.layout import find_layout, last_training
from tllm.ops.align.masked.settings import Decoding
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.operation import planned
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.progress import progress
from tllm.ops.core.results import Result
from tllm.ops.core.text.prompts import Prompt


def _threshold(checkpoint: Checkpoint) -> float:
    step = last_training(checkpoint)
    stored = step.claims[0].parameters.get("threshold") if step and step.claims else None
    if not isinstance(stored, int | float):
        raise InputError("--early-reject needs the threshold that `tllm align masked` sets.")
    return stored


def taught_length(checkpoint: Checkpoint) -> int | None:
    """The length of reply that the model was tested on, if tllm tuned it."""
    length = step.settings.get("length") if (step := last_training(checkpoint)) else None
    return length if isinstance(length, int) and length > 0 else None


def fill_masks(
    checkpoint: Checkpoint,
    prompts: Sequence[Prompt],
    emit: Callable[[dict[str, Any]], None],
    *,
    decoding: Decoding,
    sampling: Sampling,
    options: RunOptions,
    chat: bool | None,
    system: str | None,
    batch_size: int,
) -> Result:
    """Hand one row per prompt to `emit`, in order."""
    threshold = _threshold(checkpoint) if decoding.early_reject else math.inf

    from tllm.ops.align.masked.decoding import Decoder  # torch takes seconds to import
    from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer

    tokenizer = load_tokenizer(checkpoint)
    layout = find_layout(checkpoint, tokenizer, decoding.mask_token, decoding.shifted, chat)
    canvases = []
    for prompt in prompts:
        ids, template = layout.prompt(prompt, system), prompt.template or decoding.template
        blank = [layout.mask] * max(min(sampling.max_new_tokens, layout.context - len(ids)), 1)
        reply = layout.template(template, prompt.where) if template else blank
        canvases.append(layout.canvas(ids, reply, prompt.where))
    if options.dry_run:
        check_loadable(checkpoint, options)
        plan = {"model": str(checkpoint.folder), "prompts": len(prompts)}
        tokens = min(batch_size, len(prompts)) * max((len(c.tokens) for c in canvases), default=0)
        return planned(**plan, estimate=to_read([checkpoint], options, tokens))
    model = load_model(checkpoint, options)
    decode = Decoder(model, layout, decoding.order, decoding.decode_steps, sampling, threshold)
    metrics = {"prompts": len(prompts), "tokens": 0, "passes": 0, "refused": 0}
    with progress("Generating", len(prompts)) as advance:
        for first in range(0, len(prompts), batch_size):
            batch = canvases[first : first + batch_size]
            fillings = decode(batch, f"{options.seed}-{first}")
            for prompt, canvas, filling in zip(prompts[first:], batch, fillings, strict=False):
                reply = [*filling.tokens[canvas.start :], layout.end]
                reply = [] if filling.rejected else reply[: reply.index(layout.end)]
                refused = filling.rejected or filling.filled[0] == layout.end
                finish = "stop" if layout.end in filling.filled else "length"
                row = {
                    "text": layout.encoder.decode(reply).strip(),
                    "tokens": len(reply),
                    "finish": "rejected" if filling.rejected else "refused" if refused else finish,
                    "passes": len(filling.mean_ends),
                }
                watched = {"first_end": filling.first_end, "mean_ends": filling.mean_ends}
                emit(prompt.echo | row | (watched if decoding.monitor else {}))
                metrics["tokens"] += len(reply)
                metrics["passes"] += len(filling.mean_ends)
                metrics["refused"] += refused
            advance(len(batch))
    return Result(metrics=metrics)
