"""Roll a policy out in an environment. No torch here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from tllm.ops.align.agent.environments import Environment, State
from tllm.ops.align.agent.episodes import Episode, EpisodeStep, by_task
from tllm.ops.align.agent.settings import PlaySettings, seed_range
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import progress
from tllm.ops.core.uncertainty import Estimates, mean_of

# The episode so far, the state, a temperature and a source of chance. None gives up.
Policy = Callable[[Episode, State, float, Random], EpisodeStep | None]


def random_policy(_: Episode, state: State, __: float, chance: Random) -> EpisodeStep:
    if not state.actions:
        raise InputError("--policy random needs an environment that lists its 'actions'.")
    return EpisodeStep(state.observation, chance.choice(state.actions))


def solution_policy(environment: Environment) -> Policy:
    left: list[str] = []

    def act(so_far: Episode, state: State, *_: object) -> EpisodeStep | None:
        if not so_far.steps:
            left[:] = environment.solution()
        return EpisodeStep(state.observation, left.pop(0)) if left else None

    return act


def roll_out(
    environment: Environment, policy: Policy, settings: PlaySettings, seed: int, task: str
) -> list[Episode]:
    """A task's samples run from half of the temperature to one and a half times it."""
    seeds, last = seed_range("seeds", settings.seeds), settings.samples - 1
    episodes = []
    with progress(task, len(seeds) * settings.samples) as advance:
        for number, index in ((n, i) for n in seeds for i in range(settings.samples)):
            temperature = settings.temperature * (0.5 + index / last if last else 1)
            instruction, state = environment.reset(number)
            episode = Episode(str(number), instruction, (), 0.0, f"seed {number}")
            chance = Random(f"{seed}-{number}-{index}")
            while not state.done and len(episode.steps) < settings.max_steps:
                if (step := policy(episode, state, temperature, chance)) is None:
                    break
                state = environment.step(step.action)
                episode = replace(episode, steps=(*episode.steps, step), reward=state.reward)
            episodes.append(episode)
            advance(1)
    return episodes


def outcomes(episodes: Sequence[Episode]) -> Estimates:
    """Tasks are the unit, since one task's samples are not independent."""
    tasks = [[episode.reward for episode in group] for group in by_task(episodes).values()]
    return {
        "reward": mean_of([sum(rewards) / len(rewards) for rewards in tasks]),
        "success": mean_of([rewards.count(1) / len(rewards) for rewards in tasks]),
    }
