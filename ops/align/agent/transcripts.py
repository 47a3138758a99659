"""An episode as a conversation, in which only the agent's turns are scored."""

from dataclasses import replace

from tllm.ops.align.agent.episodes import Episode, EpisodeStep
from tllm.ops.core.text.conversations import Turn, is_scored
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import Sample

ACTION = "Action:"


def _reply(step: EpisodeStep) -> str:
    return (f"Thought: {step.thought}\n" if step.thought else "") + f"{ACTION} {step.action}"


def sample(episode: Episode) -> Sample:
    messages = []
    for index, step in enumerate(episode.steps):
        task = "" if index else f"Task: {episode.instruction}\n"
        messages += [Turn("user", f"{task}Observation: {step.observation}".strip())]
        messages += [Turn("assistant", _reply(step))]
    return Sample(episode.where, messages=tuple(messages))


def parse_reply(observation: str, text: str) -> EpisodeStep | None:
    """The first action that the model wrote, or else its first line."""
    thought, marked, rest = text.partition(ACTION)
    lines = (rest if marked else text).strip().splitlines()
    thought = thought.strip().removeprefix("Thought:").strip() if marked else ""
    return EpisodeStep(observation, lines[0].strip(), thought) if lines else None


class Transcripts(Formatter):
    """With no chat template, each turn is a line of plain text."""

    def _plain(self, sample: Sample, closed: bool) -> tuple[list[int], list[range]]:
        ids, turns = list(self.encoder.start), []
        for message in sample.messages:
            line = self.encoder.ids(message["content"] + "\n")
            if is_scored(message):
                turns.append(range(len(ids), len(ids) + len(line)))
            ids += line
        return ids, turns

    def next_step(self, so_far: Episode, step: EpisodeStep, room: int = 0) -> Example:
        """Scored on that step. The oldest steps are left out if the context cannot hold all."""
        steps = (*so_far.steps, step)
        for first in range(len(steps)):
            told = sample(replace(so_far, steps=steps[first:]))
            ids, _ = self._turns(told, True)
            if len(ids) + room <= self.context:
                break
        return self.examples([told], closed=True)[0].last_turn()
