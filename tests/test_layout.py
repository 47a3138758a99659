"""Imports run one way: cli, then a family, then core."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


@pytest.mark.parametrize("family", [p.parent.name for p in ROOT.glob("ops/*/__init__.py")])
def test_ops_import_only_their_own_family_and_core(family):
    allowed = ("tllm.ops." if family == "audit" else f"tllm.ops.{family}", "tllm.ops.core")
    for path in (ROOT / "ops" / family).rglob("*.py"):
        for name in imports(path):
            assert name.startswith(allowed) or not name.startswith(
                ("tllm", ".", "typer", "rich")
            ), path
    assert f'"tllm.ops.{family}"' in (ROOT / "pyproject.toml").read_text()
