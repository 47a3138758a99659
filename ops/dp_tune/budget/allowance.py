"""What a run may do, given what its ledger has spent. No torch here."""

from dataclasses import dataclass

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.dp_tune.budget.accounting import affordable, spent
from tllm.ops.dp_tune.budget.batch_size import Budget, candidates, recommend, sizes
from tllm.ops.dp_tune.budget.ledger import Ledger, LedgerEntry
from tllm.ops.dp_tune.settings import EPOCHS, PrivacySettings, Task

_SPENT = 0.98  # of the budget; what is left beyond this would buy only noise


@dataclass(frozen=True)
class Allowance:
    """It depends on N, the settings and the ledger, and on nothing else about the data."""

    step: LedgerEntry  # what each step writes into the ledger
    batch_size: int
    steps: int  # of each trial
    steps_left: int  # of all trials, that the budget still pays for
    charged: int  # to this run, before it was interrupted
    delta: float


def allow(
    job: TrainingJob,
    settings: PrivacySettings,
    ledger: Ledger,
    task: Task,
    units: int,
    delta: float,
) -> Allowance:
    epochs, earlier = settings.epochs or EPOCHS[task], ledger.charges
    budget = Budget(units, epochs, settings.epsilon, delta, earlier, settings.trials)
    if settings.batch_size and settings.batch_size > units:
        raise InputError(f"--batch-size is more than the {units} {settings.unit}s that there are.")
    if not all(entry.private for entry in ledger.entries):
        warn(
            f"Earlier steps in {ledger.path.name} had seeded noise. ε does not cover their output."
        )
    public = settings.model_dump() | {"save_seconds": None, "micro_batch_tokens": None}
    run = digest(job.checkpoint.weights_hash, str(job.out.path), public, units, job.options.seed)
    own = [entry for entry in ledger.entries if entry.run == run]
    if job.out.resume and own:
        step, batch_size = own[-1], round(own[-1].sample_rate * units)
        wanted = budget.charge(batch_size, step.noise_multiplier)
        left = affordable(wanted, settings.epsilon, delta, earlier)
        return Allowance(step, batch_size, budget.steps(batch_size), left, own.count(step), delta)
    check_unspent(ledger, settings.epsilon, delta)
    batch_size = settings.batch_size or recommend(
        candidates(budget, sizes(budget, settings.min_steps)), settings.min_steps
    )
    step = LedgerEntry(
        run=run,
        sample_rate=batch_size / units,
        noise_multiplier=budget.noise(batch_size),
        private=not settings.not_private_seeded_noise,
        user_field=settings.folded_user_field,
    )
    steps = budget.steps(batch_size)
    return Allowance(step, batch_size, steps, settings.trials * steps, 0, delta)


def check_unspent(ledger: Ledger, epsilon: float, delta: float) -> None:
    if (used := spent(ledger.charges, delta)) >= _SPENT * epsilon:
        raise spent_budget(ledger, used, epsilon)


def spent_budget(ledger: Ledger, used: float, epsilon: float) -> InputError:
    return InputError(
        f"The budget is spent: the data of {ledger.path} already has ε = {used:.3f} of "
        f"{epsilon:g}. --epsilon is the total for these records, under any file name or ledger, so "
        "another run needs a higher one."
    )
