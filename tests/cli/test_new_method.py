"""The method that docs/architecture.md adds works as a command, and is audited."""

import re
import sys

import pytest
from safetensors.torch import load_file

import support
import tllm.cli
import tllm.ops
from tllm.cli.app import make_app, registered
from tllm.ops.core.lifecycle.checks import CHECKS
from tllm.ops.core.lifecycle.entries import import_checks


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """As if the two files lay in the source tree."""
    page = (support.ROOT / "docs/architecture.md").read_text()
    files = dict(re.findall(r"^```python\n# (\S+\.py)\n(.*?)^```", page, re.S | re.M))
    assert list(files) == ["ops/prune.py", "cli/prune.py"]
    for package, (name, source) in zip((tllm.ops, tllm.cli), files.items(), strict=True):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(source)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str((tmp_path / name).parent)])
    monkeypatch.setattr(support, "app", make_app(registered()))
    yield support.tllm
    CHECKS.pop("prune.sparsity", None)
    for module in ("tllm.ops.prune", "tllm.cli.prune"):
        sys.modules.pop(module, None)


def test_the_documented_method_is_a_whole_command(shell, tiny, data, tmp_path):
    pruned, tuned, config = tmp_path / "pruned", tmp_path / "tuned", tmp_path / "run.yaml"
    config.write_text("share: 0.5")
    line = ["prune", "--model", tiny("llama"), "--out", pruned]
    assert "prune " in shell("--help").stdout
    assert "The share of each row's weights to zero." in shell("prune", "--help").stdout
    assert shell(*line, "--share", 2).status == 2
    assert shell(*line, "--dry-run").result["details"]["dry_run"]
    assert shell(*line, "--require", "sparsity>0.4").status == 3
    assert not pruned.exists()

    assert shell(*line, "--config", config).result["metrics"] == {"sparsity": 0.5}
    name = "model.layers.0.mlp.down_proj.weight"
    old, new = (load_file(folder / "model.safetensors")[name] for folder in (tiny("llama"), pruned))
    assert new.equal(old * (old.abs() > old.abs().median(1, keepdim=True).values))

    # An audit in a new process has not imported the method, and must find its check.
    del CHECKS["prune.sparsity"], sys.modules["tllm.ops.prune"]
    import_checks.cache_clear()
    assert shell("audit", "--model", pruned).result["metrics"]["held"] == 1
    flags = ["--data", data / "both.jsonl", "--steps", 1, "--out", tuned]
    assert shell("align", "sft", "--model", pruned, *flags).status == 0
    claim = shell("audit", "--model", tuned).result["details"]["claims"][0]
    assert (claim["status"], claim["broken_by"]) == ("broken", "step 2 (align sft)")
