"""Describe a checkpoint from its config, headers and lineage."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from tllm.ops.core.checkpoints.architectures import stated_sizes
from tllm.ops.core.checkpoints.depth import added_blocks
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Flag, MainModel

METRICS = ("parameters", "layers", "width", "mlp_width", "vocabulary", "context", "bytes", "steps")
# Names that a class's name cannot spell.
_SPELLINGS = {
    "gpt2": "GPT-2",
    "gptj": "GPT-J",
    "gpt_neox": "GPT-NeoX",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3",
    "phi3": "Phi-3",
    "bert": "BERT",
    "distilbert": "DistilBERT",
    "roberta": "RoBERTa",
    "xlm-roberta": "XLM-RoBERTa",
}


@operation("inspect", METRICS)
def inspect_checkpoint(
    reference: Annotated[MainModel, Flag(name="model", positional="also")] = DEFAULT_MODEL,
    options: RunOptions = RunOptions(),
    *,
    verify: bool = False,
) -> Result:
    """Describe a checkpoint's architecture, number type and lineage, without loading it.

    Args:
        reference: A hub name, or a model, adapter or patch folder.
        verify: Hash the weights; exit with 3 if the lineage disagrees.
    """
    checkpoint = open_checkpoint(reference, options.base, encoders=True)
    config, steps = checkpoint.config, checkpoint.lineage.steps
    metrics = {
        "parameters": checkpoint.parameters,
        **_sizes(checkpoint),
        "bytes": sum(tensor.size for tensor in checkpoint.tensors.values()),
        "steps": len(steps),
    }
    failures = []
    weights = checkpoint.weights_hash if verify else None
    if verify and steps and steps[-1].weights_after != weights:
        failures.append("the weights differ from those that the lineage's last step wrote")
    details = {
        "model": str(checkpoint.folder),
        "kind": checkpoint.kind,
        "base": None if checkpoint.kind == "full" else str(checkpoint.base_folder),
        "architecture": _name(config),
        "model_type": config.get("model_type"),
        "dtype": checkpoint.dtype,
        "shards": len({tensor.file for tensor in checkpoint.base_tensors.values()}),
        "added_blocks": added_blocks(checkpoint) or None,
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


def _name(config: Mapping[str, Any]) -> str:
    """Llama, for the class LlamaForCausalLM."""
    named = next(iter(config.get("architectures") or []), kind := config.get("model_type"))
    return _SPELLINGS.get(str(kind)) or re.sub(r"(For[A-Z].*|(LMHead)?Model.*)$", "", str(named))


def _sizes(checkpoint: Checkpoint) -> Mapping[str, int | None]:
    """From the config, which spares importing torch, unless it leaves some to their defaults."""
    sizes = stated_sizes(checkpoint.config)
    if "n_embd" in checkpoint.config and sizes["width"]:  # GPT-2's way to say four times as wide
        sizes["mlp_width"] = sizes["mlp_width"] or 4 * sizes["width"]
    if all(sizes.values()):
        return sizes
    shape = checkpoint.architecture
    found = (shape.depth, shape.width, shape.mlp_width, shape.vocabulary, shape.context)
    return dict(zip(sizes, found, strict=True))
