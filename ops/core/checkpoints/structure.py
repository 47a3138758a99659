"""Find a model's parts from the modules that transformers builds for its config."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    PreTrainedModel,
    __version__,
)
from transformers.pytorch_utils import Conv1D

from tllm.ops.core.checkpoints.architectures import (
    Architecture,
    Projection,
    UnknownArchitectureError,
    stated_context,
)
from tllm.ops.core.checkpoints.hub_kernels import forbid_hub_kernels
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.storage.lineage import read_json

# Words in the class names of modules.
_MIXER = re.compile("Attention|Attn|Mixer|Mamba|Conv|Delta|Recurrent[A-Z]*Block|LSTMLayer")
_FEED_FORWARD = re.compile("MLP|Mlp|FeedForward|FFN")
_ROUTER = re.compile("Router|Gating$|Gate$")
_NORM = re.compile("(RMS|Layer)Norm$")
_NORM_AFTER_MLP = re.compile(r"post_?(feedforward|mlp|ffn|norm2)|^final_layer_norm$")
_MIXER_OUTPUT = re.compile(r"(\b|_)(o|o_b|out|output|c)(_proj)?(\.linear|\.dense)?$|\.dense$")
_PLAIN = {"FalconLinear", "Linear4bit"}
_SKELETONS: dict[bytes, Any] = {}  # a command asks for the same one several times


def _auto_class(config: Any) -> Any:
    """What loads the model with its output head.

    Some multimodal types have a class for text alone too. Adapters name the modules of the one
    that the config names, so that one is taken.
    """
    if type(config) in AutoModelForMaskedLM._model_mapping and not _is_decoder(config):
        return AutoModelForMaskedLM
    kinds: list[Any] = [AutoModelForImageTextToText, AutoModelForCausalLM]
    if any(name.endswith("ForCausalLM") for name in config.architectures or ()):
        kinds.reverse()
    return next((kind for kind in kinds if type(config) in kind._model_mapping), None)


def _is_decoder(config: Any) -> bool:
    return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))


def build_skeleton(config_file: Path, where: str) -> Any:
    """The model's modules and shapes, with no values. Callers share it, so do not change it."""
    if (key := config_file.read_bytes()) in _SKELETONS:
        return _SKELETONS[key]
    forbid_hub_kernels()
    stated = read_json(config_file)
    if not isinstance(kind := stated.get("model_type"), str) or kind not in CONFIG_MAPPING:
        own_code = " It comes with its own code, which tllm does not run." * ("auto_map" in stated)
        raise UnknownArchitectureError(
            f"{where}: transformers {__version__} does not know the model type {kind!r}.{own_code}"
        )
    try:
        config = AutoConfig.from_pretrained(config_file, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise UnknownArchitectureError(
                f"{where}: this {kind} model is an encoder-decoder, and tllm takes decoders."
            )
        if (loader := _auto_class(config)) is None:
            raise UnknownArchitectureError(f"{where}: the type {kind!r} is not a language model.")
        config._attn_implementation = None  # flash attention may need a kernel from the hub
        with torch.device("meta"):
            return _SKELETONS.setdefault(key, loader.from_config(config, trust_remote_code=False))
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or first_line(error)
        raise InputError(f"{config_file}: transformers cannot build this model: {cause}") from error


def text_config(net: Any) -> Any:
    return net.config.get_text_config(decoder=True)


def read_architecture(net: Any, where: str) -> Architecture:
    """From the modules alone. The model's name and type play no part."""
    config, kind = text_config(net), net.config.model_type
    blocks, head = _blocks(net), net.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise UnknownArchitectureError(f"{where}: this {kind} model has no one head for text.")
    if not blocks:
        raise UnknownArchitectureError(f"{where}: this {kind} model has no stack of blocks.")
    width = getattr(config, "hidden_size", head.in_features)
    uses = Counter(id(p) for block in blocks.values() for p in block.parameters())
    shared = {number for number, count in uses.items() if count > 1}
    inside = [module for block in blocks.values() for module in block.modules()]
    return Architecture(
        model_type=kind,
        width=width,
        vocabulary=head.out_features,
        context=stated_context(config.to_dict()) - _first_position(net),
        blocks=tuple(blocks),
        projections=tuple(_projection(n, block, width, shared) for n, block in blocks.items()),
        transposed=any(isinstance(module, Conv1D) for module in inside),
        additive=_looks_additive(config, list(blocks.values())[-1]),
        has_experts=any(map(is_experts, inside)),
        is_encoder=_auto_class(net.config) is AutoModelForMaskedLM,
    )


def _first_position(net: Any) -> int:
    """RoBERTa's positions begin after its padding token's."""
    tables = (m for n, m in net.named_modules() if n.endswith("embeddings.position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _lists(module: nn.Module, name: str, others: set[int]) -> Iterator[tuple[str, nn.ModuleList]]:
    """The outermost module lists, outside the parts that have one of the `others` for config."""
    for own, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield f"{name}{own}", child
        elif not isinstance(child, PreTrainedModel) or id(child.config) not in others:
            yield from _lists(child, f"{name}{own}.", others)


def _blocks(net: Any) -> dict[str, nn.Module]:
    """The list of layers that the config counts; of several, the one with most parameters."""
    config = text_config(net)
    others = {id(getattr(net.config, key)) for key in net.config.sub_configs} - {id(config)}
    inner = {id(module) for module in net.get_decoder().modules()}

    def rank(found: tuple[str, nn.ModuleList]) -> tuple[bool, bool, int]:
        counted = len(found[1]) == getattr(config, "num_hidden_layers", None)
        return id(found[1]) in inner, counted, sum(p.numel() for p in found[1].parameters())

    name, blocks = max(_lists(net, "", others), key=rank, default=("", nn.ModuleList()))
    beside = net.get_submodule(name.rpartition(".")[0]).children()
    if sum(isinstance(x, nn.ModuleList) and len(x) == len(blocks) for x in beside) > 3:
        return {}  # a list for each part of a layer, as in XLM
    for_images = getattr(config, "cross_attention_layers", None) or ()  # text skips these
    return {f"{name}.{n}": block for n, block in enumerate(blocks) if n not in for_images}


def is_experts(module: nn.Module) -> bool:
    """Whether it holds routed experts, stacked in one tensor or as a list."""
    stacked = any(p.dim() == 3 for p in module.parameters(recurse=False))
    named = re.search("Expert|Moe|MoE", type(module).__name__)
    return bool((named and stacked) or isinstance(getattr(module, "experts", None), nn.Module))


def _sides(module: Any) -> tuple[int, int]:
    """A linear layer's inputs and outputs."""
    rows, columns = module.weight.shape
    return (rows, columns) if isinstance(module, Conv1D) else (columns, rows)


def _is_a(module: nn.Module, words: re.Pattern[str]) -> bool:
    return bool(words.search(type(module).__name__))


def _dense_layers(
    module: nn.Module, name: str, mixing: bool = False
) -> Iterator[tuple[str, nn.Module, bool]]:
    """The linear layers that every token passes through, and whether each is a mixer's."""
    for own, child in module.named_children():
        routing = own in {"experts", "gate", "router", "shared_expert_gate"} or _is_a(
            child, _ROUTER
        )
        # A subclass may do anything with its weight. Falcon's and bitsandbytes' multiply.
        if type(child) in {nn.Linear, Conv1D} or type(child).__name__ in _PLAIN:
            if not routing:
                yield f"{name}.{own}", child, mixing
        elif not routing and not _is_a(child, _NORM):
            inner = (mixing or _is_a(child, _MIXER)) and not _is_a(child, _FEED_FORWARD)
            yield from _dense_layers(child, f"{name}.{own}", inner)


def dense_layers(net: Any, shape: Architecture) -> list[str]:
    """Names of the blocks' linear layers, without routers and routed experts."""
    return [n for b in shape.blocks for n, _, _ in _dense_layers(net.get_submodule(b), b)]


def _projection(name: str, block: nn.Module, width: int, shared: set[int]) -> Projection | None:
    layers = [found for found in _dense_layers(block, name) if id(found[1].weight) not in shared]
    plain = {n: module for n, module, mixing in layers if not mixing}
    # An MLP's output reads what another matrix beside it has made of the residual stream.
    outputs = [
        n
        for n, module in plain.items()
        if (inputs := _sides(module)[0])
        and _sides(module)[1] == width
        and any(
            other is not module and _sides(other) in {(width, inputs), (width, 2 * inputs)}
            for other in plain.values()
        )
    ]
    if outputs:
        last = max(reversed(outputs), key=lambda n: _sides(plain[n])[0])
        inputs, mlp = _sides(plain[last])[0], last.rpartition(".")[0]
        routed = any(map(is_experts, block.modules()))
        options = ((f"{mlp}.gate_proj", f"{mlp}.up_proj"), (f"{mlp}.gate_up_proj",))
        gated = next((names for names in options if plain.keys() >= set(names)), ())
        return Projection(last, "shared expert" if routed else "mlp", inputs, gated)
    for n, module, mixing in reversed(layers):
        if mixing and _sides(module)[1] == width and _MIXER_OUTPUT.search(n):
            return Projection(n, "mixer", _sides(module)[0])
    return None


def _looks_additive(config: Any, block: nn.Module) -> bool:
    norms = (name for name, child in block.named_children() if _is_a(child, _NORM))
    after = list(filter(_NORM_AFTER_MLP.search, norms))
    if getattr(config, "do_layer_norm_before", False):  # OPT's final_layer_norm is then before it
        after = []
    return not after and getattr(config, "residual_multiplier", 1) == 1
