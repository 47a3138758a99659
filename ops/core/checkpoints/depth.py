"""A model whose depth has changed: its config, and which layers are new. No torch here."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError

_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|num_blocks|(num_)?decoder_layers")
_LAYER_NUMBERS = re.compile(r"_(idxs|indices|layer_ids)$|^(mlp_only|moe|index)_layers$")
# A list of tokens or of rotary factors can be as long as the model is deep by chance.
_PER_LAYER = re.compile("layer|block|intermediate_size|heads|pattern")


def restacked(config: Mapping[str, Any], depth: int, origins: Sequence[int]) -> dict[str, Any]:
    """The config of a model whose layer k is like layer `origins[k]` of this one's `depth`."""
    if isinstance(config.get("text_config"), dict):
        return {**config, "text_config": restacked(config["text_config"], depth, origins)}

    def rewritten(key: str, value: Any) -> Any:
        if _DEPTH.fullmatch(key) and value == depth:
            return len(origins)
        if isinstance(value, list) and _LAYER_NUMBERS.search(key):
            return [layer for layer, origin in enumerate(origins) if origin in value]
        if isinstance(value, list) and len(value) == depth and _PER_LAYER.search(key):
            return [value[origin] for origin in origins]
        return value

    unstated = not any(map(_DEPTH.fullmatch, config)) and len(origins) != depth
    found = {key: rewritten(key, value) for key, value in config.items()}
    if "attention_layers" in found:  # GPT-Neo states its kinds of layer twice
        found["attention_types"] = [[found["attention_layers"], 1]]
    return found | ({"num_hidden_layers": len(origins)} if unstated else {})


def added_blocks(checkpoint: Checkpoint) -> dict[str, list[int]]:
    """The layers that edits added, by role, as the lineage records them."""
    recorded = [step.settings.get("added_blocks") for step in checkpoint.lineage.steps]
    found = next(filter(None, reversed(recorded)), {})
    is_table = isinstance(found, dict) and all(isinstance(own, list) for own in found.values())
    layers = [layer for own in found.values() for layer in own] if is_table else [None]
    fit = all(type(n) is int and 0 < n < checkpoint.architecture.depth for n in layers)
    if not fit or len(set(layers)) < len(layers):
        raise InputError(
            f"{checkpoint.folder}: 'added_blocks' in its lineage do not fit the model. "
            "Restore its tllm.json."
        )
    return {role: list(own) for role, own in found.items() if own}
