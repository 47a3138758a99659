"""A language model as an agent."""

import math
from random import Random

import torch

from tllm.ops.align.agent.environments import State
from tllm.ops.align.agent.episodes import Episode, EpisodeStep
from tllm.ops.align.agent.transcripts import Transcripts, parse_reply
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.settings import DEFAULT_WINDOW

_REPLY_TOKENS = 64
COMMAND = "align agent"


def taught_chat(checkpoint: Checkpoint, chat: bool | None) -> bool | None:
    """The user's choice, or else the wording that the model was last taught in."""
    taught = [s.settings.get("chat") for s in checkpoint.lineage.steps if s.command == COMMAND]
    return bool(taught[-1]) if chat is None and taught else chat


class ModelPolicy:
    """It chooses among the listed actions by likelihood, and writes its own if none are listed."""

    def __init__(self, model: Model, chat: bool | None) -> None:
        encoder, context = Encoder(model.tokenizer), model.architecture.context
        self._model, self._words = (
            model,
            Transcripts(encoder, context, chat=chat, window=DEFAULT_WINDOW),
        )
        self._known: dict[tuple[Episode, State], list[float]] = {}  # a task's samples share much

    def __call__(
        self, so_far: Episode, state: State, temperature: float, chance: Random
    ) -> EpisodeStep | None:
        if not state.actions:
            return self._written(so_far, state, temperature, chance)
        scores = self._scores(so_far, state)
        if temperature == 0:
            return EpisodeStep(state.observation, state.actions[scores.index(max(scores))])
        weights = [math.exp((score - max(scores)) / temperature) for score in scores]
        return EpisodeStep(state.observation, chance.choices(state.actions, weights)[0])

    def _scores(self, so_far: Episode, state: State) -> list[float]:
        if (so_far, state) not in self._known:
            steps = [EpisodeStep(state.observation, action) for action in state.actions]
            # Every action must be scored after the same history, so all leave room for the longest.
            sizes = [len(self._words.encoder.ids(f" {action}")) for action in state.actions]
            examples = [
                self._words.next_step(so_far, step, max(sizes) - size)
                for step, size in zip(steps, sizes, strict=True)
            ]
            found = token_scores(self._model, examples, None)
            self._known[so_far, state] = [row.sum().item() for row in found]
        return self._known[so_far, state]

    def _written(
        self, so_far: Episode, state: State, temperature: float, chance: Random
    ) -> EpisodeStep | None:
        example = self._words.next_step(so_far, EpisodeStep(state.observation, "?"), _REPLY_TOKENS)
        prompt = example.tokens[: example.scored[0]]
        generator = torch.Generator().manual_seed(chance.getrandbits(32))
        sampling = Sampling(_REPLY_TOKENS, temperature)
        (answer,) = generate(self._model, [prompt], sampling, generator=generator)
        return parse_reply(state.observation, self._words.encoder.continuation(prompt, answer))
