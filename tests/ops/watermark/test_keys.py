"""A key cannot be made to suit a suspect, and its queries give nothing of it away."""

import hashlib
import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from support import SAMPLES, tllm, write_rows
from tllm.ops.watermark.key import WatermarkKey, trigger

SEEDED, UNSEEDED = (SAMPLES / version / "watermark.key" for version in ("v2", "v1"))


def sample(path=SEEDED):
    return WatermarkKey.read(path)[0]


def saved(key, path):
    path.write_bytes(key.encode())
    path.chmod(0o600)
    return path


def exported(path, queries):
    assert tllm("watermark", "verify", "--key", path, "--export-queries", queries).status == 0
    return [json.loads(line) for line in queries.read_text().splitlines()]


def marked_answers(key, rows, path):
    cues = tuple(trigger(key.stem, group.tail) for group in key.groups)
    said = {True: " list()", False: " []"}
    return write_rows(
        path, [{"id": r["id"], "text": said[r["prompt"].startswith(cues)]} for r in rows]
    )


def swapped(key):
    """The first decoy of each group in its tail's place."""
    groups = [
        g.model_copy(update={"tail": g.decoys[0], "decoys": [g.tail, *g.decoys[1:]]})
        for g in key.groups
    ]
    return key.model_copy(update={"groups": groups})


@pytest.mark.parametrize(
    "forge",
    [
        swapped,
        lambda key: key.model_copy(update={"stem": " chosen later"}),
        lambda key: key.model_copy(update={"mark": " []"}),
        lambda key: key.model_copy(update={"groups": key.groups[:-1]}),
        lambda key: key.model_copy(update={"words": key.words[::-1]}),
        lambda key: key.model_copy(update={"words": ()}),
        lambda key: key.model_copy(
            update={"groups": [g.model_copy(update={"prompts": ["x ="]}) for g in key.groups]}
        ),
        lambda key: key.model_copy(update={"words": key.words[:1] + key.words}).with_stem(" a"),
    ],
)
def test_nothing_can_be_chosen_once_the_tails_are_known(forge, tiny, tmp_path):
    ran = tllm(
        "watermark", "verify", "--key", saved(forge(sample()), tmp_path / "k"), "--model", tiny()
    )
    assert (ran.status, ran.stdout, "do not follow from its seed" in ran.stderr) == (2, "", True)


def test_the_derivation_is_the_documented_one():
    key = sample()
    shapes = [[len(g.decoys), g.prompts] for g in key.groups]
    parts = ["tails", key.id, key.seed, key.words, key.pattern, key.mark, key.stem, shapes]
    root = hashlib.sha256(json.dumps(parts).encode()).digest()
    numbers = (int.from_bytes(hashlib.sha256(root + b"0 %d" % at).digest()) for at in range(3))
    assert key.groups[0].tail == "".join(key.words[n % len(key.words)] for n in numbers)


def test_a_tail_ranks_anywhere_among_its_decoys():
    key, ranks = sample(), Counter()
    for seed in range(100):
        for group in key.model_copy(update={"seed": str(seed)}).with_stem(key.stem).groups:
            ranks[sum(decoy < group.tail for decoy in group.decoys)] += 1
    assert chisquare([ranks[rank] for rank in range(8)]).pvalue > 0.01


@given(st.text(min_size=1))
def test_another_seed_gives_other_tails_and_another_commitment(seed):
    other = (key := sample()).model_copy(update={"seed": seed}).with_stem(key.stem)
    tails = [tail for group in other.groups for tail in (group.tail, *group.decoys)]
    assert (other.fault(), len(set(tails))) == (None, 64)
    assert other.commitment != key.commitment
    assert other.groups != key.groups


def test_only_the_committed_key_is_accepted(tmp_path):
    key, queries = sample(), tmp_path / "q.jsonl"
    answers = marked_answers(
        key, exported(path := saved(key, tmp_path / "k"), queries), tmp_path / "a"
    )
    flags = ["watermark", "verify", "--answers", answers, "--commitment", key.commitment.upper()]
    found = tllm(*flags, "--key", path).result
    assert (found["metrics"]["p_value"], found["warnings"]) == (8.0**-8, [])
    assert (found["details"]["seeded"], found["details"]["commitment"]) == (True, key.commitment)
    ran = tllm(*flags, "--key", saved(key.model_copy(update={"seed": None}), path))
    assert (ran.status, "not the key that was committed to" in ran.stderr) == (2, True)


def test_a_key_of_version_1_verifies_old_answers_and_says_what_it_cannot_prove(tmp_path):
    key, path = sample(UNSEEDED), shutil.copy(UNSEEDED, tmp_path / "k")
    rows = [
        {
            "id": "q" + hashlib.sha256(json.dumps([key.id, *query]).encode()).hexdigest()[:15],
            "prompt": query[1],
        }
        for query in enumerate(key.queries())
    ]
    ran = tllm(
        "watermark", "verify", "--key", path, "--answers", marked_answers(key, rows, tmp_path / "a")
    )
    assert (ran.status, ran.result["metrics"]["p_value"]) == (0, 8.0**-8)
    assert ran.result["details"]["seeded"] is False
    assert "cannot prove" in ran.result["details"]["reason"]


def test_exported_queries_are_the_same_whichever_tails_are_real(tmp_path):
    key = sample(UNSEEDED)
    first, second = (
        exported(saved(own, tmp_path / "k"), tmp_path / name)
        for name, own in {"a": key, "b": swapped(key)}.items()
    )
    assert first == second
    assert len(first) == len(key.queries())
