"""Load a checked checkpoint, refusing what transformers and peft would only warn about."""

import re
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.checkpoints.gguf_files import ROPE_FACTORS, GgufFile
from tllm.ops.core.checkpoints.structure import build_skeleton
from tllm.ops.core.checkpoints.tensor_files import FLOAT_TYPES, read_header
from tllm.ops.core.errors import InputError, RunError, first_line
from tllm.ops.core.models.devices import choose_device, placement
from tllm.ops.core.models.matmul import speed_up
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.probing import examine
from tllm.ops.core.models.rounding import round_change
from tllm.ops.core.models.stored_weights import StoredWeights, read_tensor
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage.lineage import read_json

_ADAPTER = "adapter_model.safetensors"
_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|embed_out|wte|lm_head)\.")


def load_tensors(path: Path) -> dict[str, Tensor]:
    """One safetensors file of a bundle, in float32."""
    stored = read_header(path)
    found = {n: read_tensor(t).float() for n, t in stored.items() if t.dtype in FLOAT_TYPES}
    if odd := [name for name in stored if name not in found or not found[name].isfinite().all()]:
        raise InputError(f"{path}: {odd[0]} does not hold finite numbers. Restore the file.")
    return found


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    if isinstance(checkpoint, GgufFile):
        return checkpoint.tokenizer
    folder, _ = checkpoint.tokenizer_folder, checkpoint.architecture  # which refuses other models
    try:
        config = AutoConfig.from_pretrained(checkpoint.base_folder, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"{folder}: the config or tokenizer does not load ({first_line(error)})."
        ) from error
    if not tokenizer.is_fast or not tokenizer("a word", add_special_tokens=False).input_ids:
        raise InputError(
            f"{folder}: the tokenizer is unusable. Copy the model's tokenizer.json here."
        )
    if not tokenizer.chat_template and (processor := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(processor).get("chat_template")
    return tokenizer


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model's modules and shapes, with no values. Callers share it, so do not change it."""
    return build_skeleton(checkpoint.base_folder / "config.json", str(checkpoint.folder))


def stored_weights(checkpoint: Checkpoint) -> StoredWeights:
    return StoredWeights(skeleton(checkpoint), checkpoint.tensors)


def check_loadable(checkpoint: Checkpoint, options: RunOptions) -> None:
    """Check the device, and the stored tensors against the config, without reading them."""
    choose_device(options.device)
    if isinstance(checkpoint, GgufFile):
        _ = checkpoint.by_parameter  # which refuses tensors that do not fit
        return
    folder, _, net = checkpoint.base_folder, checkpoint.architecture, skeleton(checkpoint)
    weights = stored_weights(checkpoint)
    if missing := [name for name, stored in weights.names.items() if not stored]:
        raise InputError(
            f"{folder}: {len(missing)} missing tensor(s), which would load as random weights: "
            f"{', '.join(missing[:5])}. Save the whole model again."
        )
    _check_adapter(checkpoint)
    for name, (stored, *_) in weights.names.items():
        if (shape := weights.shape(name)) != (wanted := tuple(net.get_parameter(name).shape)):
            raise InputError(
                f"{folder}: {stored} has shape {shape}, but config.json says {wanted}."
            )


def _check_adapter(checkpoint: Checkpoint) -> None:
    if checkpoint.adapter is None:
        return
    stored, size = read_header(checkpoint.adapter / _ADAPTER), checkpoint.architecture.vocabulary
    embeddings = (t.shape for name, t in stored.items() if _EMBEDDING.search(name))
    tokens = max([len(load_tokenizer(checkpoint)), *(max(shape) for shape in embeddings)])
    if tokens > max(size, checkpoint.architecture.width):
        raise InputError(
            f"{checkpoint.folder}: the adapter adds {tokens - size} token(s) to its base's {size}, "
            "and tllm keeps a model's shapes. In PEFT, resize the base's embeddings, load the "
            "adapter, and save merge_and_unload() with the adapter's tokenizer. Then give that."
        )


def weights_dtype(checkpoint: Checkpoint, options: RunOptions) -> str:
    return checkpoint.dtype if options.dtype == "auto" else options.dtype


def load_model(
    checkpoint: Checkpoint, options: RunOptions, dtype: torch.dtype | None = None
) -> Model:
    """The frozen model, with any patch applied and any adapter merged.

    `dtype` overrides the device's choice.
    """
    check_loadable(checkpoint, options)
    tokenizer = load_tokenizer(checkpoint)
    placed = placement(skeleton(checkpoint), weights_dtype(checkpoint, options), options, dtype)
    net = load_net(checkpoint, **placed)
    if placed["device_map"] is None:
        speed_up(net)
    return examine(net, tokenizer, checkpoint.architecture, str(checkpoint.folder))


def load_net(checkpoint: Checkpoint, **placed: Any) -> Any:
    """Its modules alone. `placed` tells `from_pretrained` where and how to hold the weights."""
    load = partial(
        type(skeleton(checkpoint)).from_pretrained,
        checkpoint.base_folder,
        attn_implementation=None,  # the default, whatever the config names
        **placed,
        use_kernels=False,  # on CUDA the default fetches code from the hub and runs it
        trust_remote_code=False,
    )
    is_file = isinstance(checkpoint, GgufFile)
    net = _dequantized(checkpoint, load) if is_file else load(use_safetensors=True)
    net.requires_grad_(False)
    if any(parameter.is_meta for parameter in net.parameters()):
        raise RunError("The model does not fit on the available devices without offloading.")
    if checkpoint.patched:
        weights = stored_weights(checkpoint)
        for name, stored in weights.names.items():
            if checkpoint.patched.keys() & stored:
                net.get_parameter(name).copy_(weights.read(name))
    if checkpoint.adapter:
        net = _merge_adapter(net, checkpoint)
    for name, parameter in net.named_parameters():
        if parameter.numel() and not torch.stack(parameter.aminmax()).isfinite().all():
            raise InputError(f"{checkpoint.folder}: {name} holds NaN or infinite values.")
    return net.eval().requires_grad_(False)


def _dequantized(checkpoint: Checkpoint, load: Callable[..., Any]) -> Any:
    config = AutoConfig.from_pretrained(checkpoint.base_folder)
    try:
        with redirect_stderr(StringIO()):  # its progress bar obeys no setting
            net = load(gguf_file=str(checkpoint.folder), config=config)
    except (NotImplementedError, ValueError, KeyError) as error:
        raise InputError(f"{checkpoint.folder} does not load ({first_line(error)}).") from error
    if factors := checkpoint.tensors.get(ROPE_FACTORS):  # transformers drops them
        frequencies = net.model.rotary_emb.inv_freq
        frequencies /= read_tensor(factors).to(frequencies)
    return net


def _merge_layer(layer: Any) -> None:
    """In float32, since merging in 16 bits would round most of a small adapter away."""
    base = layer.get_base_layer()
    dtype, old = base.weight.dtype, base.weight.detach().to(torch.float32, copy=True)
    layer.float().merge(safe_merge=True)
    rounded = round_change(old, base.weight.detach(), dtype)
    base.to(dtype).weight.data = rounded


def _merge_adapter(net: Any, checkpoint: Checkpoint) -> Any:
    from peft import PeftModel, get_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer

    folder = checkpoint.folder
    stored = read_header(folder / _ADAPTER)
    tied = net.get_output_embeddings().weight is net.get_input_embeddings().weight
    shared = (net.get_input_embeddings(), net.get_output_embeddings())
    for name in [name for name, module in net.named_modules() if tied and module in shared]:
        if any(f".{name}." in key for key in stored):
            raise InputError(
                f"{folder}: the adapter changes {name}, which is tied to the other embedding, so "
                "merging would corrupt it. Untie them in the base model first."
            )
    try:
        with warnings.catch_warnings(action="ignore"):  # the checks below replace them
            wrapped = PeftModel.from_pretrained(net, folder, torch_device="cpu")
            expected = set(get_peft_model_state_dict(wrapped, save_embedding_layers=False))
            unused = {key for key in stored.keys() - expected if ".base_layer." not in key}
            if odd := sorted((expected - stored.keys()) | unused):
                raise InputError(f"{folder}: the adapter does not match its base, at {odd[0]}.")
            for layer in wrapped.modules():
                if isinstance(layer, BaseTunerLayer):
                    _merge_layer(layer)
            return wrapped.merge_and_unload(safe_merge=True)  # whatever is not a layer
    except (ValueError, RuntimeError, AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder}: the adapter cannot be merged ({first_line(error)})."
        ) from error
