"""The dp-tune operations: check everything that can be checked without torch, then work."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from tllm.ops.core import ranks
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, MainModel, Place
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.dp_tune.budget import accounting
from tllm.ops.dp_tune.budget.accounting import Charge
from tllm.ops.dp_tune.budget.allowance import allow
from tllm.ops.dp_tune.budget.ledger import default_place
from tllm.ops.dp_tune.budget.spending import opened_ledger, read_spending
from tllm.ops.dp_tune.data import (
    Unit,
    check_common,
    check_labels,
    check_public,
    label_list,
    read_units,
    task_of,
)
from tllm.ops.dp_tune.inputs import PrivateInputs
from tllm.ops.dp_tune.settings import PrivacySettings, default_model

METRICS = ("epsilon", "delta", "noise_multiplier", "sample_rate", "eval_loss", "eval_accuracy")
ACCOUNT_METRICS = ("epsilon", "delta", "noise_multiplier", "sample_rate", "steps")


@operation("dp-tune", (*METRICS, *TRAINING_METRICS), records=True)
def dp_tune(
    data: Data,
    out: Place,
    settings: PrivacySettings,
    *,
    model: MainModel | None = None,
    ledger: Place | None = None,
    eval_data: Data | None = None,
    proxy: Data | None = None,
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned on `data`, keeping the ledger within the budget.

    Args:
        data: Private rows. With `label`, a classifier is tuned.
        settings: The privacy budget, and the settings of DP-SGD.
        model: A hub name or a folder. Default: $TLLM_MODEL, then a small chat model, or a small
            encoder for a classifier.
        ledger: The record of all spending. Default: DATA.ledger.
        eval_data: PUBLIC rows to score the result on.
        proxy: PUBLIC rows like yours, to choose the clipping bound.
    """
    import_extra("dp_accounting", "dp")
    # Remarks on private rows stay out of the result, and the rows out of the step's record.
    with collecting_warnings(), recording() as private:
        units = read_units(data, settings.user_field, settings.task)
    task, delta = task_of(units), settings.delta_for(len(units))
    labels = _labels(units, settings)
    public, proxied = (
        read_units(rows, task=settings.task, private=False) if rows else []
        for rows in (eval_data, proxy)
    )
    for flag, rows in (("--eval-data", public), ("--proxy", proxied)):
        if rows:
            check_public(flag, rows, units)
    if labels:
        check_labels(public, labels)
    if settings.trials > 1 and not public:
        raise InputError("A search picks its winner on public rows. Add --eval-data.")
    place = _ledger_place(ledger, data, out)
    job = open_job(
        model or default_model(task),
        out,
        (data, eval_data, proxy),
        settings.training,
        options,
        force=force,
        resume=resume,
        encoders=task == "classifier",
    )
    with opened_ledger(
        place,
        private,
        job.checkpoint,
        settings,
        lambda book: allow(job, settings, book, task, len(units), delta),
        spends=not (ranks.rank() or job.options.dry_run),
    ) as (book, allowance):
        request = PrivateInputs(
            units=units,
            task=task,
            labels=labels,
            public=public,
            proxy=proxied,
            settings=settings,
            ledger=book,
            allowance=allowance,
        )
        from tllm.ops.core.training.mending import Protected  # torch takes seconds to import
        from tllm.ops.dp_tune.runner import PrivateTuning

        method = PrivateTuning(job, request)
        return carry_out(
            Protected(method, options) if task == "causal" else method, job.out, options
        )


def _labels(units: Sequence[Unit], settings: PrivacySettings) -> list[str]:
    if task_of(units) == "causal":
        if settings.labels:
            raise InputError("--labels is for a classifier, but the rows have no 'label'.")
        return []
    lora = settings.lora_rank or settings.lora_targets or settings.base_dtype != "auto"
    if settings.full or settings.adapter or lora:
        raise InputError(
            "A classifier tunes only its head. Drop --full, --adapter, --base-dtype and LoRA flags."
        )
    labels = label_list(units, settings.labels)
    if not settings.labels:
        check_common(units)
        warn(
            "The list of labels comes from the data and is published. To avoid that, use --labels."
        )
    return labels


def _ledger_place(ledger: Place | None, data: Data, out: Place) -> Path:
    place = Path(ledger).expanduser().resolve() if ledger else default_place(data)
    if place is None:
        raise InputError("This data has no place to keep its ledger beside. Give --ledger FILE.")
    if place.is_relative_to(Path(out).expanduser().resolve()):
        raise InputError(f"The ledger {place} must outlive the checkpoint. Keep it outside --out.")
    return place


@operation("dp-tune account", ACCOUNT_METRICS)
def account(
    *,
    sample_rate: Annotated[float, Field(gt=0, le=1)] | None = None,
    steps: PositiveInt | None = None,
    noise_multiplier: Annotated[float, Field(ge=0.05)] | None = None,
    epsilon: PositiveFloat | None = None,
    delta: Annotated[float, Field(ge=1e-14, le=0.5)] = 1e-5,
    ledger: Place | None = None,
    options: RunOptions = RunOptions(),
) -> Result:
    """ε from the noise multiplier, or the reverse. A `ledger`'s spending is counted in.

    Args:
        sample_rate: Each record's chance of being in a batch, under Poisson sampling.
        steps: The number of DP-SGD steps.
        noise_multiplier: Give this to get epsilon.
        epsilon: Give this to get the noise multiplier.
        delta: The delta at which epsilon is stated.
        ledger: Count in what this ledger has spent.
    """
    book = read_spending(Path(ledger).expanduser()) if ledger else None
    charges = book.charges if book else []
    if book and not all(entry.private for entry in book.entries):
        warn("Some of the ledger's steps had seeded noise, and ε does not cover their output.")
    if sample_rate and steps and (noise_multiplier is None) != (epsilon is None):
        noise_multiplier = noise_multiplier or accounting.calibrate(
            sample_rate, steps, epsilon or 0, delta, charges
        )
        charges = [*charges, Charge(sample_rate, noise_multiplier, steps)]
    elif not book or sample_rate or steps or noise_multiplier or epsilon:
        raise InputError(
            "Give --sample-rate and --steps, with either --noise-multiplier or --epsilon. "
            "Or give --ledger alone."
        )
    metrics = {
        "epsilon": accounting.spent(charges, delta),
        "delta": delta,
        "noise_multiplier": noise_multiplier,
        "sample_rate": sample_rate,
        "steps": sum(charge.steps for charge in charges),
    }
    details = {"unit": book.header.unit if book else None, "charges": list(map(asdict, charges))}
    return Result(None, metrics, details)
