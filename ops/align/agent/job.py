"""The agent operations: check everything that can be checked without torch, then play or train."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated

from tllm.ops.align.agent.claims import ENVIRONMENT
from tllm.ops.align.agent.environments import Environment, open_environment
from tllm.ops.align.agent.episodes import (
    Episode,
    by_task,
    episode_lines,
    holds_episodes,
    read_episodes,
)
from tllm.ops.align.agent.examples import choose_examples, describe_task
from tllm.ops.align.agent.playing import Policy, outcomes, random_policy, roll_out, solution_policy
from tllm.ops.align.agent.settings import AgentSettings, PlaySettings, PolicyName, seed_range
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError, check_choice
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import output_file, publish_file
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Emit, Flag, MainModel, ModelName, Place
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.core.uncertainty import uncertainty, values

_PLAYED = ("reward", "success")
_TAUGHT = (*_PLAYED, "weak_reward", "gain", "episode_reward", "taught_reward", "loss")


def _model_policy(source: Checkpoint, options: RunOptions, chat: bool | None) -> Policy:
    from tllm.ops.align.agent.policy import ModelPolicy, taught_chat  # torch takes seconds
    from tllm.ops.core.models.loading import load_model

    return ModelPolicy(load_model(source, options), taught_chat(source, chat))


def _acted(episodes: Sequence[Episode]) -> list[Episode]:
    if not (kept := [episode for episode in episodes if episode.steps]):
        raise InputError("The policy never took an action, so there are no episodes to keep.")
    return kept


@operation("align agent play", _PLAYED)
def play(
    env: Annotated[object, Flag("ENV")],
    *,
    model: MainModel = DEFAULT_MODEL,
    policy: PolicyName = "model",
    out: Place | None = None,
    settings: PlaySettings = PlaySettings(),
    chat: bool | None = None,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Score a policy by roll-out, and with `out` log its episodes.

    Args:
        env: FILE.py:CLASS, or textworld:GAME?NAME=NUMBER&... In Python, an environment object too.
        policy: Who plays: --model, chance, or the environment's own solution.
        out: A file to log the episodes in.
    """
    file = None if out is None else output_file(out, (), holds_episodes, force=force)
    source = open_checkpoint(model, options.base) if policy == "model" else None
    with open_environment(env) as environment:
        if options.dry_run:
            environment.reset((seeds := seed_range("seeds", settings.seeds))[0])
            needed = {"estimate": to_read([source], options)} if source else {}
            return planned(episodes=len(seeds) * settings.samples, **needed)
        simple = random_policy if policy == "random" else solution_policy(environment)
        actor = _model_policy(source, options, chat) if source else simple
        episodes = roll_out(environment, actor, settings, options.seed, "Playing")
        found = outcomes(episodes)
    details = {"episodes": len(episodes)} | uncertainty(found)
    if file:
        return publish_file(file, episode_lines(_acted(episodes)), values(found), details)
    return Result(None, values(found), details)


def _explore(
    weak: Checkpoint, environment: Environment, settings: AgentSettings, options: RunOptions
) -> tuple[list[Episode], list[Episode]]:
    """Episodes to learn from, and the weak model's own on the test's tasks."""
    policy = _model_policy(weak, options, None)
    explored = roll_out(environment, policy, settings.exploring, options.seed, "Exploring")
    tested = roll_out(environment, policy, settings.testing, options.seed, "Testing the weak model")
    return _acted(explored), tested


@operation("align agent", (*_TAUGHT, *TRAINING_METRICS), records=True)
def teach_agent(
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    episodes: Data | None = None,
    weak: ModelName | None = None,
    env: Annotated[object, Flag("ENV")] = None,
    settings: AgentSettings = AgentSettings(),
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` taught from `episodes`, or from `weak`'s play in `env`.

    Args:
        episodes: Rows with task_id, instruction, steps and reward.
        weak: A model that explores --env for episodes.
        env: FILE.py:CLASS, or textworld:GAME?NAME=NUMBER&... In Python, an environment object too.
    """
    if (episodes is None) == (weak is None) or (weak is not None and env is None):
        raise InputError(
            "Give either logged --episodes, or a --weak model and an --env to explore."
        )
    logged = [] if episodes is None else read_episodes(episodes)
    examples = choose_examples(logged, settings) if logged else None
    job = open_job(model, out, (episodes, weak), training, options, force=force, resume=resume)
    explorer = None if weak is None else open_checkpoint(weak)
    with nullcontext() if env is None else open_environment(ENVIRONMENT.take(env)) as environment:
        tested: list[Episode] = []
        if environment:
            environment.reset((unseen := seed_range("eval-seeds", settings.eval_seeds))[0])
            if any(e.task_id.isdecimal() and int(e.task_id) in unseen for e in logged):
                warn("Some task_id is among --eval-seeds, so the test may be on taught tasks.")
        from tllm.ops.align.agent.teaching import Teaching, transcripts, unplayed_estimate
        from tllm.ops.core.models.loading import check_loadable
        from tllm.ops.core.training.run import tune

        words = transcripts(job)
        if explorer and environment:
            for source in (job.checkpoint, explorer):
                check_loadable(source, job.options)
            if job.options.dry_run:
                count = len(seed_range("seeds", settings.seeds)) * settings.samples
                return planned(episodes=count, estimate=unplayed_estimate(job, explorer))
            logged, tested = _explore(explorer, environment, settings, job.options)
        examples = examples or choose_examples(logged, settings)
        method = Teaching(job, settings, words, logged, examples, environment, tested)
        return tune(job, method)


@operation("align agent tree", ("tasks", "episodes"))
def show_trees(
    episodes: Data,
    emit: Emit,
    *,
    task: str | None = None,
    settings: Annotated[
        AgentSettings, Flag(only=("merge_above", "iterations", "exploration"))
    ] = AgentSettings(),
    options: RunOptions = RunOptions(),
) -> Result:
    """Hand each task's tree to `emit`.

    Args:
        episodes: Rows with task_id, instruction, steps and reward.
        task: Show only this task_id.
    """
    tasks = by_task(read_episodes(episodes))
    if task is not None:
        check_choice("task", task, tasks)
        tasks = {task: tasks[task]}
    metrics = {"tasks": len(tasks), "episodes": sum(map(len, tasks.values()))}
    if options.dry_run:
        return Result(None, metrics, {"dry_run": True})
    for group in tasks.values():
        emit(describe_task(group, settings))
    return Result(None, metrics)
