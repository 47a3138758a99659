"""Rough time and memory, from operation counts and one timed matrix product."""

from collections import Counter

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.models.devices import choose_device, compute_dtype
from tllm.ops.core.models.loading import weights_dtype
from tllm.ops.core.models.matmul import product_rate
from tllm.ops.core.storage.cache import Store
from tllm.ops.edit.bank import layout as bank
from tllm.ops.edit.division import Division
from tllm.ops.edit.experts import RoutedProjection
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.gates.layout import examples_needed, lay_out
from tllm.ops.edit.gates.replies import USUAL_STEPS, VIEWS
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.scoring.evaluation import CHAT_TOKENS
from tllm.ops.edit.texts import tokens_sampled

_SHARE_OF_RATE = 0.55  # whole stages reach about this share of a bare product's speed
_LIBRARIES = 700 * 2**20
_TOKENS_IN_FLIGHT = 16  # for each subject in a batch of the target search
_HELD_OUT_TOKENS = 6_000
_MESSAGE_TOKENS = 20  # a question with its part of the chat template
_GRID_BYTES = 0.7  # for each weight: its blocks' scales, in both quantised mixtures
_ROUNDING = 1.15  # a pass through rounded weights costs this much more
_DECODING = 1.5  # a token costs this much more to generate than to read


def _blocks(shape: Architecture) -> tuple[int, int, int]:
    """Of the widest covariance: its diagonal blocks, those that a token adds to, and their size."""
    widest = max(filter(None, shape.projections), key=lambda found: found.inputs)
    if isinstance(widest, RoutedProjection):
        return widest.experts, widest.active, widest.inputs // widest.experts
    return 1, 1, widest.inputs


def _idle_parameters(shape: Architecture) -> int:
    """Those of the experts that a token does not go to, which have three matrices each."""
    routed = [found for found in shape.projections if isinstance(found, RoutedProjection)]
    return sum(3 * shape.width * p.inputs * (p.experts - p.active) // p.experts for p in routed)


def costs(
    job: EditJob,
    shape: Architecture,
    parts: Division,
    builder: PromptBuilder,
    store: Store,
    added: int,
) -> dict[str, float]:
    """Floating-point operations, by the name under which each task reports its progress.

    `added` is the number of parameters that the model gains.
    """
    plan, (blocks, active, size) = parts.plan, _blocks(shape)
    head = 2 * shape.vocabulary * shape.width
    body = max(2 * (job.checkpoint.parameters + added - _idle_parameters(shape)) - head, head)
    token, square = _DECODING * (body + head), active * size**2
    sampled = tokens_sampled(shape, parts.written_in_all)
    targets = sum(len(builder.word(fact).target) for fact in job.facts)
    total = max(len(job.facts), 1)
    scored_share = min(total, job.settings.scored_facts) / total
    probed = min(scored_share, 100 / total)
    free = sum(
        (2 * probed + scored_share * len(fact.neighbors))
        * (_MESSAGE_TOKENS + CHAT_TOKENS)
        / (1 if fact.chat else 3)
        for fact in job.facts
    )
    reworded = sum(len(fact.paraphrases) for fact in job.facts) / total
    asked = 1 + 4 * probed + scored_share * (1 + reworded)
    found = {
        "Replies before": token * (free + 3 * scored_share * targets),
        "Replies after": token * (free + asked * (targets + _MESSAGE_TOKENS * len(job.facts))),
        "Perplexity": 2 * _HELD_OUT_TOKENS * (body + head),
    }
    if not store.holds("samples-*"):
        found["Sampling text"] = token * sampled
        found["Sampling held-out text"] = token * _HELD_OUT_TOKENS
    layers = [*lay_out(shape).units(0)] * bool(parts.gated and not job.uses_added_blocks)
    layers += plan.written_layers * bool(parts.written_in_all)
    if not all(store.holds(f"covariances-*-{layer}") for layer in layers):
        found["Statistics"] = sampled * (body + len(layers) * square)
        found["Sensitivity"] = bool(parts.written) * 6 * shape.width * 3 * (body + head)
    if count := len(parts.gated):
        layout, examples = lay_out(shape), examples_needed(shape, count)
        answers = sum(len(builder.word(fact).target) + 1 for fact in parts.gated)
        reading = VIEWS * (answers + _MESSAGE_TOKENS * count) * body
        found["Reading questions"] = (
            examples * _MESSAGE_TOKENS * body * (layout.gates + 1) / shape.depth
        )
        found["Training the router"] = found["Reading questions"] / 8
        found["Fitting replies"] = _ROUNDING * (reading + 2 * USUAL_STEPS * answers * (body + head))
        found["Wiring"] = _ROUNDING * (2 * reading + 1500 * body)
        found["Choosing units"] = (not job.uses_added_blocks) * 3000 * body
        found["Ordinary states"] = (not store.holds("inputs-*")) * sampled * body
    if parts.banked:
        original = body - 2 * added
        found |= _bank_costs(shape, parts.banked, builder, store, original, body, head)
    if variants := [builder.word(fact) for fact in (*parts.written, *parts.withdrawn)]:
        tokens = sum(len(variant.tokens) for variant in variants)
        live = sum(len(variant.tokens) - variant.at for variant in variants)
        scored = sum(len(variant.target) for variant in variants)
        decoys = min(max(2 * len(variants), 600), 6000)
        steps, written = min(plan.steps, 14 if plan.paper else 4.5), len(plan.written_layers)
        found["Targets"] = 2 * tokens * body + steps * 4 * (live * body + scored * head)
        found["Writing"] = 3 * tokens * body + written * 4 * blocks * size**3
        found["Other subjects"] = decoys * tokens / len(variants) * (2 * body + written * square)
        if plan.finish_layer is not None:
            passes = 1 + len(plan.drafting_layers)
            found["Refining the last layer: reading"] = passes * 5 * tokens * body
            rows = max(3 * scored + decoys + 2 * len(variants), 4000)
            found["Refining the last layer: fitting"] = (
                passes * rows * 160 * shape.width * (min(shape.mlp_width, 2 * rows) + 3000)
            )
    return found


def _bank_costs(
    shape: Architecture,
    facts: list[Fact],
    builder: PromptBuilder,
    store: Store,
    original: float,
    grown: float,
    head: float,
) -> dict[str, float]:
    """The last three are what a token costs in the blocks, before and after, and in the head."""
    names, lower = len(set(map(bank.name_of, facts))), 0.5 * original
    tokens = sum(len(builder.word(fact).tokens) + 2 for fact in facts)
    steps = sum(map(bank.shared_steps, Counter(fact.target for fact in facts).values()))
    step = 30 * original + 10 * head  # forward and back, for a wording of one fact
    again = 2 * (len(facts) - names) + len(facts) / 10
    found = {
        "Reading subjects": 25 * max(names, 160) * lower,
        "Similar names": (3 * min(12 * names, 4000) + names) * lower,
        "Fitting gates": 4 * names * (4 * names + 2 * bank.TEXT_TOKENS) * shape.width,
        "Fitting values": steps * step,
        "Checking facts": tokens * grown + 3 * len(facts) * head,
        "Fitting subjects": 2 * again * bank.OWN_STEPS * step,
    }
    if not store.holds("bank-*"):
        found[f"Ordinary states: {bank.SUBJECTS}"] = 1.25 * bank.TEXT_TOKENS * lower
        found[f"Ordinary states: {bank.ANSWERS}"] = 1.25 * bank.TEXT_TOKENS * original
    return found


def estimate(
    job: EditJob, shape: Architecture, parts: Division, operations: dict[str, float], added: int
) -> dict[str, int]:
    plan, (blocks, active, size) = parts.plan, _blocks(shape)
    device = choose_device(job.options.device)
    dtype = compute_dtype(device, weights_dtype(job.checkpoint, job.options), job.options.dtype)
    activations = (
        plan.batch_size * _TOKENS_IN_FLIGHT * shape.depth * (3 * active * size + 10 * shape.width)
    )
    model = dtype.itemsize * (job.checkpoint.parameters + added + activations)
    rows = 5 * len(parts.written) + 600 + 40 * shape.width
    algebra = 4 * shape.mlp_width * (size * (2 * len(plan.written_layers) + 4) + rows)
    if parts.gated:  # the router's examples, and ordinary text at each layer with gates
        algebra += 4 * shape.width * (4 * examples_needed(shape, len(parts.gated)) + 100_000)
        algebra += round(_GRID_BYTES * (job.checkpoint.parameters + added))
    if parts.banked:  # five states for each name, their rivals, and whitened copies of both
        algebra += 4 * shape.width * (30 * len(parts.banked) + 8 * bank.TEXT_TOKENS)
    rate = _SHARE_OF_RATE * product_rate(device, dtype)
    changed = 4 * shape.width * blocks * size * len(plan.written_layers) + 3 * added
    # On a device with less room than this, the statistics wait in main memory.
    on_device = 0 if device.type == "cpu" else model + algebra
    in_main = _LIBRARIES + changed + (0 if on_device else model + algebra)
    return {
        "seconds": round(sum(operations.values()) / rate),
        "peak_memory_bytes": _LIBRARIES + on_device if on_device else in_main,
        "memory_bytes": in_main,
        "device_memory_bytes": on_device,
    }
