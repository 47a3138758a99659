"""Load a transformers model that is not a language model, with the same checks."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.models.matmul import speed_up


def load_net(
    kind: Any, folder: Path, name: str, device: torch.device, optional: str | None = None
) -> Any:
    """A frozen float32 model of an auto class. Names that start with `optional` may be missing."""
    try:
        net, report = kind.from_pretrained(
            folder,
            dtype=torch.float32,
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
    if not all(parameter.isfinite().all() for parameter in net.parameters()):
        raise InputError(f"{name} holds NaN or infinite values.")
    return net.to(device).eval().requires_grad_(False)


def load_fast_net(
    kind: Any, folder: Path, name: str, device: torch.device, optional: str | None = None
) -> Any:
    """As `load_net`, with quicker products on a CPU."""
    net = load_net(kind, folder, name, device, optional)
    if device.type == "cpu":
        speed_up(net)
    return net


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
