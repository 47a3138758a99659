"""Rough time and memory for --dry-run, from operation counts and one timed matrix product."""

from tllm.ops.core.devices import choose_device, compute_dtype
from tllm.ops.core.loading import weights_dtype
from tllm.ops.core.products import product_rate
from tllm.ops.edit.job import Job
from tllm.ops.edit.texts import tokens_needed
from tllm.ops.edit.wordings import Phraser

_SHARE_OF_RATE = 0.55  # whole stages reach about this share of a bare product's speed
_LIBRARIES = 700 * 2**20
_TOKENS_IN_FLIGHT = 16  # for each subject in a batch of the target search
_HELD_OUT_TOKENS = 12_000  # sampled once, and scored before and after


def estimate(job: Job, phraser: Phraser, *, first_run: bool) -> dict[str, int]:
    shape, plan = job.checkpoint.architecture, job.plan
    device = choose_device(job.options.device)
    dtype = compute_dtype(device, weights_dtype(job.checkpoint, job.options))
    head = 2 * shape.vocabulary * shape.width
    body = max(2 * job.checkpoint.parameters - head, head)
    square, written = shape.mlp_width**2, len(plan.written_layers)
    wordings = [phraser.word(fact) for fact in job.facts]
    tokens = sum(len(wording.tokens) for wording in wordings)
    live = sum(len(wording.tokens) - wording.at for wording in wordings)
    scored = sum(len(wording.target) for wording in wordings)
    rows = 3 * scored + min(max(2 * len(wordings), 600), 6000)
    steps = min(plan.steps, 14 if plan.paper else 4.5)
    # Passes over every prompt: 2 to record, 3 to write, 5 to score; 3 more to finish, 4 for decoys.
    passes = 10 + (7 if plan.finish_layer is not None else 0)
    operations = (
        passes * tokens * body
        + steps * 4 * (live * body + scored * head)
        + (plan.finish_layer is not None) * rows * 40 * 4 * shape.width * (shape.mlp_width + 3000)
        + written * 4 * square * shape.mlp_width
        + _HELD_OUT_TOKENS * (body + head)
    )
    sampled = tokens_needed(shape) + 2 * _HELD_OUT_TOKENS
    extra = sampled * (body + head) + tokens_needed(shape) * (body + written * square)
    activations = (
        plan.batch_size * _TOKENS_IN_FLIGHT * shape.depth * (3 * shape.mlp_width + 10 * shape.width)
    )
    model = dtype.itemsize * (job.checkpoint.parameters + activations)
    algebra = 4 * (square * (2 * written + 4) + shape.mlp_width * (rows + 40 * shape.width))
    rate = _SHARE_OF_RATE * product_rate(device, dtype)
    on_cpu = device.type == "cpu"
    return {
        "seconds": round((operations + first_run * extra) / rate),
        "memory_bytes": _LIBRARIES + algebra + on_cpu * model,
        "device_memory_bytes": 0 if on_cpu else model,
    }
