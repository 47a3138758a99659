"""`tllm align agent`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tllm.cli.command import Run, Streamed
from tllm.cli.options import Chat, Force, ModelName, Out, Resume, check_one_reader, resolve_model
from tllm.cli.output import show_row, show_text
from tllm.ops.align.agent.settings import AgentMethod, AgentSettings, PlaySettings, PolicyName
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

_ENV = Option("--env", metavar="ENV", help="FILE.py:CLASS, or textworld:GAME?NAME=NUMBER&...")
_EPISODES = Option(metavar="DATA", help="Rows with task_id, instruction, steps and reward.")
Seeds = Annotated[str, Option(metavar="FIRST:END", help="The tasks to play, by seed.")]
Samples = Annotated[int, Option(help="Episodes for each task.")]
Temperature = Annotated[float, Option(help="The mean over a task's samples; 0 is greedy.")]
MaxSteps = Annotated[int, Option(help="The most actions in an episode.")]
Iterations = Annotated[int, Option(help="Descents of each tree.")]
Exploration = Annotated[float, Option(help="The weight of doubt in the search.")]


def agent(
    run: Run,
    training: TrainSettings,
    episodes: Annotated[str | None, _EPISODES] = None,
    weak: Annotated[
        str | None, Option(metavar="MODEL", help="A model that explores --env for episodes.")
    ] = None,
    env: Annotated[str | None, _ENV] = None,
    model: ModelName = None,
    out: Out = Path("agent-model"),
    method: Annotated[
        AgentMethod, Option(help="mcts and tree-dpo use trees; the others are baselines.")
    ] = AgentSettings.method,
    min_reward: Annotated[
        float, Option(help="Teach no path below this. A reward of 0 is never taught.")
    ] = AgentSettings.min_reward,
    iterations: Iterations = AgentSettings.iterations,
    exploration: Exploration = AgentSettings.exploration,
    beta: Annotated[float, Option(help="DPO's pull towards the start.")] = AgentSettings.beta,
    seeds: Seeds = AgentSettings.seeds,
    eval_seeds: Annotated[
        str, Option(metavar="FIRST:END", help="The tasks to test on, if there is an --env.")
    ] = AgentSettings.eval_seeds,
    samples: Samples = AgentSettings.samples,
    temperature: Temperature = AgentSettings.temperature,
    max_steps: MaxSteps = AgentSettings.max_steps,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Teach a strong agent from a weak one's successes and failures.

    \b
    Examples:
      tllm align agent --episodes episodes.jsonl --out m1
      tllm align agent --weak small --env game.py:Game --out m1
    """
    from tllm.ops.align.agent.job import teach_agent

    check_one_reader(model=model, weak=weak, episodes=episodes)
    settings = AgentSettings(
        method=method,
        min_reward=min_reward,
        iterations=iterations,
        exploration=exploration,
        beta=beta,
        seeds=seeds,
        eval_seeds=eval_seeds,
        samples=samples,
        temperature=temperature,
        max_steps=max_steps,
    )
    return teach_agent(
        out,
        model=resolve_model(model),
        episodes=episodes,
        weak=None if weak is None else resolve_model(weak),
        env=env,
        settings=settings,
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )


def play(
    run: Run,
    env: Annotated[str, _ENV],
    model: ModelName = None,
    policy: Annotated[
        PolicyName, Option(help="Who plays: --model, chance, or the environment's own solution.")
    ] = "model",
    out: Annotated[Path | None, Option(help="A file to log the episodes in.")] = None,
    seeds: Seeds = PlaySettings.seeds,
    samples: Samples = PlaySettings.samples,
    temperature: Temperature = PlaySettings.temperature,
    max_steps: MaxSteps = PlaySettings.max_steps,
    chat: Chat = None,
    force: Force = False,
) -> Result:
    """Play in an environment, to score an agent or to log its episodes.

    \b
    Example:
      tllm align agent play --model m1 --env game.py:Game --seeds 1000:1100
    """
    from tllm.ops.align.agent import job

    return job.play(
        env,
        model=resolve_model(model) if policy == "model" else "",
        policy=policy,
        out=out,
        settings=PlaySettings(
            seeds=seeds, samples=samples, temperature=temperature, max_steps=max_steps
        ),
        chat=chat,
        options=run.options,
        force=force,
    )


def tree(
    run: Run,
    episodes: Annotated[str, _EPISODES],
    task: Annotated[str | None, Option(help="Show only this task_id.")] = None,
    iterations: Iterations = AgentSettings.iterations,
    exploration: Exploration = AgentSettings.exploration,
) -> Result | Streamed:
    """Show each task's tree, its best path and its preference pairs. One JSON line for each.

    \b
    Example:
      tllm align agent tree --episodes episodes.jsonl --task 7
    """
    from tllm.ops.align.agent.job import show_trees

    def draw(row: dict[str, Any]) -> None:
        heading = [f"Task {row['task_id']}: {row['instruction']}", "  mean   n"]
        show_text("\n".join([*heading, *row["drawing"], ""]))

    settings = AgentSettings(iterations=iterations, exploration=exploration)
    emit = show_row if run.as_json else draw
    result = show_trees(episodes, emit, task=task, settings=settings, options=run.options)
    return result if run.options.dry_run else Streamed(result)
