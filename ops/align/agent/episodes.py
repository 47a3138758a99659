"""An agent's logged episodes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import refuse_all
from tllm.ops.core.settings import Data

_COLUMNS = ("steps", "reward", "instruction", "task_id")


@dataclass(frozen=True, order=True)
class EpisodeStep:
    """What the agent saw, and what it then did."""

    observation: str
    action: str
    thought: str = ""


@dataclass(frozen=True)
class Episode:
    task_id: str
    instruction: str
    steps: tuple[EpisodeStep, ...]
    reward: float
    where: str = field(default="", compare=False)

    @property
    def row(self) -> dict[str, Any]:
        steps = [{k: v for k, v in asdict(step).items() if v} for step in self.steps]
        task = {"task_id": self.task_id, "instruction": self.instruction}
        return task | {"steps": steps, "reward": self.reward}

    @property
    def merit(self) -> tuple[float, int, tuple[EpisodeStep, ...]]:
        """More reward, then fewer steps. The steps settle the rest, so file order plays no part."""
        return self.reward, -len(self.steps), self.steps


def read_episodes(source: Data) -> list[Episode]:
    episodes = read_records(source, _episode, _COLUMNS)
    refuse_all(
        [
            f"{other.where}: task {first.task_id!r} has another instruction at {first.where}. "
            "Give each task its own task_id."
            for first, *others in by_task(episodes).values()
            for other in others
            if other.instruction != first.instruction
        ]
    )
    return episodes


def _episode(record: Record) -> Episode:
    instruction, reward = record.text("instruction", "task").strip(), record.number("reward")
    if not 0 <= reward <= 1:
        raise record.refusal(f"'reward' is {reward:g}. Scale rewards to lie from 0 to 1.")
    steps = tuple(
        EpisodeStep(
            (step.optional_text("observation") or "").strip(),
            step.text("action").strip(),
            (step.optional_text("thought") or "").strip(),
        )
        for step in record.records("steps", "'observation' and 'action'")
    )
    task = (record.optional_text("task_id") or instruction).strip()
    return Episode(task, instruction, steps, reward, record.where)


def by_task(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    tasks: dict[str, list[Episode]] = {}
    for episode in episodes:
        tasks.setdefault(episode.task_id, []).append(episode)
    return tasks


def episode_lines(episodes: Sequence[Episode]) -> bytes:
    return "".join(json.dumps(episode.row) + "\n" for episode in episodes).encode()


def holds_episodes(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(12) == b'{"task_id": '
