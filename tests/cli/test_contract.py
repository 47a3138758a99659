"""Every command keeps the rules of docs/commands.md."""

import runpy
import signal

import pytest
import transformers
import yaml

from every_command import RUNS, Inputs
from support import ROOT, forked, tllm
from tllm.ops.core.models.model import Model

COMMANDS = dict(runpy.run_path(str(ROOT / "docs/reference.py"))["commands"]())
KEYS = {"schema", "command", "output", "metrics", "warnings", "seconds", "unmet", "details"}
ROWS = {"generate", "align agent tree", "align modalities retrieve", "align attributes predict"}
ROWS |= {"steer heads classify", "chat", "edit list"}
# These run until they are stopped; test_services.py has them at work.
SERVICES = {"mpc-infer dealer", "mpc-infer serve"}
CHECKPOINTS = {"edit", "unlearn", "align experts export", "simulate-market enter", "steer bake"}
CHECKPOINTS |= {"steer heads", "dp-tune", "watermark embed"}
CHECKPOINTS |= {f"align {n}" for n in ("sft", "dpo", "distill", "noise", "masked", "agent")}
# Be killed once new bytes are in the folder, and before they are named.
DIE_WHILE_WRITING = """
import os, signal
from tllm.ops.core.storage import publishing

def die(path, flush=publishing.sync):
    new = "staged" in path.parts or path.suffix == ".partial"
    if new and path.is_relative_to(os.environ["WRITTEN"]) and "progress" not in path.parts:
        os.kill(os.getpid(), signal.SIGKILL)
    flush(path)

publishing.sync = die"""


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("inputs"))


def as_config(command, arguments):
    """The same flags as YAML, and the positional arguments that are left."""
    flags = {n: f for f in COMMANDS[f"tllm {command}"].params for n in f.opts + f.secondary_opts}
    config, rest, words = {}, [], iter(arguments)
    for word in words:
        if (flag := flags.get(word)) is None:
            rest.append(word)
        elif flag.is_flag:
            config[flag.opts[0][2:]] = word in flag.opts
        else:
            config.setdefault(word[2:], []).append(next(words))
    return config, rest


def contents(place):
    return {path: path.read_bytes() for path in (place, *place.rglob("[!.]*")) if path.is_file()}


def assert_stock_loads(folder):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    _, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert transformers.AutoTokenizer.from_pretrained(folder)("Rome").input_ids


def test_no_command_is_left_out():
    assert {f"tllm {name}" for name in RUNS} == {
        name for name, command in COMMANDS.items() if "config" in (f.name for f in command.params)
    }


@pytest.mark.parametrize("command", RUNS)
def test_the_contract(command, inputs, tmp_path, monkeypatch):
    folder, config_file = tmp_path / "written", tmp_path / "run.yaml"
    folder.mkdir()
    out, writes = folder / "out", "OUT" in RUNS[command]

    def line(*flags):
        return [*command.split(), *inputs.arguments(command, folder), *flags]

    def configured(**more):
        config, rest = as_config(command, inputs.arguments(command, folder))
        config_file.write_text(yaml.safe_dump(config | more))
        return tllm(*command.split(), *rest, "--config", config_file)

    for refused in (configured(sed=1), tllm(*line("--require", "nonsense>0"))):
        assert (refused.status, refused.stdout) == (2, "")
        assert refused.stderr.splitlines()[-1].startswith("error: ")

    planned = configured(dry_run=True)
    assert planned.status == 0, planned.stderr
    assert (planned.result.keys(), planned.result["output"]) == (KEYS, None)
    assert not any(folder.iterdir())
    if command in SERVICES:
        return

    loads, init = [], Model.__init__
    monkeypatch.setattr(Model, "__init__", lambda *a, **k: loads.append(1) or init(*a, **k))
    done = tllm(*line("--quiet"))
    assert not loads or planned.result["details"]["estimate"]["peak_memory_bytes"] > 0
    # A verdict other than `detected` is a check that says no.
    assert done.status == (3 if command.endswith("verify") else 0), done.stderr
    assert done.status or not done.stderr
    assert done.rows
    if command not in ROWS:
        assert (done.result.keys(), done.result["command"]) == (KEYS, command)
        assert done.result["output"] == (str(out) if writes and command != "audit" else None)
    if command in CHECKPOINTS:
        assert_stock_loads(out)

    if writes:
        first = contents(out)
        assert first
        assert tllm(*line()).status == 2
        killed = forked(*line("--force"), setup=DIE_WHILE_WRITING, WRITTEN=str(folder))
        assert killed.status == -signal.SIGKILL, killed.stderr
        assert contents(out) == first

    metrics = (planned if command in ROWS else done).result["metrics"]
    numbers = [k for k, value in metrics.items() if command in ROWS or type(value) in {int, float}]
    # The first measures nothing, and the second is `query` with slow processes around it.
    if command not in {"mpc-infer certificates", "mpc-infer"}:
        failed = tllm(*line("--require", f"{numbers[0]}<-1e30", *["--force"] * writes))
        assert failed.status == 3, failed.stderr
    if writes:
        assert contents(out) == first
    # The two runs above got as far as writing, and all folders are put in place by the same code.
    if writes and (out.is_file() or command in {"align sft", "mpc-infer certificates"}):
        assert tllm(*line("--force")).status == 0
