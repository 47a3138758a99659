"""Describe a checkpoint from its config, headers and lineage."""

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result, parse_requirements, unmet

METRICS = ("parameters", "layers", "width", "mlp_width", "vocabulary", "context", "bytes", "steps")


def inspect_checkpoint(reference: str, options: RunOptions, *, verify: bool = False) -> Result:
    requirements = parse_requirements(options.require, METRICS)
    checkpoint = open_checkpoint(reference, options.base, encoders=True)
    shape, steps = checkpoint.architecture, checkpoint.lineage.steps
    metrics = {
        "parameters": checkpoint.parameters,
        "layers": shape.depth,
        "width": shape.width,
        "mlp_width": shape.mlp_width,
        "vocabulary": shape.vocabulary,
        "context": shape.context,
        "bytes": sum(tensor.size for tensor in checkpoint.tensors.values()),
        "steps": len(steps),
    }
    failures = unmet(requirements, metrics)
    weights = checkpoint.weights_hash if verify else None
    if verify and steps and steps[-1].weights_after != weights:
        failures.append("the weights differ from those that the lineage's last step wrote")
    details = {
        "model": str(checkpoint.folder),
        "kind": checkpoint.kind,
        "base": None if checkpoint.kind == "full" else str(checkpoint.base_folder),
        "architecture": shape.family.name,
        "model_type": shape.model_type,
        "dtype": checkpoint.dtype,
        "shards": len({tensor.file for tensor in checkpoint.base_tensors.values()}),
        "weights_hash": weights,
        "lineage": [
            {
                "command": step.command,
                "created": step.created,
                "claims": {claim.check: claim.value for claim in step.claims},
            }
            for step in steps
        ],
    }
    return Result(metrics=metrics, details=details, unmet=failures)
