"""What `align agent` claims, and how that is measured. No torch here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tllm.ops.align.agent.environments import (
    Environment,
    State,
    named_environment,
    open_environment,
)
from tllm.ops.align.agent.episodes import Episode, EpisodeStep
from tllm.ops.align.agent.playing import outcomes, roll_out
from tllm.ops.align.agent.settings import PlaySettings
from tllm.ops.core.checkpoints.evidence import Row, as_lines, stored_rows
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.checks import Case, Need, check
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.state import step_folder
from tllm.ops.core.storage.tolerances import tolerance

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

ENVIRONMENT = Need("env", named_environment, metavar="ENV", runs_code=True)
_NAME, _EPISODES = "agent.reward", "episodes.jsonl"


def play_test(
    model: "Model", environment: Environment, testing: PlaySettings, chat: bool | None, seed: int
) -> list[Episode]:
    from tllm.ops.align.agent.policy import ModelPolicy

    return roll_out(environment, ModelPolicy(model, chat), testing, seed, "Testing")


def reward_claim(
    played: Sequence[Episode], testing: PlaySettings
) -> tuple[Claim, dict[str, bytes]]:
    """And its private file, by which an audit on this machine knows the environment again."""
    reward = outcomes(played)["reward"]
    stated = {"seeds": testing.seeds, "max_steps": testing.max_steps}
    claim = Claim(check=_NAME, value=reward.value, tolerance=tolerance(reward), parameters=stated)
    return claim, {_EPISODES: as_lines(episode.row for episode in played)}


def _replays(rows: Sequence[Row], environment: Environment, testing: PlaySettings) -> bool:
    """Whether the same actions bring the same observations and rewards."""
    scripts = {row["task_id"]: row["steps"] for row in rows}

    def repeat(so_far: Episode, state: State, *_: object) -> EpisodeStep | None:
        for stored in scripts[so_far.task_id][len(so_far.steps) :][:1]:
            step = EpisodeStep(**{"observation": ""} | stored)
            is_allowed = not state.actions or step.action in state.actions
            return step if is_allowed and step.observation == state.observation else None
        return None

    return [e.row for e in roll_out(environment, repeat, testing, 0, "Replaying")] == list(rows)


@check(_NAME, needs=ENVIRONMENT, served="tllm plays episodes only with local weights")
def _reward(model: "Model", case: Case) -> float:
    stated, kept = case.settings, case.step and step_folder(case.step) / _EPISODES
    testing = PlaySettings(seeds=stated["seeds"], max_steps=stated["max_steps"])
    with open_environment(case.given) as environment:
        if kept and kept.exists() and not _replays(stored_rows(kept), environment, testing):
            raise InputError(
                f"this is not the environment of step {case.number}, or its seed does not settle "
                "it: the step's own episodes go otherwise in it"
            )
        played = play_test(model, environment, testing, stated["chat"], case.seed)
    return outcomes(played)["reward"].value
