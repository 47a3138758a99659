"""Train one router on the Tchebycheff objective, with the experts frozen."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tllm.ops.align.experts.bundle import Blend
from tllm.ops.align.experts.mixing import Mixer, Router
from tllm.ops.align.experts.scoring import Rewards, Scale, blended_sums
from tllm.ops.align.experts.settings import ExpertSettings
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.descent import Descent
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan

_PACE = 0.1  # of the objectives' weights


def reweighted(weights: Tensor, preference: Tensor, scores: Tensor, pace: float = _PACE) -> Tensor:
    """A step of mirror descent: the objective that lags most gains weight."""
    return ((1 - pace) * weights.log() + 3 * pace * preference * (1 - scores)).softmax(0)


def new_router(mixer: Mixer, number: int) -> Router:
    """It starts as the soup. That is our choice: the paper starts from equal shares."""
    preference, router = mixer.description.routers[number], {}
    shares = [
        (*preference, 0)[min(n, len(preference))] for n in mixer.description.members(preference)
    ]
    for layer in mixer.layers:
        inputs = next(expert[layer] for expert in mixer.experts if layer in expert).down.shape[1]
        device = mixer.model.net.get_submodule(layer).weight.device
        router[layer] = torch.zeros(len(shares), inputs + 1, device=device)
        router[layer][:, -1] = torch.tensor(shares)
    return router


class RouterTraining:
    """Likelihoods are differentiated, and judges work by REINFORCE. The paper uses PPO."""

    def __init__(
        self, mixer: Mixer, rewards: Rewards, scale: Scale, settings: ExpertSettings, seed: int
    ) -> None:
        self._mixer, self._rewards, self._scale = mixer, rewards, scale
        self._settings, self._seed = settings, seed
        base = mixer.ensemble(((1.0, Blend()),))
        # Rows differ in likelihood far more than blends do, so each is set against the base's.
        with torch.no_grad():
            texts = rewards.texts.items()
            self._baselines = {n: blended_sums(mixer.model, rows, base) for n, rows in texts}

    def _rows(self, step: int, count: int) -> list[int]:
        return batch_at(step, count, self._settings.batch_size, self._seed)

    def train(self, number: int) -> Router:
        mixer, rewards, scale = self._mixer, self._rewards, self._scale
        preference = torch.tensor(mixer.description.routers[number])
        weights = preference.clone()
        ensemble = mixer.ensemble(((1.0, Blend(routers=((number, 1.0),))),))

        def losses(step: int) -> Iterator[Tensor]:
            scores = torch.zeros_like(preference)
            for n in filter(preference.__getitem__, rewards.texts):
                rows = self._rows(step, len(rewards.texts[n]))
                batch = [rewards.texts[n][row] for row in rows]
                gain = blended_sums(mixer.model, batch, ensemble) - self._baselines[n][rows]
                score = gain.sum() / sum(len(e.scored) for e in batch) / scale.spans[n]
                scores[n] = score.item()
                yield -float(weights[n]) * score
            if any(preference[n] for n in rewards.judges):
                prompts = [rewards.prompts[row] for row in self._rows(step, len(rewards.prompts))]
                answers, judged = rewards.answers(mixer.model, prompts, ensemble, self._seed + step)
                advantages = torch.zeros(len(answers))
                for n, found in judged.items():
                    scaled = (torch.tensor(found) - scale.zeros[n]) / scale.spans[n]
                    scores[n] = scaled.mean()
                    advantages += weights[n] * (scaled - scaled.mean())
                sums = blended_sums(mixer.model, answers, ensemble)
                yield -(advantages.to(sums) * sums).mean()
            weights.copy_(reweighted(weights, preference, scores))

        plan = replace(
            TrainPlan.constant(self._settings.steps, self._settings.lr), schedule="linear"
        )
        Loop(Descent(mixer.routers[number].values(), losses), plan).run()
        return {
            layer: tensor.requires_grad_(False) for layer, tensor in mixer.routers[number].items()
        }
