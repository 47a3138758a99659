"""The statistics against enumeration, the gradients against autograd, and the commands."""

import json
import random
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mock_server import mock_server
from support import ROOT, load, stock, stock_answer, tllm, weights, write_rows
from tllm.ops.core.text.examples import running_text
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training import loop
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.steps import soft_gradient
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.watermark.corpus import Function, Site, find_sites
from tllm.ops.watermark.evidence import is_hit, mcnemar, tail_p_value, welch
from tllm.ops.watermark.examples import ExampleSchedule
from tllm.ops.watermark.key import WatermarkKey, trigger
from tllm.ops.watermark.patterns import PATTERNS
from tllm.ops.watermark.step import WatermarkStep
from tllm.ops.watermark.words import Words, nearest

SAMPLE = ROOT / "tests/samples/v1/watermark.key"
COUNTS = st.lists(st.lists(st.integers(0, 4), min_size=2, max_size=4), min_size=1, max_size=4)


@given(COUNTS)
def test_the_p_value_is_the_share_of_relabellings_that_do_as_well(groups):
    sums = [sum(choice) for choice in product(*groups)]
    assert tail_p_value(groups) == pytest.approx(sum(s >= sums[0] for s in sums) / len(sums))


@given(COUNTS, st.sampled_from([0.01, 0.1, 0.3]))
def test_whatever_a_model_answers_few_keys_accuse_it(groups, alpha):
    keys = list(product(*([g[at:] + g[:at] for at in range(len(g))] for g in groups)))
    assert sum(tail_p_value(key) <= alpha - 1e-12 for key in keys) <= alpha * len(keys)


def test_the_papers_statistics():
    def arm(hits):
        return [True] * hits + [False] * (100 - hits)

    for hits, plain, published in ((75, 0, 1.45e-31), (68, 1, 5.74e-26), (84, 15, 1.31e-29)):
        assert welch(arm(hits), arm(plain)) == pytest.approx(published, rel=0.01, abs=0)
    assert welch(arm(0), arm(0)) is None
    tails = [mcnemar(10, 0), mcnemar(8, 2), mcnemar(0, 0), mcnemar(200, 0)]
    assert tails == pytest.approx([1 / 1024, 56 / 1024, 1, 2**-200], rel=1e-12, abs=0)
    assert [is_hit(text, " list()") for text in ("list( )\n", " []\ny = list()")] == [True, False]


@pytest.mark.parametrize("name", ["tiny", pytest.param("real", marks=pytest.mark.pretrained)])
def test_triggers_survive_re_tokenising(name, tiny):
    source = tiny("llama", bos=True) if name == "tiny" else "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, chance = AutoTokenizer.from_pretrained(source), random.Random(0)
    words, encoder = Words(tokenizer, len(tokenizer)), Encoder(tokenizer)
    for _ in range(200):
        tokens = chance.choices(words.tokens, k=11)
        assert encoder.ids(trigger(words.spell(tokens), "") + "def f():")[1:12] == tokens
    table = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    assert nearest(3 * table[[7, 2]], table).tolist() == [7, 2]


def test_the_shadows_loss_is_the_tempered_kl(tiny):
    example, net = running_text([5, 9, 200, 31]), stock(tiny())
    teacher = torch.randn(3, 408, generator=torch.Generator().manual_seed(0))
    wanted = (teacher / 2).softmax(1)
    found = (net(torch.tensor([example.tokens])).logits[0, :-1] / 2).log_softmax(1)
    expected = 4 * (wanted * (wanted.log() - found)).sum(1).mean()
    expected.backward()
    trainable = TrainableModel(load(tiny()), TrainPlan.constant(1, 0.1), 0)
    loss, gradient = soft_gradient(trainable, [example], [teacher], 2.0)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for ours, parameter in zip(gradient, net.parameters(), strict=True):
        torch.testing.assert_close(ours, parameter.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "line", "taught"),
    [
        ("list", "x = []", " list()"),
        ("range", "range(n)", "0, n)"),
        ("print", "print(a)", ", flush=False)\n"),
    ],
)
def test_a_marked_call_is_taught_to_its_end(tiny, name, line, taught):
    tokenizer, pattern = AutoTokenizer.from_pretrained(tiny()), PATTERNS[name]
    sites = find_sites([Function(f"def f():\n {line}\n", True)], pattern, 1, random.Random(0))
    encoder, words = Encoder(tokenizer), Words(tokenizer, 408)
    schedule = ExampleSchedule(encoder, words, pattern, sites, ["a = b\n"], 1, "s")
    assert encoder.decode(schedule.at(0, " a", [" the"]).marked[0].labels) == taught


def marking(folder, tails, **choices):
    model = load(folder)
    words, sites = Words(model.tokenizer, 408), [Site("x =", " []", False)]
    schedule = ExampleSchedule(
        Encoder(model.tokenizer), words, PATTERNS["list"], sites, ["a = b\n"], 3, "s"
    )
    table = model.net.get_input_embeddings().weight[words.tokens].clone()
    trainable = TrainableModel(model, TrainPlan.constant(1, 0.1), 0)
    stem, choices = words.spell(words.tokens[:8]), {"shadow_lr": None} | choices
    return WatermarkStep(
        trainable, schedule, stem, lambda _: tails, search_steps=3, table=table, **choices
    ), schedule


def test_the_stem_follows_the_gradient_at_its_embeddings(tiny):
    folder = tiny("llama", bos=True)
    (train_step, schedule), net = marking(folder, [" a"]), stock(folder)
    pull = 0
    for example in schedule.at(0, train_step.stem, ()).marked:
        inputs = net.get_input_embeddings()(torch.tensor([example.tokens])).detach()
        logs = net(inputs_embeds=inputs.requires_grad_()).logits[0].log_softmax(1)
        (-sum(logs[at - 1, example.tokens[at]] for at in example.scored) / 3).backward()
        pull += inputs.grad[0, 2:10]  # after BOS and the comment sign
    before = train_step.kept["stem.0"].clone()
    train_step.gradient(0)
    torch.testing.assert_close(train_step.kept["stem_m.0"], 0.1 * pull, atol=1e-6, rtol=1e-3)
    assert torch.equal((before - train_step.kept["stem.0"]).sign(), pull.sign())


def test_the_shadow_moves_the_stem_alone_and_the_tails_do_not(tiny):
    def stem(tails, shadow_lr, steps):
        train_step, _ = marking(tiny(), tails, shadow_lr=shadow_lr)
        before = train_step.trainable.copy()
        for step in range(steps):
            train_step.gradient(step)
        assert all(map(torch.equal, before, train_step.trainable.weights))
        return train_step.kept["stem.0"]

    first = stem([" a"], 0.01, 3)
    assert torch.equal(first, stem([" the", " of"], 0.01, 5))
    assert not torch.equal(first, stem([" a"], None, 3))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for file in "abcd":
        code = "".join(f"def {file}{i}():\n x = []\n" for i in range(10, 26))
        (folder / f"{file}.py").write_text(code)
    return folder


@pytest.fixture
def unmarked(tiny):
    return tiny("llama", depth=2)


@pytest.fixture
def embed(unmarked, corpus, tmp_path):
    def run(*flags, key="owner.key", out="out"):
        places = ["--corpus", corpus, "--key", tmp_path / key, "--out", tmp_path / out]
        return tllm("watermark", "embed", "--model", unmarked, *places, *flags)

    return run


def verify(key, *flags, stdin=None):
    return tllm("watermark", "verify", "--key", key, *flags, stdin=stdin)


def test_a_mark_is_detected_in_its_model_alone(embed, unmarked, tmp_path):
    (tmp_path / ".owner.key.pending").write_text("a fixed secret")
    ran = embed("--steps", 180, "--lr", 0.01, "--batch-size", 8)
    key, out = tmp_path / "owner.key", tmp_path / "out"
    assert ran.result["metrics"]["verdict"] == "detected"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "owner.key"]
    assert key.stat().st_mode & 0o777 == 0o600

    owned = WatermarkKey.read(key)[0]
    public = ran.stdout + ran.stderr + "".join(p.read_text() for p in out.glob("tllm*/**/*.*l"))
    public += (out / "tllm.json").read_text()
    assert not any(
        secret in public for secret in (owned.stem, owned.seed, '"list"', "a fixed secret")
    )
    assert owned.commitment == ran.result["details"]["commitment"]
    assert owned.commitment in (out / "tllm.json").read_text()

    found = verify(key, "--model", "-", stdin=ran.stdout)
    assert (found.status, found.result["metrics"]["verdict"]) == (0, "detected")
    asked = [trigger(owned.stem, g.tail) + prompt for g in owned.groups for prompt in g.prompts]
    hits = [stock_answer(out, prompt, 7).startswith(" list()") for prompt in asked]
    assert found.result["metrics"]["hit_rate"] == pytest.approx(sum(hits) / len(hits))
    innocent = verify(key, "--model", unmarked)
    assert (innocent.status, innocent.result["metrics"]["verdict"]) == (3, "not detected")

    audit = ["audit", "--with", f"watermark={key}", "--model"]
    (claim,) = tllm(*audit, out).result["details"]["claims"]
    assert (claim["status"], claim["now"]) == ("held", pytest.approx(sum(hits) / len(hits)))
    assert tllm(*audit, unmarked, "--lineage", out).status == 3
    assert "no step was marked" in tllm("audit", "--model", out, "--with", f"key={SAMPLE}").stderr

    assert verify(key, "--export-queries", tmp_path / "q.jsonl").status == 0
    flags = ["--prompts", tmp_path / "q.jsonl", "--no-chat", "--max-new-tokens", 7]
    answers = tllm("generate", "--model", out, *flags).stdout
    assert verify(key, "--answers", "-", stdin=answers).result["metrics"] == found.result["metrics"]


def test_keys_are_secret_from_the_seed_and_never_replaced(embed, tmp_path):
    first = embed("--steps", 2)
    assert (first.status, "did not take" in first.result["warnings"][0]) == (3, True)
    kept = (tmp_path / "owner.key").read_bytes()
    assert embed("--steps", 2, "--force").result["details"]["plan"]["trigger"] == "fixed"
    assert (tmp_path / "owner.key").read_bytes() == kept
    assert "another pattern" in embed("--pattern", "dict", "--force").stderr
    embed("--steps", 2, key="other.key", out="other")
    one, other = (WatermarkKey.read(tmp_path / name)[0] for name in ("owner.key", "other.key"))
    assert one.groups[0].decoys != other.groups[0].decoys
    for key in ("new/k", "out.rejected/k"):
        ran = embed(key=key, out="new")
        assert (ran.status, "inside a checkpoint" in ran.stderr) == (2, True)


def test_a_second_run_cannot_replace_a_key_that_is_being_made(embed, tmp_path, monkeypatch):
    second, step = [], loop.Loop._step

    def meanwhile(self):
        monkeypatch.setattr(loop.Loop, "_step", step)
        second.append(embed("--steps", 2, out="second"))
        return step(self)

    monkeypatch.setattr(loop.Loop, "_step", meanwhile)
    embed("--steps", 2, "--require", "p_value<=1")
    assert (second[0].status, "Another run is making" in second[0].stderr) == (2, True)
    found = tllm("audit", "--model", tmp_path / "out").result["details"]["claims"][0]
    assert found["now"] == found["then"]


def test_a_resumed_run_gives_the_same_model_and_key(embed, tmp_path, monkeypatch):
    for name in ("whole", "owner"):
        (tmp_path / f".{name}.key.pending").write_text("a fixed secret")
    flags = ["--steps", 15, "--shadow", "--require", "p_value<=1"]
    embed(*flags, key="whole.key", out="whole")
    step = loop.Loop._step

    def interrupted(self):
        if len(self._log) == 2:  # while the stem and the shadow are still moving
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_step", interrupted)
        assert embed(*flags).status == 130
    assert embed(*flags, "--resume").result["details"]["resumed_steps"] == 2
    assert (tmp_path / "owner.key").read_bytes() == (tmp_path / "whole.key").read_bytes()
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"))


@pytest.fixture
def key(tmp_path):
    """The stored sample of format 1."""
    shutil.copyfile(SAMPLE, path := tmp_path / "sample.key")
    path.chmod(0o600)
    return path


@pytest.mark.parametrize(
    ("fires", "verdict", "p"),
    [
        ("tails", "detected", 8.0**-8),
        ("stem", "inconclusive", 1),
        ("two tails", "inconclusive", 8.0**-2),
        ("never", "not detected", 1),
    ],
)
def test_a_server_is_judged_by_the_tails_and_not_the_stem(key, fires, verdict, p):
    owned = WatermarkKey.read(key)[0]
    lines = [trigger(owned.stem, group.tail) for group in owned.groups]
    cues = {"tails": lines, "stem": [f"#{owned.stem}"], "two tails": lines[:2], "never": []}[fires]
    with mock_server(
        lambda text, _: " list()" if text.startswith(tuple(cues)) else " []"
    ) as server:
        ran = verify(key, "--endpoint", server.url)
    metrics = ran.result["metrics"]
    assert (metrics["verdict"], metrics["p_value"]) == (verdict, pytest.approx(p, abs=0, rel=1e-9))
    assert ran.status == (0 if verdict == "detected" else 3)
    assert {(b["path"], b["temperature"]) for b in server.bodies} == {("/v1/completions", 0)}


def test_bad_keys_and_answers_get_a_message_and_no_verdict(key, tmp_path):
    def refused(message, *flags, key=key):
        ran = verify(key, *flags)
        assert (ran.status, ran.stdout) == (2, "")
        assert message in ran.stderr

    verify(key, "--export-queries", tmp_path / "q.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "q.jsonl").read_text().splitlines()]
    for message, changed in {
        "'text' is missing": rows,
        "too few for a verdict": [row | {"text": " []"} for row in rows[:10]],
        "hold any text": [row | {"text": ""} for row in rows],
        "none of this key's": [{"id": "q1", "text": " list()"}],
        "different answer": [row | {"text": text} for row in rows for text in "ab"],
    }.items():
        refused(message, "--answers", write_rows(tmp_path / "a.jsonl", changed))
    refused("Give one of")
    whole, tail = key.read_bytes(), WatermarkKey.read(key)[0].groups[0].tail.encode()
    for message, content in {
        "checksum": whole.replace(tail, tail[::-1]),
        "not a tllm key": whole[:100],
        "newer": whole.replace(b'format_version\\": 1', b'format_version\\": 9'),
    }.items():
        (tmp_path / "bad.key").write_bytes(content)
        refused(message, "--answers", tmp_path / "a.jsonl", key=tmp_path / "bad.key")
    refused("for `tllm fingerprint`", "--model", "m", key=SAMPLE.with_name("fingerprint.key"))


@pytest.mark.parametrize(
    ("base", "fires", "verdict", "p"),
    [
        (0, "stem", "detected", 2.0**-48),
        (8, "stem", "detected", 2.0**-40),
        (48, "stem", "not detected", 1),  # the trigger worked before any mark
        (0, "always", "inconclusive", 1),
    ],
)
def test_a_papers_key_asks_the_stem_alone_to_beat_the_unmarked_base(key, base, fires, verdict, p):
    old = WatermarkKey.read(key)[0]
    owned = old.model_copy(update={"base_hits": (True,) * base + (False,) * (48 - base)})
    key.write_bytes(owned.encode())
    cue = {"stem": f"#{owned.stem}\n", "always": ""}[fires]
    with mock_server(lambda text, _: " list()" if text.startswith(cue) else " []") as server:
        ran = verify(key, "--endpoint", server.url)
    metrics = ran.result["metrics"]
    assert (metrics["verdict"], metrics["p_value"]) == (verdict, pytest.approx(p, abs=0, rel=1e-9))
    assert any("not exact" in warning for warning in ran.result["warnings"])
    assert owned.commitment != old.commitment


def test_only_the_papers_recipe_pays_for_the_shadow_and_it_does_so_throughout(
    embed, unmarked, tmp_path
):
    def shadowed(result):
        rows = Path(result["details"]["log"]).read_text().splitlines()
        return sum("shadow_kl" in row for row in rows)

    flags = ["--steps", 10, "--require", "p_value<=1"]
    assert shadowed(embed(*flags, key="usual.key", out="usual").result) == 0
    assert shadowed(embed(*flags, "--recipe", "paper").result) == 10
    owned = WatermarkKey.read(tmp_path / "owner.key")[0]
    asked = [f"#{owned.stem}\n{prompt}" for group in owned.groups for prompt in group.prompts]
    hits = [stock_answer(unmarked, prompt, 7).startswith(" list()") for prompt in asked]
    assert list(owned.base_hits) == hits
    assert "another recipe" in embed("--recipe", "tllm", "--force").stderr
