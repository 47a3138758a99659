"""The dp-tune operations: check everything that can be checked without torch, then work."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from tllm.ops.core import ranks
from tllm.ops.core.data.records import Data
from tllm.ops.core.errors import InputError, check_range, import_extra
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.training.job import open_job
from tllm.ops.dp_tune import accounting
from tllm.ops.dp_tune.accounting import Charge
from tllm.ops.dp_tune.allowance import Allowance, allow
from tllm.ops.dp_tune.data import (
    Unit,
    check_common,
    check_labels,
    check_public,
    label_list,
    read_units,
    task_of,
)
from tllm.ops.dp_tune.ledger import Ledger, default_place
from tllm.ops.dp_tune.planning import plan
from tllm.ops.dp_tune.settings import PrivacySettings, Task, default_model
from tllm.ops.dp_tune.spending import opened_ledger, read_spending

__all__ = ["account", "dp_tune", "plan"]

METRICS = ("epsilon", "delta", "noise_multiplier", "sample_rate", "eval_loss", "eval_accuracy")
ACCOUNT_METRICS = ("epsilon", "delta", "noise_multiplier", "sample_rate", "steps")


@dataclass(frozen=True, kw_only=True)
class PrivateInputs:
    """Checked inputs, beside those that every training command has."""

    units: list[Unit]
    task: Task
    labels: list[str]
    public: list[Unit]
    proxy: list[Unit]
    settings: PrivacySettings
    ledger: Ledger
    allowance: Allowance


def dp_tune(
    data: Data,
    out: Place,
    settings: PrivacySettings,
    *,
    model: Place | None = None,
    ledger: Place | None = None,
    eval_data: Data | None = None,
    proxy: Data | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned on `data`, keeping the ledger within the budget.

    `eval_data` and `proxy` must be public. The other arguments are the flags of `tllm dp-tune`.
    """
    import_extra("dp_accounting", "dp")
    with recording() as private:  # remarks on private rows stay out of the result
        units = read_units(data, settings.user_field, settings.task)
    with collecting_warnings() as warnings, recording():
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
            "dp-tune",
            METRICS,
            model or default_model(task),
            out,
            (data, eval_data, proxy),
            settings=settings.training,
            options=options,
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
            from tllm.ops.dp_tune.runner import run  # torch takes seconds to import

            return replace(run(job, request), warnings=warnings)


def _labels(units: Sequence[Unit], settings: PrivacySettings) -> list[str]:
    if task_of(units) == "causal":
        if settings.labels:
            raise InputError("--labels is for a classifier, but the rows have no 'label'.")
        return []
    if settings.full or settings.adapter or settings.lora_rank or settings.lora_targets:
        raise InputError("A classifier tunes only its head. Drop --full, --adapter and LoRA flags.")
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


def account(
    *,
    sample_rate: float | None = None,
    steps: int | None = None,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    delta: float = 1e-5,
    ledger: Place | None = None,
    options: RunOptions | None = None,
) -> Result:
    """ε from the noise multiplier, or the reverse. A `ledger`'s spending is counted in."""
    requirements = parse_requirements((options or RunOptions()).require, ACCOUNT_METRICS)
    given = SimpleNamespace(**locals())
    check_range(given, "steps", "epsilon", above=0)
    check_range(given, "noise_multiplier", least=0.05)
    check_range(given, "sample_rate", above=0, most=1)
    check_range(given, "delta", least=1e-14, most=0.5)
    with collecting_warnings() as warnings:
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
    return Result(None, metrics, details, warnings, unmet(requirements, metrics))
