"""Build the sources in csrc/ on first use, so that installing needs no compiler."""

import os
import platform
import sys
import warnings
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import torch
from filelock import FileLock

from tllm.ops.core.errors import first_line
from tllm.ops.core.progress import log
from tllm.ops.core.storage.cache import cache_folder, digest

CUDA_FLAGS = ["-O3", "-std=c++20", "-DUSE_CUDA"]


def sources() -> Path:
    return Path(str(files("tllm.csrc")))


@cache
def load_kernels(source: str) -> str | None:
    """Register one source file's operators with torch. If that fails, say why."""
    texts = [
        p.read_text() for p in sorted(sources().iterdir()) if p.suffix in {".h", ".cpp", ".cu"}
    ]
    name = "tllm_" + digest(source, texts, torch.__version__, sys.platform, platform.machine())
    folder = cache_folder() / "kernels" / name
    try:
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "building"):
            if (folder / "built").exists():
                torch.ops.load_library((folder / "built").read_text())
            else:
                (folder / "built").write_text(_build(name, source, folder))
    except Exception as error:  # a missing compiler fails in many ways
        with suppress(OSError):
            (folder / "built").unlink()
        return first_line(error)
    return None


def _build(name: str, source: str, folder: Path) -> str:
    from torch.utils.cpp_extension import load

    log.info(f"Compiling {source} (cached afterwards).")
    (folder / "lock").unlink(missing_ok=True)  # left by a killed build, it would hang this one
    path = os.environ.get("PATH", "")
    os.environ["PATH"] = os.pathsep.join([path, str(Path(sys.executable).parent)])  # for ninja
    try:
        with warnings.catch_warnings(action="ignore"):
            built = load(
                name,
                [str(sources() / source)],
                extra_cflags=["-O3", "-std=c++20"],
                extra_cuda_cflags=CUDA_FLAGS,
                build_directory=str(folder),
                is_python_module=False,
            )
    finally:
        os.environ["PATH"] = path
    return str(built)
