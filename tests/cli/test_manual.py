"""The help and the manual agree with the program."""

import importlib
import re
import runpy
import shlex
from itertools import groupby

import pytest
import typer
from typer.testing import CliRunner

from support import ROOT
from tllm.cli.app import app

GENERATOR = runpy.run_path(str(ROOT / "docs/reference.py"))
COMMANDS = dict(GENERATOR["commands"]())
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```\w*\n(.*?)^```", re.S | re.M)


def invocations(text):
    """The words of each tllm command in some shell."""
    for line in re.sub(r"\\\n", " ", text).splitlines():
        if re.search(r"(^|\|)\s*tllm ", line):
            words = shlex.split(line, comments=True)
            parts = (list(part) for _, part in groupby(words, {"|", ">", "<", "&"}.__contains__))
            yield from (part for part in parts if part[0] == "tllm")


def parse(words):
    name = max((n for n in COMMANDS if words[: len(n.split())] == n.split()), key=len)
    context = COMMANDS[name].make_context(name, words[len(name.split()) :])
    assert not context.args, words
    return name


def test_the_reference_is_what_make_reference_writes():
    assert (ROOT / "docs/reference.md").read_text() == GENERATOR["reference"]() + "\n"


def test_each_help_has_an_example_of_its_own_command():
    for name, command in COMMANDS.items():
        shown = map(parse, invocations(command.help.partition("\b")[2]))
        assert any(other.startswith(name) for other in shown), name


def test_every_command_in_the_manual_parses():
    blocks = [block for page in PAGES for block in BLOCK.findall(page.read_text())]
    named = {parse(words) for block in blocks for words in invocations(block)}
    assert {"tllm edit", "tllm audit"} < named
    with pytest.raises(Exception, match="No such option"):
        parse(["tllm", "edit", "--fact-file", "f"])


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


def test_the_manual_lists_exactly_the_public_python_names():
    text = (ROOT / "docs/architecture.md").read_text().partition("## Python interface")[2]
    listed = dict(re.findall(r"^\| `(tllm[\w.]+)` \| (.*) \|", text, re.M))
    for file in ROOT.glob("ops/**/__init__.py"):
        name = ".".join(["tllm", *file.parent.relative_to(ROOT).parts])
        module = importlib.import_module(name)
        public = set(getattr(module, "__all__", ()))
        assert set(re.findall(r"`(\w+)`", listed.get(name, ""))) == public - {
            "KeepSettings",
            "RunOptions",
            "Result",
        }
        assert all(hasattr(module, item) for item in public)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("tllm wat", "watermark"), ("tllm align agent pl", "play"), ("tllm edit --fac", "--facts")],
)
def test_shell_completion(typed, offered):
    typer.completion.completion_init()
    asked = {"_TLLM_COMPLETE": "complete_bash", "COMP_WORDS": typed}
    asked["COMP_CWORD"] = str(typed.count(" "))
    assert CliRunner().invoke(app, env=asked, prog_name="tllm").stdout.split() == [offered]
