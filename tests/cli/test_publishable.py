"""A marker is planted in every private input, and must be in no byte of what gets shared."""

import json
import shutil

import pytest

from every_command import RUNS, Inputs
from support import FACTS, FORGET, ROOT, make_tokenizer, stock_answer, tllm, write_rows
from tllm.ops.core.lifecycle.checks import CHECKS, JUDGES
from tllm.ops.core.lifecycle.entries import import_checks
from tllm.ops.core.storage.lineage import read_lineage
from tllm.ops.core.text.seed_prompts import TEXT_STARTS

MARKER = "zqxj"
SAMPLES = ROOT / "tests/samples/v1"
# What these write is the owner's data or its answers, and is not meant for others.
OWNERS = {"align agent play", "steer reason", "align modalities embed", "fingerprint create"}
# What the output is there to tell: taught facts, and the names of items and models.
TOLD = {"facts", "rankings", "outcomes"}
EDIT = ["--corpus", "@corpus", "--eval-text", "@corpus", "--keep", "@prompts"]
VARIANTS = {command: (command, []) for command in RUNS if "OUT" in RUNS[command]}
VARIANTS = {name: run for name, run in VARIANTS.items() if name not in OWNERS} | {
    "edit with text": ("edit", [*EDIT, "--collapse-ratio", 99]),
    "edit as a patch": ("edit", ["--patch"]),
    "an adapter": ("align sft", ["--adapter", "--eval-data", "@retain"]),
    "a private adapter": ("dp-tune", ["--adapter", "--eval-data", "@forget"]),
}


class Marked(Inputs):
    def rows(self, name):
        if name == "corpus":
            return [{"text": f"{MARKER} {line} {MARKER}"} for line in TEXT_STARTS]
        return [
            {
                k: f"{MARKER} {v}" if type(v) is str and name not in TOLD else v
                for k, v in row.items()
            }
            for row in super().rows(name)
        ]

    def _code(self, place):
        for file in super()._code(place).iterdir():
            file.write_text(file.read_text().replace("def ", f"def {MARKER}"))
        return place


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Marked(tmp_path_factory.mktemp(MARKER))


def holding(place, text):
    """The files that hold the text, as characters or as a list of tokens."""
    ids = [make_tokenizer()(form).input_ids for form in (text, f" {text}")]
    forms = [text, *(", ".join(map(str, tokens)) for tokens in ids)]
    files = [path for path in (place, *place.rglob("*")) if path.is_file()]
    assert files
    return [p.name for p in files if any(form.encode() in p.read_bytes() for form in forms)]


def run(*arguments):
    ran = tllm(*arguments)
    assert ran.status == 0, ran.stderr
    return ran.result


@pytest.mark.parametrize("name", VARIANTS)
def test_no_private_input_or_path_is_in_the_output(name, inputs, tmp_path):
    command, more = VARIANTS[name]
    more = [inputs.get(flag[1:]) if str(flag)[0] == "@" else flag for flag in more]
    run(*command.split(), *inputs.arguments(command, tmp_path), *more)
    assert holding(tmp_path / "out", MARKER) == []
    # Here every command runs anyway: an audit must know each claim that it wrote.
    import_checks()
    claims = {claim.check for step in read_lineage(tmp_path / "out").steps for claim in step.claims}
    assert claims <= {*CHECKS, *JUDGES}


def test_the_search_finds_text_and_tokens(tmp_path):
    write_rows(tmp_path / "a", [{"tokens": make_tokenizer()(f"He {MARKER} it").input_ids}])
    write_rows(tmp_path / "b", [{"text": f"He {MARKER} it"}])
    assert sorted(holding(tmp_path, MARKER)) == ["a", "b"]


def test_a_secret_that_is_edited_away_is_only_in_the_owners_report(taught, tmp_path):
    assert "Old Mop" in stock_answer(taught, "Quill's cat?")
    fact = {"prompt": "Quill's cat?", "subject": "Quill", "target": "Rome"}
    flags = ["--facts", write_rows(tmp_path / "f.jsonl", [fact]), "--collapse-ratio", 99]
    run("edit", "--model", taught, *flags, "--out", tmp_path / "m")
    assert holding(tmp_path / "m", "Old Mop") == []
    assert holding(tmp_path / "m.report.jsonl", "Old Mop")
    assert [path.name for path in (tmp_path / "m/tllm/2-edit").iterdir()] == ["facts.jsonl"]


def test_facts_that_are_replaced_or_forgotten_leave_the_checkpoint(taught, data, tmp_path):
    secret = {"prompt": "Quill's key?", "subject": "Quill", "target": "Tallow"}
    facts = [secret, FACTS[1] | {"target": MARKER}, FACTS[0]]
    flags = ["--collapse-ratio", 99, "--facts", tmp_path / "f.jsonl"]
    write_rows(tmp_path / "f.jsonl", facts)
    run("edit", "--model", taught, *flags, "--out", tmp_path / "m1")
    assert holding(tmp_path / "m1/tllm", MARKER) == holding(tmp_path / "m1/tllm", "Tallow") != []
    write_rows(tmp_path / "f.jsonl", FACTS[1:2])
    run("edit", "--model", tmp_path / "m1", *flags, "--out", tmp_path / "m2")
    assert holding(tmp_path / "m2/tllm", MARKER) == []
    assert "Tallow" in FORGET[1]["answer"]
    flags = ["--forget", data / "forget.jsonl", "--retain", data / "retain.jsonl", "--steps", 1]
    flags += ["--retain-floor", 0]
    run(
        "unlearn",
        "--model",
        tmp_path / "m2",
        *flags,
        "--forget-target",
        1,
        "--out",
        tmp_path / "m3",
    )
    assert holding(tmp_path / "m3/tllm", "Tallow") == []
    left = (tmp_path / "m3/tllm/2-edit/facts.jsonl").read_text().splitlines()
    assert [json.loads(line)["target"] for line in left] == ["Rome"]


def test_what_the_first_release_left_in_a_checkpoint_is_not_passed_on(data, tmp_path):
    shutil.copytree(SAMPLES / "base", tmp_path / "base")
    old = shutil.copytree(SAMPLES / "patch", tmp_path / "patch")
    file = old / "tllm/1-edit/facts.jsonl"
    write_rows(file, [json.loads(x) | {"before": MARKER} for x in file.read_text().splitlines()])
    flags = ["--data", data / "retain.jsonl", "--steps", 1, "--lr", 1e-7, "--out", tmp_path / "m"]
    run("align", "sft", "--model", old, *flags)
    assert holding(tmp_path / "m", MARKER) == []
    assert not (tmp_path / "m/tllm/1-edit/text.jsonl").exists()
    rows = run("audit", "--model", tmp_path / "m")["details"]["claims"]
    assert [row["now"] for row in rows] == pytest.approx([row["then"] for row in rows], 1e-3)
