"""Score a blend on every objective, on a scale where the base has 0 and each own expert 1."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from tllm.ops.align.experts.bundle import Blend, Blends
from tllm.ops.align.experts.mixing import Mixer
from tllm.ops.align.experts.objectives import Judge, Objectives, RewardModel
from tllm.ops.align.experts.settings import ExpertSettings
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.generation.decoding import EnsembleMember, end_tokens, generate
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.likelihood import log_probs
from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, batches, pack
from tllm.ops.core.models.pretrained import load_own_tokenizer, load_pretrained
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import warn
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.prompts import Prompt, encode_prompt
from tllm.ops.core.text.samples import hold_out, subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.settings import DEFAULT_WINDOW


def blended_sums(
    model: Model, examples: Sequence[Example], ensemble: Sequence[EnsembleMember]
) -> Tensor:
    """Each example's log-probability under the ensemble's normalised geometric mean."""
    sums = [torch.empty(0)] * len(examples)
    for rows in batches([example.tokens for example in examples], PACK_NODES):
        tree = pack([examples[row].tokens[:-1] for row in rows])
        paths = zip(rows, tree.paths, strict=True)
        nodes = [path[at - 1] for row, path in paths for at in examples[row].scored]
        logits = torch.zeros((), device=model.device)
        for weight, speaking in ensemble:
            with speaking():
                logits = logits + weight * model.logits(final_states(model, tree)[nodes])
        labels = torch.tensor([label for row in rows for label in examples[row].labels])
        scores = log_probs(logits, labels.to(model.device))
        for row, own in zip(
            rows, scores.split([len(examples[r].scored) for r in rows]), strict=True
        ):
            sums[row] = own.sum()
    return torch.stack(sums)


@torch.no_grad()
def _judged(net: Any, tokenizer: Any, label: int | None, prompt: str, response: str) -> float:
    if tokenizer.chat_template:
        turns = [Turn("user", prompt), Turn("assistant", response)]
        inputs = tokenizer.apply_chat_template(turns, truncation=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, response, truncation=True, return_tensors="pt")
    logits = net(**inputs.to(net.device)).logits[0]
    if label is None:
        return float(logits[0])
    return float(logits[label] - torch.cat([logits[:label], logits[label + 1 :]]).logsumexp(0))


def _judge(reward: RewardModel, device: torch.device) -> Judge:
    net = load_pretrained(AutoModelForSequenceClassification, reward.folder, reward.name, device)
    return partial(_judged, net, load_own_tokenizer(reward.folder, reward.name), reward.label)


class Rewards:
    """Texts whose likelihood is an objective, and judges of answers to prompts for the others."""

    def __init__(self, objectives: Objectives, base: Checkpoint, settings: ExpertSettings) -> None:
        self._encoder, context = Encoder(load_tokenizer(base)), base.architecture.context
        words = Formatter(self._encoder, context, chat=settings.chat, window=DEFAULT_WINDOW)
        rewards = dict(enumerate(objectives.rewards))
        self.texts: Mapping[int, Sequence[Example]] = {
            n: words.examples(r) for n, r in rewards.items() if isinstance(r, list)
        }
        self._models = {n: r for n, r in rewards.items() if isinstance(r, RewardModel)}
        self.judges: dict[int, Judge] = {n: r for n, r in rewards.items() if callable(r)}
        self.prompts = [
            (prompt, encode_prompt(self._encoder, prompt, settings.chat, None))
            for prompt in (objectives.prompts if len(self.texts) < len(rewards) else [])
        ]
        refuse_all(
            [
                f"{prompt.where}: the prompt has {len(ids)} tokens; the model takes {context - 1}."
                for prompt, ids in self.prompts
                if len(ids) >= context
            ]
        )
        self.count, self._sampling = len(rewards), Sampling(settings.max_new_tokens, 1.0)

    @property
    def data(self) -> object:
        """What --resume tells runs apart by."""
        texts = [[example.tokens for example in examples] for examples in self.texts.values()]
        return texts, [ids for _, ids in self.prompts], [m.name for m in self._models.values()]

    def load_judges(self, device: torch.device) -> None:
        self.judges.update({n: _judge(model, device) for n, model in self._models.items()})

    def limited(self, count: int) -> Self:
        part = copy.copy(self)
        part.texts = {n: subsample(examples, count) for n, examples in self.texts.items()}
        part.prompts = subsample(self.prompts, count)
        return part

    def split(self, most: int) -> tuple[Self, Self]:
        """Rows to train on, and a quarter to test on."""
        if any(0 < size < 4 for size in (*map(len, self.texts.values()), len(self.prompts))):
            raise InputError("Routers need at least 4 rows of each --reward file and of --prompts.")
        rest, held = copy.copy(self), copy.copy(self)
        parts = {n: hold_out(rows, min(len(rows) // 4, most)) for n, rows in self.texts.items()}
        rest.texts, held.texts = ({n: part[at] for n, part in parts.items()} for at in (0, 1))
        rest.prompts, held.prompts = hold_out(self.prompts, min(len(self.prompts) // 4, most))
        return rest, held

    def answers(
        self,
        model: Model,
        prompts: Sequence[tuple[Prompt, list[int]]],
        ensemble: Sequence[EnsembleMember],
        seed: int,
    ) -> tuple[list[Example], dict[int, list[float]]]:
        """A sampled answer to each prompt, and each judge's rewards for them."""
        generator, ids = torch.Generator().manual_seed(seed), [ids for _, ids in prompts]
        drawn = generate(model, ids, self._sampling, generator=generator, ensemble=ensemble)
        examples, pairs = [], []
        for (prompt, start), answer in zip(prompts, drawn, strict=True):
            room = min(self._sampling.max_new_tokens, model.architecture.context - len(start))
            # Stopping is a choice too, and a reward for brevity needs its gradient.
            tokens = start + answer + sorted(end_tokens(model))[: len(answer) < room]
            examples.append(Example(tokens, list(range(len(start), len(tokens)))))
            pairs.append((prompt.text, self._encoder.continuation(start, answer)))
        return examples, {n: [judge(*pair) for pair in pairs] for n, judge in self.judges.items()}

    @torch.no_grad()
    def raw(self, model: Model, ensemble: Sequence[EnsembleMember], seed: int) -> list[float]:
        """Log-likelihood a token, or the mean reward."""
        found = {
            n: float(blended_sums(model, rows, ensemble).sum()) / sum(len(e.scored) for e in rows)
            for n, rows in self.texts.items()
        }
        if self.judges:
            judged = self.answers(model, self.prompts, ensemble, seed)[1]
            found |= {n: fmean(rewards) for n, rewards in judged.items()}
        return [found[number] for number in range(self.count)]


class Scale:
    """Measures blends on some rows, each blend once."""

    def __init__(self, mixer: Mixer, rewards: Rewards, seed: int) -> None:
        self._mixer, self._rewards, self._seed = mixer, rewards, seed
        self._known: dict[object, list[float]] = {}
        self.zeros = self._raw(((1.0, Blend()),))
        self.spans = []
        for number, name in enumerate(mixer.description.objectives):
            span = self._raw(((1.0, Blend(((number, 1.0),))),))[number] - self.zeros[number]
            if span <= 0:
                warn(f"The expert {name!r} is no better than the base on its own reward.")
            self.spans.append(abs(span) or 1.0)

    def _raw(self, blends: Blends) -> list[float]:
        if blends not in self._known:
            ensemble = self._mixer.ensemble(blends)
            self._known[blends] = self._rewards.raw(self._mixer.model, ensemble, self._seed)
        return self._known[blends]

    def __call__(self, blends: Blends) -> list[float]:
        rows = zip(self._raw(blends), self.zeros, self.spans, strict=True)
        return [(value - zero) / span for value, zero, span in rows]
