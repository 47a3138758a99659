"""Pipes, terminals and failures, with `edit` as the example."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest
from torch.testing import assert_close

from support import (
    FACT,
    FACTS,
    command,
    forked,
    spawn,
    stock_answer,
    tllm,
    two_ranks,
    weights,
    write_rows,
)
from tllm.cli.shared.output import printable
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.progress import listening, one_line, progress
from tllm.ops.edit import growth

EMBED = ["watermark", "embed", "--corpus", "code", "--key", "key"]


@pytest.fixture
def edit(tiny, facts, tmp_path):
    return ["edit", "--model", tiny(), "--facts", facts, "--out", tmp_path / "out"]


def patched(setup, *arguments):
    """A command line that runs some Python first."""
    program = f"{setup}\nfrom tllm.cli.app import main\nmain()"
    return [sys.executable, "-c", program, *map(str, arguments)]


def test_help_inspect_and_bad_input_never_import_torch(tiny, tmp_path):
    no_torch = "import sys; sys.modules['torch'] = None"
    for arguments in (["--help"], ["edit", "--help"], ["inspect", "--model", tiny()]):
        assert spawn(patched(no_torch, *arguments)).status == 0
    bad = write_rows(tmp_path / "f.jsonl", [FACT | {"target": ""}])
    ran = spawn(patched(no_torch, "edit", "--model", tiny(), "--facts", bad))
    assert (ran.status, ran.stdout) == (2, "")
    assert ran.stderr == f"error: {bad}:1: 'target' is empty. Fill it in, or remove the row.\n"


def test_help_imports_no_slow_library():
    absent = "import sys; sys.modules.update(dict.fromkeys(['pydantic', 'numpy', 'yaml']))"
    assert spawn(patched(absent, "--help")).status == 0


def test_the_result_line(edit, tmp_path):
    ran = tllm(*edit)
    result = ran.result
    assert (ran.status, result["schema"], result["command"]) == (0, 1, "edit")
    assert (result["output"], result["warnings"]) == (str(tmp_path / "out"), [])
    assert {"efficacy", "paraphrase", "prefix", "locality"} < result["metrics"].keys()
    assert result["metrics"]["earlier_efficacy"] is None
    assert {line.partition(":")[0] for line in ran.stderr.splitlines() if "/" in line} == {
        "Editing"
    }
    assert tllm(*edit).status == 2
    assert tllm(*edit, "--force").status == 0


def test_a_terminal_gets_a_table_unless_json_is_asked_for(tiny):
    def on_terminal(*flags):
        reader, writer = pty.openpty()
        subprocess.run(command("inspect", tiny(), *flags), stdout=writer, check=True)
        text = os.read(reader, 10_000).decode()
        os.close(reader), os.close(writer)
        return text

    table = on_terminal()
    assert "GPT-2" in table
    assert "{" not in table
    assert json.loads(on_terminal("--json"))["details"]["architecture"] == "GPT-2"


def test_control_characters_cannot_reach_a_terminal():
    assert printable("[/INST] \x1b[2J é\n") == "[/INST] \\x1b[2J é\n"


def test_an_offline_pipeline_of_real_processes(edit):
    offline = {"HF_HUB_OFFLINE": "1"}
    first = subprocess.Popen(
        command(*edit, "--quiet"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | offline,
    )
    second = subprocess.run(
        command("inspect", "--model", "-", "--verify"),
        stdin=first.stdout,
        capture_output=True,
        check=True,
    )
    assert first.communicate()[1] == b""
    assert json.loads(second.stdout)["details"]["lineage"][0]["claims"]["edit.efficacy"] == 1


@pytest.mark.parametrize(
    ("piped", "message"),
    [
        ("", "upstream command failed"),
        ('{"output": null}', "wrote no checkpoint"),
        ("{x", "neither"),
    ],
)
def test_a_failed_upstream_stops_the_pipeline(piped, message):
    ran = tllm("inspect", "--model", "-", stdin=piped)
    assert (ran.status, ran.stdout) == (2, "")
    assert message in ran.stderr


def test_where_the_model_comes_from(tiny, monkeypatch):
    assert tllm("inspect", "--model", "-", stdin=f"{tiny()}\n").result["details"]["model"] == str(
        tiny()
    )
    monkeypatch.setenv("TLLM_MODEL", str(tiny("llama")))
    ran = tllm("inspect")
    assert ran.result["details"]["architecture"] == "Llama"
    assert str(tiny("llama")) in ran.stderr
    assert "both read stdin" in tllm("edit", "--model", "-", "--facts", "-").stderr


def test_config_gives_defaults_and_flags_win(tiny, facts, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        f"model: {tiny()}\nfacts: {facts}\nout: {tmp_path / 'out'}\nmethod: memit\nlayers: [1, 2]\n"
        "covariance-weight: 1e2\nsteps: 3\nfinish: no\ndry_run: true\nrequire: efficacy>0\n"
    )
    plan = tllm("edit", "--config", config, "--steps", 7).result["details"]["plan"]
    expected = {"method": "memit", "layers": [1, 2], "covariance_weight": 100, "steps": 7}
    assert plan == plan | expected | {"finish_layer": None}
    config.write_text("metod: memit\nsteps: many\n")
    ran = tllm("edit", "--config", config)
    assert ran.status == 2
    assert "Did you mean 'method'?" in ran.stderr
    assert "'steps'" in ran.stderr


def test_a_dry_run_loads_and_writes_nothing(edit, facts, monkeypatch):
    monkeypatch.delattr(growth, "load_model")
    result = tllm(*edit, "--dry-run").result
    assert (result["output"], result["metrics"]["efficacy"]) == (None, None)
    assert result["details"]["estimate"]["memory_bytes"] > 0
    assert list(facts.parent.iterdir()) == [facts]


def test_a_failed_requirement_keeps_the_output_from_make(edit, tmp_path):
    ran = tllm(*edit, "--require", "efficacy>=0.5", "--require", "perplexity_ratio<0.5")
    assert (ran.status, ran.result["output"], len(ran.result["unmet"])) == (3, None, 1)
    assert not (tmp_path / "out").exists()
    assert open_checkpoint(tmp_path / "out.rejected").lineage.steps
    assert tllm("inspect", "--model", "-", stdin=ran.stdout).status == 2
    again = tllm(*edit, "--model", tmp_path / "out.rejected", "--require", "efficacy>2")
    assert "would replace the input" in again.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--require", "eficacy>=1"], "Did you mean 'efficacy'"),
        (["--require", "efficacy"], "a comparison"),
        (["--layers", "x"], "such as 3,4"),
        (["--clip", "nan"], "--clip must be"),
        (["--method", "rome"], "eamet"),
        (["--device", "abacus"], "not usable"),
        (["--chat"], "has none"),
        (["--corpus", "nowhere.txt"], "nowhere.txt"),
    ],
)
def test_bad_flags_exit_with_2_before_the_model_loads(edit, monkeypatch, flags, message):
    monkeypatch.delattr(growth, "load_model")
    ran = tllm(*edit, *flags)
    assert (ran.status, ran.stdout) == (2, "")
    assert message in ran.stderr


@pytest.mark.parametrize(("error", "status"), [(ValueError("boom"), 1), (KeyboardInterrupt(), 130)])
def test_failures_show_a_traceback_only_on_request(edit, monkeypatch, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(growth, "load_model", fail)
    ran = tllm(*edit)
    assert (ran.status, "Traceback" in ran.stderr) == (status, False)
    assert ("Traceback" in tllm(*edit, "--debug").stderr) == (status == 1)


def test_a_kill_or_a_full_disk_during_the_write_spares_the_old_output(edit, tmp_path):
    out = tmp_path / "out"
    tllm(*edit, "--seed", 1)
    old = open_checkpoint(out).weights_hash
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    kill = "import os, shutil; shutil.copyfile = lambda *_: os.kill(os.getpid(), 9)"
    for setup, status in ((full, 1), (kill, -signal.SIGKILL)):
        ran = forked(*edit, "--force", setup=setup)
        assert (ran.status, "Traceback" in ran.stderr) == (status, False)
        assert open_checkpoint(out).weights_hash == old
    assert tllm(*edit, "--force", "--resume").result["details"]["resumed_pieces"] == 5
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "facts.jsonl",
        "out",
        "out.report.jsonl",
    ]


def unread(arguments, stream):
    """Run with that stream's reader gone."""
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: writer}
    ran = subprocess.run(command(*arguments), **streams)
    os.close(writer)
    return ran


def test_a_closed_pipe_ends_quietly_and_hides_no_failure(tiny, facts, edit):
    ran = unread(["inspect", tiny()], "stdout")
    assert (ran.returncode, ran.stderr) == (0, b"")
    assert unread(["inspect", tiny(), "--require", "parameters<1"], "stdout").returncode == 3
    rows = ["generate", "--model", tiny(), "--prompts", facts, "--require", "tokens<0"]
    closing = "import os; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
    assert forked(*rows, setup=closing).status == 3
    ran = unread([*edit, "--steps", 1], "stderr")
    assert (ran.returncode, json.loads(ran.stdout)["metrics"]["facts"]) == (0, 3)


@pytest.mark.parametrize(
    ("name", "inherited", "status"),
    [("SIGTERM", "SIG_DFL", 130), ("SIGHUP", "SIG_DFL", 130), ("SIGHUP", "SIG_IGN", 0)],
)
def test_a_signal_ends_a_run_tidily_but_not_under_nohup(name, inherited, status, tiny):
    setup = f"""
import signal
from tllm.ops.core.checkpoints import files
signal.signal(signal.{name}, signal.{inherited})
read = files.read_tensors
files.read_tensors = lambda folder: signal.raise_signal(signal.{name}) or read(folder)"""
    assert spawn(patched(setup, "inspect", tiny())).status == status


def test_a_missing_extra_is_installed_from_this_project():
    ran = spawn(patched("import sys; sys.modules['libcst'] = None", *EMBED))
    assert (ran.status, "pip install '.[watermark]'" in ran.stderr) == (2, True)


def test_one_line_of_progress_weighs_its_tasks():
    shown = []
    with (
        listening(lambda task, total: nullcontext(shown.append)),
        one_line("All", {"short": 1, "long": 3}),
    ):
        for task, percent in (("short", 25), ("unplanned", 25), ("short", 25), ("long", 100)):
            with progress(task, 7) as advance:
                advance(7)
            assert sum(shown) == percent
    assert sum(shown) == 100


def test_verify_notices_changed_weights(edit, tmp_path):
    tllm(*edit)
    with (tmp_path / "out/model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\0")
    assert tllm("inspect", tmp_path / "out", "--verify").status == 3


def test_two_ranks_match_one_process(tiny, tmp_path):
    names = [
        {"subject": f"Tam {i}", "prompt": f"Tam {i} is in", "target": "Rome"} for i in range(9)
    ]
    facts = write_rows(tmp_path / "f.jsonl", FACTS + names)
    flags = ["edit", "--model", tiny(), "--facts", facts, "--batch-size", 1, "--no-finish"]
    ran = two_ranks(*flags, "--out", tmp_path / "two", TLLM_CACHE=str(tmp_path / "cache"))
    assert ran.result["details"]["ranks"] == 2
    assert ran.result["details"]["statistics"] == "computed"
    tllm(*flags, "--out", tmp_path / "one")
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-4, rtol=0)


def test_generate_answers_rows_in_order_under_the_chat_template(tiny):
    model, turn = tiny("llama", chat=True), [{"role": "user", "content": "Where is Orrin?"}]
    rows = [{"id": 7, "prompt": "Where is Orrin?"}, {"prompt": "Hi"}, {"messages": turn}]
    flags = ["generate", "--model", model, "--max-new-tokens", 12]
    first, _, third = tllm(*flags, "--prompts", "-", stdin="\n".join(map(json.dumps, rows))).rows
    assert (first["id"], first["text"], third["text"]) == (7, *[stock_answer(model, turn)] * 2)
    assert tllm(*flags, "--prompt", "Hi", "--no-chat").result["text"] == stock_answer(model, "Hi")


def test_generate_is_seeded_and_checks_prompts(tiny):
    flags = ["generate", "--model", tiny(), "--temperature", 1]
    texts = [tllm(*flags, "Hi", "--seed", seed).result["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    for prompt, message in (("", "is empty"), ("word " * 200, "takes 1 to 159")):
        ran = tllm(*flags, "--prompt", prompt)
        assert (ran.status, message in ran.stderr) == (2, True)
