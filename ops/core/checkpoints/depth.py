"""A model whose depth has changed: its config, and which layers are new. No torch here."""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.errors import InputError

_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|num_blocks|(num_)?decoder_layers")
_LAYER_NUMBERS = re.compile(r"_(idxs|indices|layer_ids)$|^(mlp_only|moe|index)_layers$")
# A list of tokens or of rotary factors can be as long as the model is deep by chance.
_PER_LAYER = re.compile("layer|block|intermediate_size|heads|pattern")
_NUMBERED = re.compile(r"(.*?\b)(\d+)(\..*)")
_TOWER = re.compile("vis(ion|ual)|audio")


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


def _depth(files: ModelFiles) -> int:
    """As the config states it, which a deepened one always does."""
    text = files.config.get("text_config")
    config = text if isinstance(text, dict) else files.config
    return next((n for key, n in config.items() if _DEPTH.fullmatch(key) and type(n) is int), 0)


def added_blocks(checkpoint: ModelFiles) -> dict[str, list[int]]:
    """The layers that edits added, by role, as the lineage records them."""
    recorded = [step.settings.get("added_blocks") for step in checkpoint.lineage.steps]
    found: Any = next(filter(None, reversed(recorded)), {})
    is_table = isinstance(found, dict) and all(isinstance(own, list) for own in found.values())
    layers = [layer for own in found.values() for layer in own] if is_table else [None]
    fit = all(type(n) is int and 0 < n < _depth(checkpoint) for n in layers)
    if not fit or len(set(layers)) < len(layers):
        raise InputError(
            f"{checkpoint.folder}: 'added_blocks' in its lineage do not fit the model. "
            "Restore its tllm.json."
        )
    return {role: list(own) for role, own in found.items() if own}


def _labels(depth: int, added: Mapping[str, Sequence[int]]) -> list[tuple[str, int]]:
    """Each layer's role and its number within that, which later additions leave as they are."""
    roles = {layer: (role, k) for role, own in added.items() for k, layer in enumerate(own)}
    originals = count()
    return [roles.get(layer) or ("", next(originals)) for layer in range(depth)]


def renumbered_names(old: ModelFiles, new: ModelFiles) -> dict[str, str | None]:
    """Names of `old`'s tensors with the numbers that their layers have in `new`, if they are there.

    It is empty unless edits added other blocks to one than to the other.
    """
    added = [added_blocks(files) for files in (old, new)]
    if added[0] == added[1]:
        return {}
    depth = _depth(old) or _depth(new) - sum(map(len, added[1].values()))
    new_depth = _depth(new) or depth - sum(map(len, added[0].values()))
    labels, numbers = _labels(depth, added[0]), _labels(new_depth, added[1])
    stacks: dict[str, dict[str, re.Match[str]]] = {}
    for name in old.tensors:
        if (parts := _NUMBERED.fullmatch(name)) and not _TOWER.search(parts[1]):
            stacks.setdefault(parts[1], {})[name] = parts
    found: dict[str, str | None] = {}
    for name, parts in max(stacks.values(), key=len, default={}).items():
        if (layer := int(parts[2])) >= depth:
            found[name] = f"{parts[1]}{layer + new_depth - depth}{parts[3]}"
        elif labels[layer] in numbers:
            found[name] = f"{parts[1]}{numbers.index(labels[layer])}{parts[3]}"
        else:
            found[name] = None
    return found
