"""Help is complete, and quick because it imports little."""

import inspect
import sys
from importlib import import_module

import pytest

from support import spawn, tllm
from tllm.cli.app import registered
from tllm.cli.shared.command import Purpose
from tllm.cli.shared.execute import Executor
from tllm.ops.core.lifecycle.operation import documented

OPERATIONS = [command for command in registered() if command.operation]


def test_commands_are_listed_under_their_jobs():
    text = tllm("--help").stdout
    assert "Correct and forget:\n  edit " in text
    assert all(f"\n{purpose.value}:\n" in text for purpose in Purpose)
    assert "\nCommands:\n" not in text


@pytest.mark.parametrize("command", OPERATIONS, ids=lambda command: command.name)
def test_every_argument_and_flag_is_explained(command):
    module, _, name = command.operation.partition(":")
    function = getattr(import_module(module), name)
    assert function.command == command.name
    assert list(documented(function)) == list(inspect.signature(function).parameters)
    settings = Executor(command).settings
    assert len({setting.name for setting in settings}) == len(settings)
    assert [setting.name for setting in settings if not setting.text] == []
    assert 2 <= len(command.main.split()) <= 6


def test_no_help_imports_a_slow_library():
    program = """
import sys
from tllm.cli.app import app, registered

def loaded(*words):
    app([*words, "--help"], standalone_mode=False)
    return set(sys.modules)

assert "tllm.ops.core.settings" not in loaded()
for command in registered():
    slow = loaded(*command.name.split()) & {"torch", "transformers", "scipy", "httpx2", "filelock"}
    assert not slow, (command.name, slow)
"""
    ran = spawn([sys.executable, "-c", program])
    assert ran.status == 0, ran.stderr
