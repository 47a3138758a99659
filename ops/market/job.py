"""The market operations. Solving from a table needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.data.mixture_weights import parse_weights
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Flag, MainModel, ModelName, Place, Plot
from tllm.ops.core.text.samples import Sample, hold_out, read_samples
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.market import sweeping
from tllm.ops.market.reporting import METRICS, report
from tllm.ops.market.scores import Scores, read_scores
from tllm.ops.market.settings import EntrySettings, MarketSettings
from tllm.ops.market.solving import is_enumerable, solve

_ENTERED = (*METRICS, "objective", "objective_before", "adoption", "welfare_before")
_PLOTTER = "tllm simulate-market"
_MOST_MEASURED = 256  # examples of each type


def _texts(data: Mapping[str, Data], settings: MarketSettings) -> dict[str, list[Sample]]:
    if not data:
        raise InputError("Give --data TYPE=FILE once for each user type.")
    if settings.types:
        raise InputError("--types chooses a table's columns. Here each --data is a type.")
    parse_weights("weights", settings.weights, list(data))
    return {name: read_samples(source) for name, source in data.items()}


def _sources(models: Sequence[Place]) -> dict[str, Checkpoint]:
    if len(set(names := list(map(str, models)))) < len(names):
        raise InputError("A model is given twice. Platforms can pick the same one anyway.")
    return {name: open_checkpoint(name) for name in names}


def _measured(
    models: Sequence[Place], data: Mapping[str, Data], settings: MarketSettings, options: RunOptions
) -> Scores:
    texts, sources = _texts(data, settings), _sources(models)
    from tllm.ops.market.measuring import Ruler, choose_unit  # torch takes seconds to import

    ruler = Ruler(choose_unit(list(sources.values()), options), _MOST_MEASURED)
    values = [
        [0.0] * len(texts) if options.dry_run else ruler.measure(source, options, texts)[0]
        for source in sources.values()
    ]
    scores = Scores(list(sources), list(texts), values)
    return replace(scores, details={"scores": scores.rows, "unit": ruler.unit})


@operation("simulate-market", (*METRICS, "harmful_arrivals"))
def simulate_market(
    scores: Data | None = None,
    *,
    models: Annotated[Sequence[ModelName], Flag(name="model")] = (),
    data: Annotated[Mapping[str, Data] | None, Flag("TYPE=DATA")] = None,
    sweep: Annotated[Sequence[int], Flag("2,3,4", commas=True)] = (),
    plot: Plot | None = None,
    settings: MarketSettings = MarketSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Solve the market of a table of `scores`, or of `models` measured on each type's `data`.

    Args:
        scores: A table: each model's name, and a score for each type.
        models: In place of --scores: a model to measure.
        data: A user type's text.
        sweep: Also let the models arrive in turn, with so many platforms.
    """
    if (scores is None) == (not models) or (scores is not None and data):
        raise InputError("Give either a table of --scores, or each --model and each type's --data.")
    counts = [settings.replace(platforms=count).platforms for count in sweep]
    picture = None if plot is None else plot_file(plot, force, _PLOTTER)
    if scores is None:
        table = _measured(models, data or {}, settings, options)
    else:
        table = read_scores(scores, settings.types)
    game = table.game(settings)
    if options.dry_run:
        plan: dict[str, object] = {"models": len(game.models), "types": game.types}
        plan |= {"estimate": to_read(_sources(models).values(), options)} if models else {}
        return planned(exhaustive=is_enumerable(game), **plan)
    metrics, details = report(game, solve(game, options.seed))
    metrics["harmful_arrivals"] = None
    if counts or picture:
        details["sweep"] = rows = sweeping.sweep(game, counts or [game.platforms], options.seed)
        harmful = list(dict.fromkeys(row["arrival"] for row in rows if row["lowers_welfare"]))
        if harmful:
            warn(f"Users' welfare falls with the arrival of: {', '.join(harmful)}.")
        metrics["harmful_arrivals"] = len(harmful)
        details["plot"] = picture and str(picture.publish(sweeping.draw(rows, _PLOTTER)))
    return Result(None, metrics, details | table.details)


@operation("simulate-market enter", (*_ENTERED, *TRAINING_METRICS), records=True)
def enter_market(
    incumbents: Annotated[Sequence[ModelName], Flag(name="incumbent")],
    data: Annotated[Mapping[str, Data], Flag("TYPE=DATA")],
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    entry: EntrySettings = EntrySettings(),
    settings: Annotated[
        MarketSettings, Flag(only=("platforms", "weights", "temperature"))
    ] = MarketSettings(),
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` trained to win users, and solve the market with it.

    Args:
        incumbents: A rival.
        data: A user type's text.
        entry: How the entrant is trained.
        settings: The market's platforms and users.
    """
    if not incumbents or settings.top:
        raise InputError("Give each rival as an --incumbent. --top does not apply.")
    texts = _texts(data, settings)
    if few := [name for name, rows in texts.items() if len(rows) < 2]:
        raise InputError(f"--data {few[0]}: one row leaves none to test on. Give more.")
    parts = {name: hold_out(rows, len(rows) // 5 or 1) for name, rows in texts.items()}
    taught, unseen = ({name: part[at] for name, part in parts.items()} for at in (0, 1))
    job = open_job(
        model, out, (*data.values(), *incumbents), training, options, force=force, resume=resume
    )
    sources = _sources(incumbents)
    from tllm.ops.core.training.run import tune  # torch takes seconds to import
    from tllm.ops.market.entering import MarketEntry
    from tllm.ops.market.measuring import Ruler, choose_unit

    unit = choose_unit([job.checkpoint, *sources.values()], job.options)
    ruler = Ruler(unit, entry.limit, job.settings.chat, job.settings.window)
    method = MarketEntry(job, entry, settings, ruler, taught, unseen)
    method.working_set = replace(method.working_set, others=list(sources.values()))
    if not job.options.dry_run:
        found = [ruler.measure(s, job.options, taught, unseen) for s in sources.values()]
        method.known, method.market = (
            Scores(list(sources), list(texts), values) for values in zip(*found, strict=True)
        )
    return tune(job, method)
