"""Load a checked checkpoint, refusing what transformers and peft would only warn about."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.checkpoints.tensor_files import FLOAT_TYPES, StoredTensor, read_header
from tllm.ops.core.errors import InputError, RunError, first_line
from tllm.ops.core.models.devices import choose_device, compute_dtype
from tllm.ops.core.models.matmul import speed_up
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.rounding import round_change
from tllm.ops.core.options import RunOptions

_ADAPTER = "adapter_model.safetensors"
_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|embed_out|wte|lm_head)\.")
_SKELETONS: dict[tuple[Any, bytes], Any] = {}  # a command asks for the same one several times


def read_tensor(stored: StoredTensor) -> Tensor:
    """A private copy of one floating-point tensor."""
    tensor = torch.empty(stored.shape, dtype=getattr(torch, FLOAT_TYPES[stored.dtype]))
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


def load_tensors(path: Path) -> dict[str, Tensor]:
    """One safetensors file of a bundle, in float32."""
    stored = read_header(path)
    found = {n: read_tensor(t).float() for n, t in stored.items() if t.dtype in FLOAT_TYPES}
    if odd := [name for name in stored if name not in found or not found[name].isfinite().all()]:
        raise InputError(f"{path}: {odd[0]} does not hold finite numbers. Restore the file.")
    return found


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.tokenizer_folder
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
    return tokenizer


def stored_names(net: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, list[str]]:
    """Each parameter's names on disk: none if it is missing, two if a tied copy is stored too."""
    parameters = dict(net.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in net.named_parameters()}
    found: dict[str, list[str]] = {name: [] for name in first_names.values()}
    # As from_pretrained renames them. The reverse mapping knows no old names and no prefix.
    renamings = [r for r in get_model_conversion_mapping(net) if isinstance(r, WeightRenaming)]
    keys = defaultdict(list)
    for key in tensors:
        keys[rename_source_key(key, renamings, [], net.base_model_prefix, parameters)[0]].append(
            key
        )
    for name, parameter in parameters.items():
        found[first_names[id(parameter)]] += keys[name]
    return found


def _model_class(checkpoint: Checkpoint) -> Any:
    encoder = checkpoint.architecture.family.is_encoder
    return AutoModelForMaskedLM if encoder else AutoModelForCausalLM


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model's modules and shapes, with no values. Callers share it, so do not change it."""
    folder, kind = checkpoint.base_folder, _model_class(checkpoint)
    try:
        if (key := (kind, (folder / "config.json").read_bytes())) not in _SKELETONS:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with torch.device("meta"):
                _SKELETONS[key] = kind.from_config(config, trust_remote_code=False)
        return _SKELETONS[key]
    except Exception as error:
        raise InputError(f"{folder / 'config.json'}: {first_line(error)}") from error


def check_loadable(checkpoint: Checkpoint, options: RunOptions) -> None:
    """Check the device, and the stored tensors against the config, without reading them."""
    choose_device(options.device)
    folder, tensors, net = checkpoint.base_folder, checkpoint.tensors, skeleton(checkpoint)
    names = stored_names(net, tensors)
    if missing := [name for name, stored in names.items() if not stored]:
        raise InputError(
            f"{folder}: {len(missing)} missing tensor(s), which would load as random weights: "
            f"{', '.join(missing[:5])}. Save the whole model again."
        )
    _check_adapter(checkpoint)
    for name, (stored, *_) in names.items():
        if (shape := tensors[stored].shape) != (wanted := tuple(net.get_parameter(name).shape)):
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


def load_model(checkpoint: Checkpoint, options: RunOptions) -> Model:
    """The frozen model, with any patch applied and any adapter merged."""
    device = choose_device(options.device)
    check_loadable(checkpoint, options)
    tokenizer = load_tokenizer(checkpoint)
    net = _model_class(checkpoint).from_pretrained(
        checkpoint.base_folder,
        dtype=compute_dtype(device, weights_dtype(checkpoint, options)),
        device_map=options.device_map or (None if device.type == "cpu" else device),
        use_safetensors=True,
        use_kernels=False,  # on CUDA the default fetches code from the hub and runs it
        trust_remote_code=False,
    )
    net.requires_grad_(False)
    if any(parameter.is_meta for parameter in net.parameters()):
        raise RunError("The model does not fit on the available devices without offloading.")
    for name, stored in stored_names(net, checkpoint.patched).items():
        if stored:
            net.get_parameter(name).copy_(read_tensor(checkpoint.patched[stored[0]]))
    if checkpoint.adapter:
        net = _merge_adapter(net, checkpoint)
    for name, parameter in net.named_parameters():
        if not torch.stack(parameter.aminmax()).isfinite().all():
            raise InputError(f"{checkpoint.folder}: {name} holds NaN or infinite values.")
    if device.type == "cpu" and options.device_map is None:
        speed_up(net)
    return Model(net.eval().requires_grad_(False), tokenizer, checkpoint.architecture)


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
            wrapped = PeftModel.from_pretrained(net, folder)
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
