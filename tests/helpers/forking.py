"""Run `tllm` in a process of its own, without importing torch and transformers again.

Each is a fork of one clean process that has done nothing but those imports. It does not shut its
interpreter down, and variables that libraries read on import do not reach them. To test either,
start a real process with `support.spawn`.
"""

import gc
import multiprocessing
import os
import sys
from multiprocessing.reduction import DupFd

_SLOW = [
    *(f"tllm.ops.{name}" for name in ("core.training.run", "edit.runner", "mpc_infer.job")),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")),
    "tllm.cli.app",
    "tllm.cli.shared.execute",
    "peft",
    "pytest",  # a child imports its parent's main module
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_SLOW)


class _Descriptor:
    """An open file of the parent's, which reaches the child as a number."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _detach, (DupFd(self._number),)


def _detach(passed):
    return passed.detach()


def _run(arguments, setup, environment, streams):
    from tllm.cli.app import main

    gc.freeze()  # a collection would copy every page that is shared with the server
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["tllm", *arguments]
    exec(setup, {})
    main()


def start(arguments, stdout, stderr, setup="", **environment):
    """The running process. It writes to two descriptors, and runs the Python in `setup` first."""
    streams = [_Descriptor(stdout), _Descriptor(stderr)]
    given = list(map(str, arguments)), setup, dict(os.environ) | environment, streams
    process = _CONTEXT.Process(target=_run, args=given, daemon=True)
    process.start()
    return process
