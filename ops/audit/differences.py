"""The diff operation: how two checkpoints differ, in their tensors and in their answers."""

import gc
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import PositiveInt

from tllm.ops.core.checkpoints.depth import renumbered_names
from tllm.ops.core.checkpoints.files import (
    Checkpoint,
    ModelFiles,
    find_model,
    open_checkpoint,
    open_model_files,
)
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.completion import complete
from tllm.ops.core.lifecycle.memory import Footprint, estimate
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Flag, ModelName, Place
from tllm.ops.core.text.prompts import Prompt, read_prompts

_COUNTS = ("tensors", "changed", "added", "removed", "reshaped")
METRICS = (*_COUNTS, "relative_change", "largest_change", "prompts", "answers_changed")


def _open(reference: Place, base: str | None) -> ModelFiles:
    if (find_model(reference) / "config.json").exists():
        return open_model_files(reference)
    return open_checkpoint(reference, base, encoders=True)


def _answers(
    source: Checkpoint,
    prompts: Sequence[Prompt],
    tokens: int,
    chat: bool | None,
    options: RunOptions,
) -> list[str]:
    gc.collect()  # one model in memory at a time
    rows: list[dict[str, Any]] = []
    complete(source, prompts, rows.append, sampling=Sampling(tokens), options=options, chat=chat)
    return [row["text"] for row in rows]


def _plan(
    sides: Sequence[ModelFiles], speakers: Sequence[Checkpoint], options: RunOptions
) -> dict[str, Any]:
    """Stored tensors are compared in pieces. Only adapters and prompts need a model loaded."""
    exact = options.replace(dtype="float32", device="cpu")
    merged = [Footprint(s, exact).loading for s in sides if isinstance(s, Checkpoint) and s.adapter]
    peaks = [Footprint(speaker, options).reading() for speaker in speakers]
    return {"estimate": estimate(sum(merged), *peaks)} if merged or peaks else {}


@operation("diff", METRICS)
def diff(
    first: Annotated[ModelName, Flag("A", positional="only")],
    second: Annotated[ModelName, Flag("B", positional="only")],
    *,
    prompts: DataFile | None = None,
    top: PositiveInt | None = None,
    max_new_tokens: PositiveInt = 24,
    chat: bool | None = None,
    options: RunOptions = RunOptions(),
) -> Result:
    """What changed from `first` to `second`.

    Args:
        first: A hub name or a folder.
        second: The one to compare with it.
        prompts: Also list those that the two answer differently.
        top: List only the tensors that changed most. Default: all; 20 on a terminal.
        max_new_tokens: The longest answer.
    """
    asked = [] if prompts is None else read_prompts(prompts)
    old, new = sides = [_open(place, options.base) for place in (first, second)]
    if options.base and old.kind == new.kind == "full":
        raise InputError("--base is for a patch or an adapter, and both are full models.")
    speakers = [
        files if isinstance(files, Checkpoint) else open_checkpoint(files.folder)
        for files in sides * bool(asked)
    ]
    if options.dry_run:
        return planned(
            models=[str(files.folder) for files in sides], **_plan(sides, speakers, options)
        )
    from tllm.ops.audit.tensor_changes import compare, weights_of  # numpy is slow to import

    metrics, details = compare(
        weights_of(old, options), weights_of(new, options), renumbered_names(old, new)
    )
    if not metrics["tensors"]:
        warn("The two have no tensor of the same name and shape.")
    details["changed"] = details["changed"][:top]
    keys = old.config.keys() | new.config.keys()
    details["config"] = sorted(k for k in keys if old.config.get(k) != new.config.get(k))
    metrics |= {"prompts": len(asked) or None, "answers_changed": None}
    if asked:
        said = (_answers(source, asked, max_new_tokens, chat, options) for source in speakers)
        details["answers"] = [
            {"prompt": prompt.text, "first": a, "second": b}
            for prompt, a, b in zip(asked, *said, strict=True)
            if a != b
        ]
        metrics["answers_changed"] = len(details["answers"])
    return Result(None, metrics, details)
