"""`dp-tune plan`: recommend settings, from N and public data alone."""

from dataclasses import asdict
from pathlib import Path
from statistics import quantiles
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PositiveInt

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import Destination
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Flag, MainModel, Place, Plot
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.dp_tune import plot as plots
from tllm.ops.dp_tune.budget.accounting import spent
from tllm.ops.dp_tune.budget.allowance import check_unspent
from tllm.ops.dp_tune.budget.batch_size import Budget, candidates, recommend, sizes
from tllm.ops.dp_tune.budget.ledger import default_place
from tllm.ops.dp_tune.budget.spending import read_spending
from tllm.ops.dp_tune.data import Unit, check_unguarded, read_units, task_of
from tllm.ops.dp_tune.settings import EPOCHS, PrivacySettings, Task, default_model

if TYPE_CHECKING:
    from tllm.ops.dp_tune.sgd.clip_bound import ProxyStudy

_PLANNED = ("epsilon", "delta", "epochs", "min_steps", "lora_rank", "lora_targets")
METRICS = ("batch_size", "steps", "sample_rate", "noise_multiplier", "epsilon", "delta", "clip")


@operation("dp-tune plan", METRICS)
def plan(
    records: PositiveInt,
    settings: Annotated[PrivacySettings, Flag(only=_PLANNED)],
    *,
    task: Task | None = None,
    proxy: Data | None = None,
    model: MainModel | None = None,
    ledger: Place | None = None,
    plot: Plot | None = None,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """The settings that `dp_tune` would choose for that many records or users. Nothing is spent.

    Args:
        records: How many records there are, or users.
        settings: The privacy budget, and the settings of DP-SGD.
        task: What will be tuned. Default: the proxy's task, or causal.
        proxy: PUBLIC rows like yours, to choose the clipping bound.
        model: A hub name or a folder. Default: $TLLM_MODEL, then a small chat model, or a small
            encoder for a classifier.
        ledger: Count in what this ledger has spent.
    """
    delta, public = settings.delta_for(records), _public(proxy)
    if public and task not in {None, task_of(public)}:
        raise InputError(f"--task {task} does not suit --proxy, whose 'label' field decides it.")
    task = task or (task_of(public) if public else "causal")
    picture = plots.destination(plot, force) if plot else None
    book = read_spending(Path(ledger).expanduser()) if ledger else None
    if book:
        check_unspent(book, settings.epsilon, delta)
    earlier, epochs = book.charges if book else [], settings.epochs or EPOCHS[task]
    budget = Budget(records, epochs, settings.epsilon, delta, earlier)
    details: dict[str, Any] = {"task": task, "epochs": epochs}
    if options.dry_run:
        return planned(**details)
    table = candidates(budget, sorted({*sizes(budget), *sizes(budget, settings.min_steps)}))
    size = recommend(table, settings.min_steps)
    steps, noise = budget.steps(size), budget.noise(size)
    studied = _study(public, model, settings, options, (steps, size, noise)) if public else None
    metrics = {
        "batch_size": size,
        "steps": steps,
        "sample_rate": size / records,
        "noise_multiplier": noise,
        "epsilon": spent([*earlier, budget.charge(size, noise)], delta),
        "delta": delta,
        "clip": studied.clip if studied else None,
    }
    details["batches"] = [
        asdict(row) | {"cumulative_noise": row.cumulative_noise, "step_noise": row.step_noise}
        for row in table
    ]
    if studied:
        cuts = quantiles(studied.norms * 2, n=20, method="inclusive")
        details["gradient_norms"] = {f"p{5 * (i + 1)}": cuts[i] for i in (0, 4, 9, 14, 18)}
        details["class_weights"] = studied.class_weights
    written = picture and picture.publish(plots.draw(table, size, settings.min_steps, studied))
    return Result(written or None, metrics, details)


def _public(proxy: Data | None) -> list[Unit]:
    if (ledger := default_place(proxy)) and ledger.exists():
        raise InputError(f"--proxy is read without noise, but {ledger} marks this data as private.")
    public = read_units(proxy, private=False) if proxy else []
    check_unguarded("--proxy", public)
    return public


def _study(
    proxy: list[Unit],
    model: Place | None,
    settings: PrivacySettings,
    options: RunOptions,
    chosen: tuple[int, int, float],
) -> "ProxyStudy":
    task, (steps, size, noise) = task_of(proxy), chosen
    job = TrainingJob(
        checkpoint=open_checkpoint(
            model or default_model(task), options.base, encoders=task == "classifier"
        ),
        settings=settings.training,
        options=options,
        out=Destination(Path(), force=False, resume=False),
    )
    from tllm.ops.dp_tune.sgd.tasks import study_proxy, training_plan  # torch is slow to import

    return study_proxy(job, training_plan(job, steps, size), proxy, noise)
