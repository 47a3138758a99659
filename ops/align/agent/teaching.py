"""SFT or DPO on the chosen episodes, and then a test of the saved student in the environment."""

from collections.abc import Sequence
from statistics import fmean

from tllm.ops.align.agent.claims import play_test, reward_claim
from tllm.ops.align.agent.environments import Environment
from tllm.ops.align.agent.episodes import Episode, by_task
from tllm.ops.align.agent.examples import EpisodeExamples
from tllm.ops.align.agent.playing import outcomes
from tllm.ops.align.agent.policy import taught_chat
from tllm.ops.align.agent.settings import AgentSettings
from tllm.ops.align.agent.transcripts import Transcripts, sample
from tllm.ops.align.direct_preference import DPO
from tllm.ops.align.supervised import SFT
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.lifecycle.memory import MemoryEstimate, estimate
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet, training_peak
from tllm.ops.core.training.run import TrainingMethod
from tllm.ops.core.training.settings import make_plan
from tllm.ops.core.training.steps import SFT_DEFAULTS, LogRow, TrainStep
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.core.uncertainty import mean_of, uncertainty, values


def transcripts(job: TrainingJob) -> Transcripts:
    source, chat = job.checkpoint, taught_chat(job.checkpoint, job.settings.chat)
    encoder = Encoder(load_tokenizer(source))
    return Transcripts(
        encoder,
        source.architecture.context,
        chat=chat,
        window=job.settings.window,
        preview=job.preview,
    )


def unplayed_estimate(job: TrainingJob, explorer: Checkpoint) -> MemoryEstimate:
    """For episodes that are yet to be played, and may fill every micro-batch."""
    plan = make_plan(job.settings, SFT_DEFAULTS, job.checkpoint.architecture, 1)
    step, again = WorkingSet(others=[explorer]), job.settings.gradient_checkpointing
    return estimate(training_peak(job.checkpoint, job.options, plan, step, checkpointing=again))


class Teaching(TrainingMethod):
    """`weak` holds the weak model's episodes on the test's tasks, if there is such a model."""

    def __init__(
        self,
        job: TrainingJob,
        settings: AgentSettings,
        words: Transcripts,
        episodes: Sequence[Episode],
        examples: EpisodeExamples,
        environment: Environment | None,
        weak: Sequence[Episode],
    ) -> None:
        pairs = [(sample(chosen), sample(rejected)) for chosen, rejected in examples.pairs]
        self._inner = (
            DPO(job, pairs, [], settings.beta, words)
            if pairs
            else SFT(job, list(map(sample, examples.paths)), [], words=words)
        )
        self.plan, self.data, self.working_set = (
            self._inner.plan,
            self._inner.data,
            self._inner.working_set,
        )
        self.lessons = self._inner.lessons
        self.settings = self._inner.settings | {"method": settings.method}
        self.sizes = self._inner.sizes | {
            "episodes": len(episodes),
            "tasks": len(by_task(episodes)),
        }
        self._testing, self._chat, self._seed = settings.testing, words.chat, job.options.seed
        self._environment, self._weak = environment, weak
        self._logged = {
            "episode_reward": fmean(episode.reward for episode in episodes),
            "taught_reward": fmean(episode.reward for episode in examples.taught),
        }

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        return self._inner.train_step(trainable)

    def observe_again(self, exact: Model) -> None:
        self._inner.observe_again(exact)

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        fitted = self._inner.measure(saved, log)
        metrics = {"loss": fitted.metrics["loss"]} | self._logged
        if self._environment is None:
            return Findings(metrics, fitted.claims, private=fitted.private)
        played = play_test(saved, self._environment, self._testing, self._chat, self._seed)
        found = outcomes(played)
        if self._weak:
            gains = [a.reward - b.reward for a, b in zip(played, self._weak, strict=True)]
            found |= {"weak_reward": outcomes(self._weak)["reward"], "gain": mean_of(gains)}
        claim, private = reward_claim(played, self._testing)
        return Findings(metrics | values(found), [claim], uncertainty(found), private=private)
