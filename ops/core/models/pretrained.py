"""Load a transformers model that is not a language model, with the same checks."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from tllm.ops.core.errors import InputError, RunError, first_line
from tllm.ops.core.models.devices import placement
from tllm.ops.core.models.matmul import speed_up
from tllm.ops.core.options import RunOptions


def _spread(kind: Any, folder: Path, device: torch.device) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        skeleton = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return placement(skeleton, "float32", RunOptions(device=device.type, device_map="auto"))


def load_pretrained(
    kind: Any,
    folder: Path,
    name: str,
    device: torch.device,
    optional: str | None = None,
    device_map: str | None = None,
    *,
    fast: bool = True,
) -> Any:
    """A frozen float32 model of an auto class. Names that start with `optional` may be missing.

    `fast` gives it quicker products on a CPU.
    """
    try:
        placed = _spread(kind, folder, device) if device_map else {"dtype": torch.float32}
        net, report = kind.from_pretrained(
            folder,
            **placed,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        raise InputError(f"{name} does not load ({first_line(error)}).") from error
    missing = sorted(k for k in report["missing_keys"] if not (optional and k.startswith(optional)))
    if missing:
        raise InputError(f"{name} lacks {missing[0]}, which would load as random weights.")
    if any(parameter.is_meta for parameter in net.parameters()):
        raise RunError(f"{name} does not fit on the available devices without offloading.")
    if not all(parameter.isfinite().all() for parameter in net.parameters()):
        raise InputError(f"{name} holds NaN or infinite values.")
    if fast and device.type == "cpu":
        speed_up(net)
    return (net if device_map else net.to(device)).eval().requires_grad_(False)


def load_own_tokenizer(folder: Path, name: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{name}: the tokenizer does not load ({first_line(error)}).") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name}: no tokenizer files. Copy them beside the weights.")
    return tokenizer


def load_image_processor(folder: Path, name: str) -> Any:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{name}: no usable image processor ({first_line(error)}).") from error
