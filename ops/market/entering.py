"""Train an entrant towards the user types that it can win."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from random import Random

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.run import TrainingMethod
from tllm.ops.core.training.settings import Defaults, TrainPlan, make_plan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel, Vector
from tllm.ops.market.game import Floats
from tllm.ops.market.measuring import Ruler, Texts
from tllm.ops.market.reporting import report, summary
from tllm.ops.market.scores import Scores
from tllm.ops.market.settings import EntrySettings, MarketSettings
from tllm.ops.market.solving import solve

ENTRANT = "entrant"
_DEFAULTS = Defaults(lr=2e-5, batch_size=8, epochs=1, schedule="linear", fewest_steps=20)
_SHARPNESS, _ROUNDS = 4, 4


@dataclass(frozen=True)
class Stakes:
    """The entry objective F. Scores are in units of the incumbents' mean best, by our choice:
    exp(-loss) is so small that the paper's sigmoid would be flat."""

    weights: Floats
    best: Floats  # each type's best incumbent score

    @property
    def _unit(self) -> float:
        return float(self.weights @ self.best)

    def adoption(self, scores: Floats) -> Floats:
        found: Floats = expit(_SHARPNESS * (scores - self.best) / self._unit)
        return found

    def objective(self, scores: Floats) -> float:
        return float(self.weights @ (self.adoption(scores) * scores)) / self._unit

    def slopes(self, scores: Floats) -> Floats:
        """Of F in each type's log-score, which is minus its loss."""
        adopted, scaled = self.adoption(scores), scores / self._unit
        found: Floats = self.weights * adopted * (1 + _SHARPNESS * scaled * (1 - adopted)) * scaled
        return found


class Entering(TrainStep):
    """The entrant is scored afresh a few times. A step's few rows would score it too roughly."""

    def __init__(
        self,
        trainable: TrainableModel,
        method: "MarketEntry",
        stakes: Stakes,
        plan: TrainPlan,
        seed: int,
    ) -> None:
        super().__init__(trainable)
        self._examples, self._settings, self._ruler = method.examples, method.entry, method.ruler
        self._stakes, self._plan, self._seed = stakes, plan, seed
        self._sizes = [
            self._ruler.size(trainable.model, rows) / len(rows) for rows in self._examples
        ]

    def _scores(self, step: int) -> Floats:
        if step % -(-self._plan.steps // _ROUNDS) == 0:
            parts = [subsample(rows, self._ruler.limit) for rows in self._examples]
            logs = [
                self.trainable.read(p).sums().sum() / self._ruler.size(self.trainable.model, p)
                for p in parts
            ]
            self.kept["scores"] = torch.stack(logs).cpu().double().exp()
        return self.kept["scores"].numpy()

    def _shares(self, step: int) -> tuple[Floats, Floats]:
        """How often each type is drawn, and the weight of its loss."""
        stakes, plain = self._stakes, np.ones(len(self._examples))
        if self._settings.scheme == "resample":
            return stakes.weights * (stakes.adoption(self._scores(step)) ** 2 + 1e-12), plain
        if self._settings.scheme == "mixture":
            return stakes.weights, plain
        extra = (self._settings.pull or 0) * stakes.slopes(self._scores(step))
        return stakes.weights, 1 + extra / stakes.weights.clip(1e-12)

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        (often, weights), chance = self._shares(step), Random(f"{self._seed}-{step}")
        count = self._plan.batch_size
        # Evenly spaced draws keep every batch close to the wanted mixture.
        points = (np.arange(count) + chance.random()) / count * often.sum()
        kinds = np.searchsorted(often.cumsum(), points).tolist()
        batch: list[Example] = [chance.choice(self._examples[kind]) for kind in kinds]
        factors = [weights[kind] / self._sizes[kind] / count for kind in kinds]

        def loss(reading: ModelOutput) -> Tensor:
            sums = reading.sums()
            return -sums @ sums.new_tensor([factors[row] for row in reading.rows])

        value, gradient = self.trainable.gradient(batch, loss)
        return gradient, {"loss": value, "rows": np.bincount(kinds, minlength=len(often)).tolist()}


class MarketEntry(TrainingMethod):
    """`known` and `market` hold the incumbents' scores on the taught and the held-out text."""

    known: Scores
    market: Scores

    def __init__(
        self,
        job: TrainingJob,
        entry: EntrySettings,
        settings: MarketSettings,
        ruler: Ruler,
        taught: Texts,
        unseen: Texts,
    ) -> None:
        entry = entry.settled()
        self.entry, self.ruler, self._market, self._seed = entry, ruler, settings, job.options.seed
        self.examples, self._unseen = (ruler.examples(job.checkpoint, t) for t in (taught, unseen))
        count = sum(map(len, self.examples))
        self.plan = make_plan(job.settings, _DEFAULTS, job.checkpoint.architecture, count)
        self.settings = entry.model_dump() | asdict(ruler) | {"weights": settings.weights}
        self.data = [[example.tokens for example in rows] for rows in self.examples]
        self.sizes = {"examples": count}
        self.lessons = Lessons([example.sample for rows in self.examples for example in rows])
        self.working_set = WorkingSet([example for rows in self.examples for example in rows])

    def _stakes(self, scores: Scores) -> Stakes:
        game = scores.game(self._market)
        return Stakes(game.weights, game.scores.max(0))

    def observe(self, model: Model) -> None:
        self._before = np.array(self.ruler.scores(model, self._unseen))

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        return Entering(trainable, self, self._stakes(self.known), self.plan, self._seed)

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        own, old, stakes = (
            self.ruler.scores(saved, self._unseen),
            self.market,
            self._stakes(self.market),
        )
        wider = replace(old, models=[*old.models, ENTRANT], values=[*old.values, own])
        before, after = old.game(self._market), wider.game(self._market)
        metrics, details = report(after, solution := solve(after, self._seed))
        profiles = solution.equilibria or solution.cycle
        metrics |= {
            "objective": stakes.objective(np.array(own)),
            "objective_before": stakes.objective(self._before),
            "adoption": float(np.mean(np.array(profiles) == len(old.models))) if profiles else None,
            "welfare_before": summary(before, solve(before, self._seed))["welfare"],
        }
        return Findings(metrics, [], details | {"scores": wider.rows, "unit": self.ruler.unit})
