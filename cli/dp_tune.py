"""`tllm dp-tune`, `dp-tune plan` and `dp-tune account`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Chat, Force, Out, Resume, check_one_reader, listed, resolve_model
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import DEFAULT_MODEL
from tllm.ops.core.results import Result
from tllm.ops.dp_tune.settings import DEFAULT_ENCODER, Clipping, PrivacySettings, Task

_D = PrivacySettings(epsilon=1)
_Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A hub name, a folder, or - for the upstream command's output. Default: $TLLM_MODEL, "
        f"then {DEFAULT_MODEL}, or {DEFAULT_ENCODER} for a classifier.",
    ),
]
_Delta = Annotated[float | None, Option(help="Default: 1e-5, or less if N is above 10,000.")]
_Epochs = Annotated[float | None, Option(help="Default: 4, or 16 for a classifier.")]
_MinSteps = Annotated[int, Option(help="The fewest steps that a recommended batch size allows.")]
_Proxy = Annotated[
    str | None, Option(metavar="DATA", help="PUBLIC rows like yours, to choose the clipping bound.")
]
_Rank = Annotated[int | None, Option(help="LoRA's rank. Default: 8.")]
_Targets = Annotated[str | None, Option(help="Layers for LoRA. Default: all linear.")]


def _model(given: str | None) -> str | None:
    """None leaves the choice to the task."""
    return resolve_model(given) if given is not None or os.environ.get("TLLM_MODEL") else None


def dp_tune(
    run: Run,
    data: Annotated[
        str | None,
        Option("--data", metavar="DATA", help="Private rows. With `label`, a classifier is tuned."),
    ] = None,
    epsilon: Annotated[
        float | None, Option(help="The total budget for this data, earlier runs included.")
    ] = None,
    delta: _Delta = None,
    model: _Model = None,
    out: Out = Path("private-model"),
    ledger: Annotated[
        Path | None, Option(help="The record of all spending. Default: DATA.ledger.")
    ] = None,
    task: Annotated[
        Task | None, Option(help="Needed if rows have both a reply and a `label`.")
    ] = None,
    user_field: Annotated[
        str | None, Option(help="Protect all rows that share this field, not each row alone.")
    ] = None,
    labels: Annotated[
        str | None, Option(help="The classes, with commas. Default: those in the data.")
    ] = None,
    eval_data: Annotated[
        str | None, Option(metavar="DATA", help="PUBLIC rows to score the result on.")
    ] = None,
    proxy: _Proxy = None,
    epochs: _Epochs = None,
    batch_size: Annotated[
        int | None, Option(help="The expected batch. Default: as `dp-tune plan` recommends.")
    ] = None,
    min_steps: _MinSteps = _D.min_steps,
    lr: Annotated[
        list[float] | None, Option(help="The learning rate. Repeat it to search, at a charge.")
    ] = None,
    clip: Annotated[
        list[float] | None, Option(help="The clipping bound. Repeat it to search, at a charge.")
    ] = None,
    clipping: Annotated[Clipping, Option(help="automatic is g / (norm + 0.01).")] = _D.clipping,
    lora_rank: _Rank = None,
    lora_targets: _Targets = None,
    adapter: Annotated[bool, Option("--adapter", help="Save a PEFT adapter.")] = False,
    full: Annotated[bool, Option("--full", help="Tune every weight, which is slow.")] = False,
    micro_batch_tokens: Annotated[int, Option(help="Tokens run at once.")] = _D.micro_batch_tokens,
    window: Annotated[
        int, Option(help="Tokens in each piece of text; a classifier reads only the first.")
    ] = _D.window,
    chat: Chat = None,
    save_seconds: Annotated[
        float, Option(help="How often to save the state that --resume needs.")
    ] = _D.save_seconds,
    new_data: Annotated[
        bool,
        Option(
            "--new-data",
            help="Vouch that the model's steps from another machine never read this data.",
        ),
    ] = False,
    not_private_seeded_noise: Annotated[
        bool,
        Option("--not-private-seeded-noise", help="For tests: the result has NO privacy."),
    ] = False,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Tune a model on private data, with differential privacy.

    \b
    Example:
      tllm dp-tune --data private.jsonl --epsilon 3 --out m1
    where each line of private.jsonl is like
      {"text": "The parcel came late."}, or {"text": "...", "label": "delivery"}
    """
    if data is None or epsilon is None:
        raise InputError("Give --data and --epsilon, as in: --data private.jsonl --epsilon 3.")
    check_one_reader(model=model, data=data, eval_data=eval_data, proxy=proxy)
    settings = PrivacySettings(
        epsilon=epsilon,
        delta=delta,
        task=task,
        user_field=user_field,
        labels=listed(labels),
        epochs=epochs,
        batch_size=batch_size,
        min_steps=min_steps,
        lr=tuple(lr or ()),
        clip=tuple(clip or ()),
        clipping=clipping,
        lora_rank=lora_rank,
        lora_targets=lora_targets,
        adapter=adapter,
        full=full,
        micro_batch_tokens=micro_batch_tokens,
        window=window,
        chat=chat,
        save_seconds=save_seconds,
        new_data=new_data,
        not_private_seeded_noise=not_private_seeded_noise,
    )
    from tllm.ops.dp_tune import job

    return job.dp_tune(
        data,
        out,
        settings,
        model=_model(model),
        ledger=ledger,
        eval_data=eval_data,
        proxy=proxy,
        options=run.options,
        force=force,
        resume=resume,
    )


def plan(
    run: Run,
    records: Annotated[int, Option(help="How many records there are, or users.")],
    epsilon: Annotated[float, Option(help="The total budget.")],
    delta: _Delta = None,
    task: Annotated[Task | None, Option(help="Default: the proxy's, or causal.")] = None,
    epochs: _Epochs = None,
    min_steps: _MinSteps = _D.min_steps,
    ledger: Annotated[Path | None, Option(help="Count in what this ledger has spent.")] = None,
    proxy: _Proxy = None,
    model: _Model = None,
    lora_rank: _Rank = None,
    lora_targets: _Targets = None,
    plot: Annotated[Path | None, Option(help="Draw the plan in this PNG file.")] = None,
    force: Force = False,
) -> Result:
    """Recommend a batch size and a clipping bound. It reads no private data and spends nothing.

    \b
    Example:
      tllm dp-tune plan --records 8000 --epsilon 3 --plot plan.png
    """
    from tllm.ops.dp_tune import job

    check_one_reader(model=model, proxy=proxy)
    settings = PrivacySettings(
        epsilon=epsilon,
        delta=delta,
        epochs=epochs,
        min_steps=min_steps,
        lora_rank=lora_rank,
        lora_targets=lora_targets,
    )
    return job.plan(
        records,
        settings,
        task=task,
        proxy=proxy,
        model=_model(model) if proxy else None,
        ledger=ledger,
        plot=plot,
        options=run.options,
        force=force,
    )


def account(
    run: Run,
    sample_rate: Annotated[float | None, Option(help="The chance of being in a batch.")] = None,
    steps: Annotated[int | None, Option(help="How many steps.")] = None,
    noise_multiplier: Annotated[float | None, Option(help="Give this to get epsilon.")] = None,
    epsilon: Annotated[float | None, Option(help="Give this to get the noise multiplier.")] = None,
    delta: Annotated[float, Option(help="The delta at which epsilon is stated.")] = 1e-5,
    ledger: Annotated[Path | None, Option(help="Count in what this ledger has spent.")] = None,
) -> Result:
    """Convert between the noise multiplier and epsilon, or total a ledger.

    \b
    Example:
      tllm dp-tune account --sample-rate 0.01 --steps 1000 --noise-multiplier 1
    """
    from tllm.ops.dp_tune import job

    return job.account(
        sample_rate=sample_rate,
        steps=steps,
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
        delta=delta,
        ledger=ledger,
        options=run.options,
    )
