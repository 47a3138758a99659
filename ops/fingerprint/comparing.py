"""The `fingerprint similarity` operation."""

import os
from collections.abc import Sequence
from types import SimpleNamespace

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError, check_range
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.text.prompts import distinct_prompts, read_prompts

WRITER = "tllm fingerprint similarity"
_NUMBERS = ("mean_jaccard", "max_jaccard")
_METRICS = ("models", "jaccard", "overlap", "cka", *_NUMBERS)
_FEWEST_PROMPTS, _ENOUGH_PROMPTS = 8, 100


def similarity(
    models: Sequence[Place],
    prompts: Place,
    *,
    k: int | None = None,
    depth: float = 0.8,
    chat: bool = False,
    plot: Place | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Compare each pair of models on benign prompts. The rest are the command's flags."""
    options, names = options or RunOptions(), [os.fspath(model) for model in models]
    with collecting_warnings() as warnings:
        check_range(SimpleNamespace(depth=depth), "depth", above=0, most=1)
        requirements = parse_requirements(options.require, _NUMBERS)
        if len(models) < 2:
            raise InputError("Give --model at least twice.")
        if options.base:
            raise InputError(
                "--base cannot say which model it is for. Mend the adapter's own base."
            )
        asked = distinct_prompts(read_prompts(os.fspath(prompts)))
        if len(asked) < _FEWEST_PROMPTS:
            raise InputError(
                f"{prompts} has {len(asked)} different prompt(s). Give at least {_FEWEST_PROMPTS}."
            )
        if len(asked) < _ENOUGH_PROMPTS:
            warn(f"With only {len(asked)} prompts, the scores are rough. A few hundred are better.")
        check_range(SimpleNamespace(k=k), "k", least=1, most=len(asked) - 1)
        file = None if plot is None else plot_file(plot, force, WRITER)
        checkpoints = [open_checkpoint(model) for model in models]
        from tllm.ops.core.models import similarity as core
        from tllm.ops.fingerprint.matrices import PROFILE, compare

        tokens = [core.probe_tokens(checkpoint, asked, chat) for checkpoint in checkpoints]
        k = k or core.default_neighbours(len(asked))
        settings = {"prompts": len(asked), "k": k, "depth": depth, "chat": chat}
        if options.dry_run:
            return Result(None, dict.fromkeys(_METRICS), {"dry_run": True} | settings, warnings)
        depths = sorted({*PROFILE, depth})
        states = [
            dict(zip(depths, core.cached_states(checkpoint, ids, depths, options), strict=True))
            for checkpoint, ids in zip(checkpoints, tokens, strict=True)
        ]
        metrics, details = compare(names, states, [p.text for p in asked], k, depth, options.seed)
        failures = unmet(requirements, metrics)
        if file:
            from tllm.ops.fingerprint.plot import draw

            details["plot"] = str(file.publish(draw(metrics, details["pairs"], WRITER)))
        return Result(None, metrics, settings | details, warnings, failures)
