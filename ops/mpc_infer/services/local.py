"""Start a dealer and a server as child processes on loopback."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.options import RunOptions
from tllm.ops.core.settings import Place
from tllm.ops.mpc_infer.settings import Network, ServeSettings

_CHILD = "tllm.ops.mpc_infer.child"


def _start(stack: ExitStack, order: dict[str, Any], threads: int) -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", _CHILD, json.dumps(order, default=os.fspath)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
    )
    stack.enter_context(child)
    stack.callback(child.kill)
    return child


def _address(child: "subprocess.Popen[bytes]", role: str) -> str:
    assert child.stdout is not None
    if not (line := child.stdout.readline()):
        raise RunError(f"The local {role} died while starting. Memory may have run out.")
    if "error" in (said := json.loads(line)):
        raise (InputError if said["bad_input"] else RunError)(said["error"])
    return str(said["address"])


@contextmanager
def services(
    model: Place, settings: ServeSettings, network: Network, options: RunOptions
) -> Iterator[tuple[str, str]]:
    """The server's and the dealer's addresses. The three processes divide the threads."""
    import torch

    threads = torch.get_num_threads()
    each = max(threads // 3, 1)
    order = {"network": network.model_dump(), "options": options.replace(require=()).model_dump()}
    with ExitStack() as stack:
        dealer = _address(_start(stack, order, each), "dealer")
        order |= {"serve": {"model": model, "dealer": dealer}, "settings": settings.model_dump()}
        server = _address(_start(stack, order, each), "server")
        torch.set_num_threads(each)
        stack.callback(torch.set_num_threads, threads)
        yield server, dealer
