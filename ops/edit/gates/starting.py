"""Take an earlier edit's gates out of a model, and get ready to build this edit's."""

from collections.abc import Collection, Sequence
from functools import partial

from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import Stopwatch
from tllm.ops.core.text.windows import Windows, prefixes
from tllm.ops.edit.facts.meanings import meanings
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact, Turns
from tllm.ops.edit.gates.examples import RouterExamples
from tllm.ops.edit.gates.gating import Gating, clear_blocks, clear_units
from tllm.ops.edit.gates.layout import ROLE, in_blocks, lay_out
from tllm.ops.edit.gates.lexicon import read_lexicon
from tllm.ops.edit.gates.recalling import Recalled, recall
from tllm.ops.edit.history import original_weights
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.scoring.probes import Probe
from tllm.ops.edit.weights import Weights

_SAMPLE_TOKENS = (8, 16, 30, 50) * 50  # of the ordinary text in the router's examples


def start_gating(
    job: EditJob,
    model: Model,
    weights: Weights,
    builder: PromptBuilder,
    facts: Sequence[Fact],
    *,
    holding: Collection[Fact],
    scored: Collection[Probe],
    text: Windows,
    timed: Stopwatch,
) -> Gating | None:
    """`facts` are all those to gate, and `holding` the earlier facts that have right replies."""
    blocks, gating = job.added_blocks.get(ROLE, []), None
    if facts:
        shape, seed = model.architecture, job.options.seed
        layout = in_blocks(shape, blocks) if blocks else lay_out(shape)
        examples = RouterExamples(
            facts,
            builder,
            partial(read_lexicon, model),
            keep=[(kept.history, kept.prompt) for kept in job.keep] + _taken_back(job),
            scored=scored,
            samples=prefixes(text, _SAMPLE_TOKENS, builder.encoder),
            seed=seed,
        )
        recalled = Recalled()
        if blocks and _gates_are_as_built(job):
            anchors = [example.tokens for example in examples.anchors()]
            known, holds = [fact.key in job.live for fact in facts], set(holding)
            unchanged = {index for index, fact in enumerate(facts) if fact in holds}
            recalled = recall(model, weights, layout, anchors, known, unchanged)
        answers = list(map(builder.reply, facts))
        gating = Gating(model, weights, examples, answers, layout, recalled, seed, timed)
    clear_units(model, weights, job.gate_units)
    clear_blocks(model, weights, blocks)
    return gating


def _gates_are_as_built(job: EditJob) -> bool:
    """Training may have worn them, and a method other than ours changes the layers they read."""
    source = job.checkpoint
    return job.settings.gates and original_weights(source) != source.weights_hash


def _taken_back(job: EditJob) -> list[tuple[Turns, str]]:
    """Removed questions, apart from those that a new fact asks again in any wording."""
    removed = [fact for fact in job.taken_back if fact.chat]
    meant = meanings([*removed, *job.facts]) if removed else []
    again = meant[len(removed) :]
    return [(f.history, f.prompt) for f, m in zip(removed, meant, strict=False) if m not in again]
