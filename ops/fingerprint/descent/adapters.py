"""What a LoRA adapter adds to each stored matrix, without loading the model beneath it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from tllm.ops.core.checkpoints.files import ModelFiles, as_checkpoint
from tllm.ops.core.checkpoints.tensor_files import StoredTensor, read_header
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.stored_weights import read_tensor
from tllm.ops.core.storage.lineage import read_json

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def _product(up: StoredTensor, down: StoredTensor, scale: float, transposed: bool) -> Tensor:
    update = scale * read_tensor(up).float() @ read_tensor(down).float()
    return update.T if transposed else update


def lora_updates(files: ModelFiles) -> dict[str, Callable[[], Tensor]]:
    """By stored name. DoRA's magnitudes only rescale a matrix, which no test here can see."""
    if files.adapter is None:
        return {}
    from tllm.ops.core.models.loading import stored_weights

    refusal = InputError(
        f"{files.folder} is no plain LoRA of its base's matrices. Merge it with PEFT's "
        "merge_and_unload(), and give the result."
    )
    config = read_json(files.adapter / "adapter_config.json")
    if config.get("peft_type") != "LORA" or config.get("target_parameters"):
        raise refusal
    stored, checkpoint = (
        read_header(files.adapter / "adapter_model.safetensors"),
        as_checkpoint(files),
    )
    weights, alphas = stored_weights(checkpoint), config.get("alpha_pattern") or {}
    from peft.utils.other import get_pattern_key  # by now, hub kernels are forbidden

    updates: dict[str, Callable[[], Tensor]] = {}
    for key in (key.removesuffix(_DOWN) for key in stored if key.endswith(_DOWN)):
        module = key.removeprefix("base_model.model.")
        if not module.startswith(checkpoint.architecture.blocks):
            continue
        down, up, own = (
            stored[key + _DOWN],
            stored.get(key + _UP),
            weights.names.get(f"{module}.weight", []),
        )
        if up is None or len(own) != 1:
            raise refusal
        transposed, shape = checkpoint.architecture.transposed, (up.shape[0], down.shape[1])
        if files.tensors[own[0]].shape != (shape[::-1] if transposed else shape):
            raise refusal
        alpha = alphas.get(get_pattern_key(list(alphas), module), config.get("lora_alpha", 8))
        scale = alpha / down.shape[0] ** (0.5 if config.get("use_rslora") else 1)
        updates[own[0]] = partial(_product, up, down, scale, transposed)
    return updates
