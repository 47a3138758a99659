"""Under rounding, a step is compared with the model that it started from."""

import math
import shutil

import pytest
import torch

from support import FORGET, RETAIN, stock, write_rows
from tllm.ops.align import TrainSettings, sft
from tllm.ops.audit import audit
from tllm.ops.core.lifecycle import checks
from tllm.ops.core.lifecycle.entries import import_checks
from tllm.ops.core.storage.lineage import Claim, read_lineage, write_stored


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("controls")
    rows = write_rows(root / "rows.jsonl", [*FORGET, *RETAIN])
    training = TrainSettings(steps=1, lr=1e-3)
    return sft(rows, root / "m", model=tiny(), training=training).output


@pytest.fixture
def judged(tuned, tiny, tmp_path, monkeypatch):
    """The row of a claim of 0.9 ± 0.05, given its value on each model, exact and rounded."""
    import_checks()
    first = stock(tiny()).lm_head.weight[0]
    exact_heads = [first, stock(tuned).lm_head.weight[0]]

    def judge(start, now, control="difference", search=(tiny(),)):
        def measure(model, case):
            head = model.net.lm_head.weight[0]
            is_rounded = not any(torch.equal(head, exact) for exact in exact_heads)
            return (now if case.source.folder.name == "m" else start)[is_rounded]

        made = checks.Check(measure, None, None, checks.language_model, None, None, control)
        monkeypatch.setitem(checks.CHECKS, "mine", made)
        folder = shutil.copytree(tuned, tmp_path / "m", dirs_exist_ok=True)
        lineage, claim = read_lineage(folder), Claim(check="mine", value=0.9, tolerance=0.05)
        step = lineage.steps[0].model_copy(update={"claims": [claim]})
        write_stored(folder / "tllm.json", lineage.model_copy(update={"steps": [step]}))
        return audit(folder, quantize="q4_0", search=search).details["claims"][0]

    return judge


@pytest.mark.parametrize(
    ("start", "now", "control", "value", "broken_by"),
    [
        ((0.9, 0.62), (0.9, 0.6), "difference", 0.88, None),
        ((0.9, 0.1), (0.9, 0.6), "difference", 0.9, None),  # never better than was claimed
        ((0.9, 0.8), (0.9, 0.6), "difference", 0.7, "rounding to q4_0"),  # more than any model
        ((0.5, 0.9), (0.9, 0.6), "difference", 0.6, "rounding to q4_0"),  # nor worse than measured
        ((0.5, 0.4), (0.9, 0.7), "ratio", 0.875, None),
        ((0.9, 0.6), (0.9, 0.6), None, 0.6, "rounding to q4_0"),
    ],
)
def test_only_what_rounding_does_to_the_control_is_excused(
    judged, start, now, control, value, broken_by
):
    row = judged(start, now, control)
    assert (row["now"], row["broken_by"]) == (pytest.approx(value), broken_by)
    assert row["status"] == ("broken" if broken_by else "held")


def test_what_was_broken_before_rounding_is_not_excused(judged):
    row = judged((0.9, 0.5), (0.7, 0.6))
    assert (row["status"], row["now"]) == ("broken", 0.6)


def test_a_missing_control_is_named(judged, monkeypatch):
    monkeypatch.setattr(
        "tllm.ops.core.checkpoints.shelf.remembered_place", lambda _: None
    )  # by other tests
    row = judged((0.9, 0.6), (0.9, 0.6), search=())
    assert row["status"] == "broken"
    assert "no control for rounding: add --search" in row["note"]


def test_the_original_is_found_among_the_downloads(judged, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny(), tmp_path / "hub/models--a--b/snapshots/0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    row = judged((0.9, 0.6), (0.9, 0.6), search=())
    assert row["status"] == "held"
    assert math.isclose(row["now"], 0.9)


def test_what_a_step_set_out_to_do_has_no_control():
    import_checks()
    aims = ("unlearn.forget_probability", "edit.efficacy", "edit.paraphrase", "watermark.hit_rate")
    assert [checks.CHECKS[name].control for name in aims] == [None] * 4
