"""A setting that is declared once is a flag, its help, a --config key and a check."""

import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from pydantic import PositiveInt
from typer.testing import CliRunner

from support import Ran, tllm
from tllm.cli.app import make_app
from tllm.cli.shared.command import Command
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Flag, MainModel, Names, Settings


class Oven(Settings):
    minutes: PositiveInt = 30
    """How long to bake."""
    fan: bool = True
    """Blow the air about."""
    shelf: Literal["top", "middle"] | None = None
    """Where it goes."""
    toppings: Names = ()
    """What goes on it."""


class Van(Settings):
    address: str
    """Where to deliver."""
    tries: int = 1
    """How often to ring."""


@operation("bake", [])
def bake(
    dough: Data,
    *,
    model: MainModel = "plain",
    weights: Annotated[Mapping[str, str] | None, Flag(name="weight")] = None,
    sizes: Sequence[float] = (),
    oven: Oven = Oven(),
    van: Van | None = None,
    options: RunOptions = RunOptions(),
) -> Result:
    """Bake.

    Args:
        dough: What to bake.
        weights: Of each ingredient.
        sizes: Of each loaf.
        oven: The oven.
        van: The delivery, if any.
    """
    given = {"dough": dough, "model": model, "weights": weights, "sizes": sizes}
    return Result(details=given | {"oven": oven.model_dump(), "van": van and van.model_dump()})


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.setitem(sys.modules, "bakery", SimpleNamespace(bake=bake))
    command = Command("bake", "bakery:bake", summary="Bake.", example="tllm bake", main="minutes")
    app = make_app([command])

    def run(line, stdin=None):
        ran = CliRunner().invoke(app, ["bake", *line.split()], input=stdin)
        return Ran(ran.exit_code, ran.stdout, ran.stderr)

    return run


def test_flags_become_arguments_and_settings(shell):
    line = "--dough d --minutes 5 --no-fan --shelf top --toppings a,b --weight x=1 --weight y=2"
    assert shell(f"{line} --sizes 1 --sizes 2.5 --address here").result["details"] == {
        "dough": "d",
        "model": "plain",
        "weights": {"x": "1", "y": "2"},
        "sizes": [1, 2.5],
        "oven": {"minutes": 5, "fan": False, "shelf": "top", "toppings": ["a", "b"]},
        "van": {"address": "here", "tries": 1},
    }


def test_optional_settings_are_none_without_the_flag_that_they_need(shell):
    assert shell("--dough d --tries 3").result["details"]["van"] is None


def test_a_config_file_has_the_same_keys_and_checks_and_flags_win(shell, tmp_path):
    (file := tmp_path / "run.yaml").write_text("dough: d\nminutes: 7\ntoppings: [a, b]\nfan: no")
    oven = shell(f"--config {file} --fan").result["details"]["oven"]
    assert oven == {"minutes": 7, "fan": True, "shelf": None, "toppings": ["a", "b"]}
    file.write_text("dough: d\nminutes: 0")
    refused = shell(f"--config {file}")
    assert (refused.status, refused.stdout) == (2, "")
    assert "--minutes must be greater than 0" in refused.stderr


def test_the_model_comes_from_the_flag_upstream_or_the_environment(shell, monkeypatch):
    monkeypatch.setenv("TLLM_MODEL", "usual")
    lines = {"": "usual", "--model named": "named", "--model -": "/piped"}
    for line, model in lines.items():
        assert (
            shell(f"--dough d {line}", '{"output": "/piped"}').result["details"]["model"] == model
        )
    assert "--dough and --model cannot both read stdin" in shell("--dough - --model -").stderr


def test_an_empty_path_or_model_is_refused_and_never_means_the_default(tiny):
    for line in (["generate", "Hi", "--model"], ["audit", "--model", tiny(), "--html"]):
        refused = tllm(*line, "")
        assert refused.status == 2
        assert f"{line[-1]} is empty" in refused.stderr


def test_help_has_the_example_and_then_the_main_flags(shell):
    text = " ".join(shell("--help").stdout.split())
    main = "Main flags: --minutes <int> How long to bake. [default: 30] More flags:"
    assert f"Bake. Example: tllm bake {main}" in text
    assert "--fan / --no-fan Blow the air about." in text
    assert "Of each loaf. Repeatable." in text
