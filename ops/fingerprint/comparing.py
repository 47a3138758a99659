"""The `fingerprint similarity` operation."""

import os
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveInt

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Flag, ModelName, Plot
from tllm.ops.core.text.prompts import distinct_prompts, read_prompts

WRITER = "tllm fingerprint similarity"
_NUMBERS = ("mean_jaccard", "max_jaccard")
_METRICS = ("models", "jaccard", "overlap", "cka", *_NUMBERS)
_FEWEST_PROMPTS, _ENOUGH_PROMPTS = 8, 100


@operation("fingerprint similarity", _NUMBERS)
def similarity(
    models: Annotated[Sequence[ModelName], Flag(name="model")],
    prompts: DataFile,
    *,
    k: PositiveInt | None = None,
    depth: Annotated[float, Field(gt=0, le=1)] = 0.8,
    chat: bool = False,
    plot: Plot | None = None,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Compare each pair of models on benign prompts.

    Args:
        models: A causal model. Give two or more.
        prompts: Benign prompts; a few hundred or more.
        k: Nearest neighbours to compare. Default: 1% of prompts, 10 to 100.
        depth: Which layer, as a share of each model's.
        chat: Apply each model's chat template.
        plot: Draw a heat map there.
    """
    options, names = options or RunOptions(), [os.fspath(model) for model in models]
    if len(models) < 2:
        raise InputError("Give --model at least twice.")
    if options.base:
        raise InputError("--base cannot say which model it is for. Mend the adapter's own base.")
    asked = distinct_prompts(read_prompts(prompts))
    if len(asked) < _FEWEST_PROMPTS:
        raise InputError(
            f"{prompts} has {len(asked)} different prompt(s). Give at least {_FEWEST_PROMPTS}."
        )
    if len(asked) < _ENOUGH_PROMPTS:
        warn(f"With only {len(asked)} prompts, the scores are rough. A few hundred are better.")
    if k and k >= len(asked):
        raise InputError(f"--k must be below the number of prompts, which is {len(asked)}.")
    file = None if plot is None else plot_file(plot, force, WRITER)
    checkpoints = [open_checkpoint(model) for model in models]
    from tllm.ops.core.models import similarity as core
    from tllm.ops.fingerprint.matrices import PROFILE, compare

    tokens = [core.probe_tokens(checkpoint, asked, chat) for checkpoint in checkpoints]
    k = k or core.default_neighbours(len(asked))
    settings = {"prompts": len(asked), "k": k, "depth": depth, "chat": chat}
    if options.dry_run:
        return planned(*_METRICS, **settings, estimate=to_read(checkpoints, options))
    depths = sorted({*PROFILE, depth})
    states = [
        dict(zip(depths, core.cached_states(checkpoint, ids, depths, options), strict=True))
        for checkpoint, ids in zip(checkpoints, tokens, strict=True)
    ]
    metrics, details = compare(names, states, [p.text for p in asked], k, depth, options.seed)
    if file:
        from tllm.ops.fingerprint.plot import draw

        details["plot"] = str(file.publish(draw(metrics, details["pairs"], WRITER)))
    return Result(None, metrics, settings | details)
