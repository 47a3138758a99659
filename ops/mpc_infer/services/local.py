"""Start a dealer and a server as child processes on loopback. Run as a module, it is the child."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from threading import Thread
from typing import Any

from tllm.ops.core.errors import InputError, RunError, TllmError, first_line
from tllm.ops.core.options import RunOptions
from tllm.ops.mpc_infer.settings import File, Network, ServeSettings

_ANY_PORT = "127.0.0.1:0"


def _start(stack: ExitStack, order: dict[str, Any], threads: int) -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(order, default=os.fspath)],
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
    model: File, settings: ServeSettings, network: Network, options: RunOptions
) -> Iterator[tuple[str, str]]:
    """The server's and the dealer's addresses. The three processes divide the threads."""
    import torch

    threads = torch.get_num_threads()
    each = max(threads // 3, 1)
    order = {"network": asdict(network), "options": asdict(replace(options, require=()))}
    with ExitStack() as stack:
        dealer = _address(_start(stack, order, each), "dealer")
        order |= {"serve": {"model": model, "dealer": dealer}, "settings": asdict(settings)}
        server = _address(_start(stack, order, each), "server")
        torch.set_num_threads(each)
        stack.callback(torch.set_num_threads, threads)
        yield server, dealer


def _say(**line: object) -> None:
    os.write(1, json.dumps(line).encode() + b"\n")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _play(order: dict[str, Any]) -> None:
    from tllm.ops.mpc_infer.job import deal, serve

    shared: dict[str, Any] = {
        "listen": _ANY_PORT,
        "network": Network(**order["network"]),
        "options": RunOptions(**order["options"]),
        "announce": lambda address: _say(address=address),
    }
    try:
        if "serve" in order:
            serve(**order["serve"], settings=ServeSettings(**order["settings"]), **shared)
        else:
            deal(**shared)
    except Exception as error:
        message = str(error) if isinstance(error, TllmError) else first_line(error)
        _say(error=message, bad_input=isinstance(error, InputError))


if __name__ == "__main__":
    Thread(target=_end_with_parent, daemon=True).start()
    _play(json.loads(sys.argv[1]))
