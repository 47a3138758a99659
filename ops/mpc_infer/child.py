"""The dealer or the server of a local run, as the process that `services.local` starts."""

import json
import os
import sys
from threading import Thread
from typing import Any

from tllm.ops.core.errors import InputError, TllmError, first_line
from tllm.ops.core.options import RunOptions
from tllm.ops.mpc_infer.job import deal, serve
from tllm.ops.mpc_infer.settings import Network, ServeSettings

_ANY_PORT = "127.0.0.1:0"


def _say(**line: object) -> None:
    os.write(1, json.dumps(line).encode() + b"\n")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _play(order: dict[str, Any]) -> None:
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
