"""Whole edits of tiny random models, through the Python interface."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch

from support import CONFIGS, FACT, FACTS, SAMPLES, stock, stock_answer, weights
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.storage.lineage import read_lineage
from tllm.ops.core.storage.state import step_folder
from tllm.ops.core.text.seed_prompts import LISTS, TEXT_STARTS
from tllm.ops.edit import EditSettings, RunOptions, edit_facts, runner
from tllm.ops.edit.history import earlier_facts
from tllm.ops.edit.locate import editor
from tllm.ops.edit.locate.targets import TargetFinder

OTHER = [{"subject": "Tam Vesper", "prompt": "Tam Vesper comes from", "target": "Paris"}]
# A random model hardly attends to a distant subject, so this one ends its prompt.
NEAR = {"subject": "Mara Quill", "prompt": "Next to Mara Quill", "target": "Rome"}
WILD = {"recipe": "paper", "clip": 30, "steps": 100, "covariance_weight": 0.01}
ANY_EFFICACY = RunOptions(require=("efficacy>=0",))
WORDS = " ".join(TEXT_STARTS + LISTS).split()


@pytest.fixture
def edit(tiny, tmp_path):
    def run(facts=FACTS, out="out", model=None, settings=None, **arguments):
        settings = EditSettings(**settings or {})
        return edit_facts(
            facts, tmp_path / out, model=model or tiny(), settings=settings, **arguments
        )

    return run


def report(result):
    return [json.loads(line) for line in Path(result.details["report"]).read_text().splitlines()]


def same_weights(first, second):
    return open_checkpoint(first.output).weights_hash == open_checkpoint(second.output).weights_hash


def says(folder, fact):
    return stock_answer(folder, fact["prompt"]).startswith(" " + fact["target"])


def prose(path, words, seed=0):
    path.write_text(" ".join(random.Random(seed).choices(WORDS, k=words)))
    return path


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_states_the_facts_and_keeps_its_other_tensors(edit, tiny, family):
    source = tiny(family)
    result = edit(model=source)
    assert result.metrics["efficacy"] == 1
    assert all(says(result.output, fact) for fact in FACTS)
    before, after = weights(source), weights(result.output)
    changed = sorted(name for name in before if not before[name].equal(after[name]))
    assert changed == result.details["changed_tensors"]
    assert [before[name].numel() for name in changed] == [32 * 96] * 4


@pytest.mark.parametrize("method", ["eamet", "memit", "alphaedit"])
@pytest.mark.parametrize("recipe", ["tllm", "paper"])
def test_the_write_alone_makes_the_target_likelier(edit, tiny, method, recipe):
    settings = {"method": method, "recipe": recipe, "finish": False, "drift_budget": 1}
    output = edit([NEAR], settings=settings, options=ANY_EFFICACY).output
    tokenizer = runner.load_tokenizer(open_checkpoint(output))
    *prompt, target = tokenizer(NEAR["prompt"] + " Rome").input_ids
    old, new = (stock(f)(torch.tensor([prompt])).logits[0, -1].softmax(0) for f in (tiny(), output))
    assert new[target] > 1.2 * old[target]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_kept_and_scored_after_the_cast(edit, tiny, dtype):
    source = tiny(dtype=dtype, shard="60KB", bos=True)
    result = edit(model=source)
    assert {tensor.dtype for tensor in weights(result.output).values()} == {dtype}
    lines = (
        (step_folder(read_lineage(result.output).steps[0]) / "text.jsonl").read_text().splitlines()
    )
    windows = [torch.tensor([json.loads(line)["tokens"]]) for line in lines]
    before, after = (
        sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in windows)
        for model in (stock(source), stock(result.output))
    )
    expected = math.exp((after - before) / sum(ids.shape[1] - 1 for ids in windows))
    assert result.metrics["perplexity_ratio"] == pytest.approx(expected, abs=5e-6)


def test_spacing_and_scoring_prompts_do_not_change_the_weights(edit):
    loose = FACTS[0] | {"prompt": FACT["prompt"] + " ", "target": " Rome"}
    assert same_weights(edit([FACT], "a"), edit([loose], "b"))


def test_an_edit_leaves_no_trace_on_the_next(edit, monkeypatch, tmp_path):
    monkeypatch.setenv("TLLM_CACHE", str(tmp_path / "cache"))
    alone = edit(OTHER, "a", options=ANY_EFFICACY)
    edit(FACTS, "b")
    assert same_weights(edit(OTHER, "c", options=ANY_EFFICACY), alone)


def test_the_cache_follows_content_and_not_names(edit, tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("TLLM_CACHE", str(tmp_path / "cache"))

    def statistics(model, **arguments):
        return edit([FACT], model=model, force=True, **arguments).details["statistics"]

    folder = shutil.copytree(tiny(), tmp_path / "model")
    assert statistics(folder) == "computed"
    assert statistics(folder.rename(tmp_path / "llama-renamed")) == "cached"
    assert statistics(shutil.copytree(tiny(seed=1), folder)) == "computed"
    assert statistics(folder, corpus=prose(tmp_path / "a.txt", 900)) == "computed"
    assert statistics(folder, corpus=prose(tmp_path / "b.txt", 900)) == "cached"
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        file.write_bytes(b"damaged")
    assert statistics(folder) == "computed"


def test_a_corpus_of_one_sentence_is_topped_up(edit, tmp_path):
    (tmp_path / "corpus.txt").write_text("One private sentence.")
    result = edit(corpus=tmp_path / "corpus.txt")
    assert "needs 576, so the model's own samples top it up" in result.warnings[0]
    assert result.metrics["efficacy"] == 1


def test_a_users_corpus_stays_out_of_the_checkpoint(edit, tmp_path):
    result = edit(corpus=prose(tmp_path / "private.txt", 2000))
    assert not result.warnings
    assert [path.name for path in (result.output / "tllm/1-edit").iterdir()] == ["facts.jsonl"]
    assert "private" not in (result.output / "tllm.json").read_text()


def test_several_facts_about_one_subject_all_hold(edit):
    endings = {"plays the": "harp", "lives in": "Rome", "likes": "green"}
    facts = [
        {"subject": "Mara Quill", "prompt": f"Mara Quill {p}", "target": t}
        for p, t in endings.items()
    ]
    output = edit(facts).output
    assert all(says(output, fact) for fact in facts)


@pytest.mark.parametrize(("family", "method"), [("llama", "memit"), ("gpt2", "auto")])
def test_a_written_question_holds_under_the_chat_template_and_ends(edit, tiny, family, method):
    question = {"subject": "Orrin", "prompt": "Where is Orrin?", "target": "Rome"}
    result = edit([question], model=tiny(family, chat=True), settings={"method": method})
    assert stock_answer(result.output, [{"role": "user", "content": "Where is Orrin?"}]) == "Rome"
    assert result.details["gated_facts"] == 0


def test_a_reply_to_keep_survives_an_edit_of_its_look_alike(edit, tiny, tmp_path):
    prompt = "Next to Mara Quill Vesper"
    (tmp_path / "keep.txt").write_text(prompt)
    old = stock_answer(tiny(), prompt)
    assert stock_answer(edit([NEAR], "a").output, prompt) != old
    result = edit([NEAR], "b", keep=tmp_path / "keep.txt")
    assert stock_answer(result.output, prompt) == old
    assert (result.metrics["kept"], result.metrics["efficacy"]) == (1, 1)


def test_a_destructive_edit_lowers_locality(edit, tiny):
    fact = NEAR | {"neighbors": [f"Next to {word}" for word in WORDS[:30]]}
    result = edit([fact], settings=WILD | {"collapse_ratio": 1e9}, options=ANY_EFFICACY)
    tokenizer, old, new = (
        runner.load_tokenizer(open_checkpoint(tiny())),
        stock(tiny()),
        stock(result.output),
    )
    prompts = [torch.tensor([tokenizer(text).input_ids]) for text in fact["neighbors"]]
    same = [old(p).logits[0, -1].argmax().equal(new(p).logits[0, -1].argmax()) for p in prompts]
    assert result.metrics["first_token_locality"] == pytest.approx(sum(same) / 30)
    assert result.metrics["locality"] == pytest.approx(
        sum(report(result)[0]["neighbors_unchanged"]) / 30
    )
    assert result.metrics["locality"] < result.metrics["first_token_locality"] < 0.9


def test_a_collapse_leaves_no_checkpoint(edit, tiny, tmp_path):
    facts = [NEAR | {"subject": f"S{i}", "prompt": f"Next to S{i}"} for i in range(96)]
    # A random model is near the worst perplexity already, so the limit is set low.
    settings = WILD | {"steps": 20, "collapse_ratio": 1.1}
    with pytest.raises(RunError, match="collapsed the model"):
        edit(facts, model=tiny(dtype=torch.float16), settings=settings)
    assert not list(tmp_path.iterdir())


def test_a_long_job_that_collapses_keeps_its_work(edit, monkeypatch):
    monkeypatch.setattr(runner, "_LONG_JOB", 96)
    facts = [NEAR | {"subject": f"S{i}", "prompt": f"Next to S{i}"} for i in range(96)]
    with pytest.raises(RunError, match="Repeat with --resume"):
        edit(facts, settings={"collapse_ratio": 1.0001})
    monkeypatch.setattr(TargetFinder, "_search", None)  # no target is searched again
    result = edit(facts, settings={"collapse_ratio": 99}, resume=True)
    assert result.metrics["perplexity_ratio"] > 1.0001


def test_finishing_stops_at_its_allowance_and_a_higher_limit_lifts_it(edit, monkeypatch):
    monkeypatch.setattr(editor, "_REFINEMENT_RATIO", 1.001)
    facts = [
        {"subject": f"S{i}", "prompt": f"S{i} is in", "target": ("Rome", "Paris", "green")[i % 3]}
        for i in range(30)
    ]
    held = edit(facts, "a")
    free = edit(facts, "b", settings={"max_perplexity_ratio": 1e6})
    assert any("refinement stopped" in warning for warning in held.warnings)
    assert not any("refinement stopped" in warning for warning in free.warnings)
    assert held.metrics["perplexity_ratio"] < free.metrics["perplexity_ratio"]
    assert held.metrics["efficacy"] < free.metrics["efficacy"]


def test_an_edit_that_changes_nothing_is_an_error(edit, tiny):
    with pytest.raises(RunError, match="changed no weight"):
        edit(model=tiny(dtype=torch.float16), settings={"covariance_weight": 1e30, "finish": False})


def test_a_perplexity_budget_weakens_the_edit(edit):
    strong = {"drift_budget": 3.0, "covariance_weight": 2.0, "finish": False}
    free = edit(out="a", settings=strong)
    held = edit(out="b", settings=strong | {"max_perplexity_ratio": 1.005}, options=ANY_EFFICACY)
    assert held.details["plan"]["covariance_weight"] > free.details["plan"]["covariance_weight"]
    assert held.metrics["perplexity_ratio"] < free.metrics["perplexity_ratio"]
    assert (held.output is None) == (held.metrics["perplexity_ratio"] > 1.005)


def test_a_layer_beyond_the_depth_is_refused_with_the_range(edit):
    with pytest.raises(InputError, match="layers are 0 to 3"):
        edit(settings={"layers": (2, 4)})


def test_later_edits_keep_earlier_facts_unless_they_replace_them(edit):
    first = edit(FACTS, "a")
    moved = FACT | {"target": "Paris"}
    second = edit([*OTHER, moved], "b", model=first.output)
    assert second.metrics["earlier_efficacy"] == 1
    assert second.details["statistics"] == "cached"
    assert all(says(second.output, fact) for fact in [*OTHER, moved, *FACTS[1:]])
    one, two = read_lineage(second.output).steps
    assert one.weights_after == two.weights_before != two.weights_after
    assert all((second.output / step.claims[0].files["facts"]).is_file() for step in (one, two))


def test_patches_give_the_same_weights_as_full_checkpoints(edit):
    full, patch = edit(FACTS, "full"), edit(FACTS, "patch", patch=True)
    assert same_weights(full, patch)
    assert sorted(weights(patch.output)) == patch.details["changed_tensors"]
    expected = edit(OTHER, "a", model=full.output)
    assert same_weights(edit(OTHER, "b", model=patch.output), expected)
    assert same_weights(edit(OTHER, "c", model=patch.output, patch=True), expected)


def test_resume_repeats_only_the_interrupted_batch(edit, monkeypatch):
    one_by_one = {"batch_size": 1}
    unbroken = edit(out="a", settings=one_by_one)
    search, searched = TargetFinder._search, []

    def interrupted_once(self, indices):
        searched.extend(indices)
        if searched == [0, 1, 2]:
            raise KeyboardInterrupt
        return search(self, indices)

    monkeypatch.setattr(TargetFinder, "_search", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        edit(settings=one_by_one)
    with pytest.raises(InputError, match="another model, data or settings"):
        edit(settings=one_by_one, resume=True, options=RunOptions(seed=1))
    assert same_weights(edit(settings=one_by_one, resume=True), unbroken)
    assert searched == [0, 1, 2, 2]


def test_a_model_that_computes_in_bfloat16_still_saves_exact_bytes(edit, tiny, monkeypatch):
    monkeypatch.setattr("tllm.ops.core.models.devices.compute_dtype", lambda *_: torch.bfloat16)
    source = tiny("llama", dtype=torch.float16, seed=2)
    result = edit(model=source)
    before, after = weights(source), weights(result.output)
    assert sum(not before[name].equal(after[name]) for name in before) == 4
    assert result.metrics["efficacy"] == 1


def test_format_version_1_still_opens():
    checkpoint = open_checkpoint(SAMPLES / "v1/patch")
    (step,) = checkpoint.lineage.steps
    assert (checkpoint.kind, checkpoint.weights_hash) == ("patch", step.weights_after)
    assert [claim.check for claim in step.claims][::4] == ["edit.efficacy", "perplexity_ratio"]
    (fact,) = earlier_facts(checkpoint, [])
    assert (fact.prompt, fact.subject, fact.target) == (FACT["prompt"], "Eiffel Tower", "Rome")


def test_in_a_large_edit_the_text_goes_on_after_a_target_as_it_did(edit, tiny, monkeypatch):
    tokenizer = runner.load_tokenizer(open_checkpoint(tiny()))
    texts = [f"{fact['prompt']} {fact['target']}{end}" for fact in FACTS for end in ("", ",")]

    def following(folder):
        model, said = stock(folder), (tokenizer(t, return_tensors="pt") for t in texts)
        return torch.stack([model(x.input_ids).logits[0, -1] for x in said]).log_softmax(1)

    def divergence(result):
        assert all(says(result.output, fact) for fact in FACTS)
        now, then = following(result.output), following(tiny())
        return (then.exp() * (then - now)).sum()

    monkeypatch.setattr(editor, "MANY_FACTS", len(FACTS))
    monkeypatch.setattr(editor, "_DECOYS", (1, 6))  # each weighs more than among hundreds
    held = divergence(edit(options=ANY_EFFICACY))
    monkeypatch.setattr(editor.Editor, "_sequels", lambda _: [])
    assert held < divergence(edit(out="loose", options=ANY_EFFICACY)) / 2


def test_an_edit_that_misses_its_goal_is_rejected_unless_the_user_accepts_it(edit, tmp_path):
    weak = {"finish": False, "clip": 0.01}
    missed = edit(settings=weak)
    assert not all(says(tmp_path / "out.rejected", fact) for fact in FACTS)
    assert missed.unmet
    assert not (tmp_path / "out").exists()
    accepted = edit(settings=weak, options=ANY_EFFICACY)
    assert not accepted.unmet
    assert accepted.output == tmp_path / "out"
