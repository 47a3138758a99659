"""Keep the libraries from fetching kernels from the hub, which would run a stranger's code."""

import logging
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ImportError("tllm runs no code from the hub")


def forbid_hub_kernels() -> None:
    """Call this before a model's code is imported."""
    os.environ["USE_HUB_KERNELS"] = "NO"
    # GPT-Neo and bitsandbytes ignore that switch, and manage without if the fetch fails.
    if find_spec("kernels"):
        kernels: Any = import_module("kernels")
        kernels.get_kernel = _refuse
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
