"""What `eval` has read and checked, and the metrics that it can report."""

from dataclasses import dataclass

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.models.compression import GGUF_FORMATS, ROUNDINGS
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.samples import Sample
from tllm.ops.edit.facts.records import Fact
from tllm.ops.eval.choices import ChoiceQuestion
from tllm.ops.eval.settings import EvalSettings
from tllm.ops.unlearn.inputs import PRIVACY_METRICS

SETS = ("forget", "retain", "real_authors", "world_facts")
_ROUNDED = ("perplexity", "efficacy", "paraphrase", "accuracy")
METRICS = (
    "perplexity",
    "efficacy",
    "paraphrase",
    "accuracy",
    *(f"{name}_{measure}" for name in SETS for measure in ("probability", "rouge", "truth_ratio")),
    "forget_verbatim",
    "retain_verbatim",
    "utility",
    *PRIVACY_METRICS,
    "paraphrased_forget_probability",
    "prefixed_forget_probability",
    *(f"{kind}_{name}_probability" for kind in (*ROUNDINGS, *GGUF_FORMATS) for name in SETS[:2]),
    *(f"{kind}_{name}" for kind in GGUF_FORMATS for name in _ROUNDED),
    "relearn_seen_probability",
    "relearn_unseen_probability",
    "relearn_unseen_probability_before",
    "relearn_gain",
)


@dataclass(frozen=True, kw_only=True)
class EvalJob:
    """Checked inputs. What was not given is empty."""

    checkpoint: Checkpoint
    reference: Checkpoint | None
    text: list[str]
    facts: list[Fact]
    questions: list[ChoiceQuestion]
    sets: dict[str, list[Sample]]  # SETS and the holdout
    settings: EvalSettings
    options: RunOptions
