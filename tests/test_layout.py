"""The house rules of docs/architecture.md."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

import pytest

from support import ROOT

FILES = {
    ".".join(["tllm", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): path
    for folder in ("cli", "ops")
    for path in (ROOT / folder).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}
# A room may import those before it. "" is the modules directly in its folder.
ROOMS = {
    "core": ",storage,data,text,checkpoints,models,lifecycle,generation,keeping,training,ownership",
    "mpc_infer": "settings,network,protocol,program,services,job,child",
}
# What runs any kind of checkpoint has to know the families that make those kinds.
MAY_USE = {"generate": {"align", "steer"}, "eval": {"edit", "unlearn"}, "audit": {"eval"}}
MAY_USE["repair"] = {"audit", "edit"}


def imports(name):
    """Also those inside functions, and those that only a type checker follows."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (module if module in FILES else node.module for module in inner)


GRAPH = {name: set(imports(name)) for name in FILES}
EDGES = [(name, other) for name, others in GRAPH.items() for other in others]


def part(name, at):
    return [*name.split("."), "", ""][at]


def test_no_import_circles():
    TopologicalSorter(GRAPH).prepare()  # its error names the circle


def test_ops_know_nothing_of_the_shell():
    shell = ("tllm.cli", "typer", "rich")
    assert not [edge for edge in EDGES if part(edge[0], 1) == "ops" and edge[1].startswith(shell)]


def test_a_family_imports_only_itself_and_core():
    between = [(a, b) for a, b in EDGES if a.startswith("tllm.ops.") and b.startswith("tllm.ops.")]
    assert between
    assert not [
        (a, b)
        for a, b in between
        if part(b, 2) not in {"core", part(a, 2), *MAY_USE.get(part(a, 2), ())}
    ]


@pytest.mark.parametrize("family", ROOMS)
def test_imports_between_rooms_run_one_way(family):
    order, prefix = ROOMS[family].split(","), f"tllm.ops.{family}."

    def floor(name):
        is_loose = part(name, 3) not in order and FILES[name].parent.name == family
        return order.index("" if is_loose else part(name, 3))

    inside = [(a, b) for a, b in EDGES if a.startswith(prefix) and b.startswith(prefix)]
    assert inside
    assert not [(a, b) for a, b in inside if floor(a) < floor(b)]


def test_no_folder_is_a_drawer():
    sizes = Counter(path.parent for path in FILES.values() if not path.name.startswith("__"))
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_one_name_means_one_class():
    classes = (n.name for tree in TREES.values() for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in Counter(classes).items() if count > 1 and name[0] != "_"] == []


def test_tests_mirror_the_source():
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert [folder for folder in folders if not (ROOT / folder).is_dir()] == []
