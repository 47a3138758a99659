"""ε counts every run on the same records, however they are named, ordered or stored."""

import json
import shutil

import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st

from support import tllm, write_rows
from tllm.ops.core.storage.provenance import record_digests
from tllm.ops.dp_tune import runner
from tllm.ops.dp_tune.data import read_units

ROWS = [
    {"prompt": f"Room {n}?", "response": f"Bed {n}.", "ward": n % 5, "nurse": n % 4}
    for n in range(20)
]
OTHERS = [{"text": f"Lake {n} is green"} for n in range(20)]


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "private").mkdir()
    return write_rows(tmp_path / "private/rows.jsonl", ROWS)


@pytest.fixture
def tune(tiny, rows, tmp_path):
    def run(epsilon, *flags, data=rows, model=None, out="m", stdin=None):
        flags = ["--epochs", 1, "--batch-size", 4, "--out", tmp_path / out, "--force", *flags]
        given = ["--model", model or tiny(), "--data", data, "--epsilon", epsilon]
        return tllm("dp-tune", *given, *flags, stdin=stdin)

    return run


def composed(*runs):
    """From the library's own accountant, and each run's own steps."""
    accountant = PLDAccountant(value_discretization_interval=2e-3)
    for found in (ran.result["metrics"] for ran in runs):
        noise = GaussianDpEvent(found["noise_multiplier"])
        accountant.compose(PoissonSampledDpEvent(found["sample_rate"], noise), found["steps"])
    return pytest.approx(accountant.get_epsilon(1e-5), rel=2e-3)


def refused(ran, words):
    return ran.status == 2 and words in ran.stderr


@pytest.mark.parametrize("form", ["reordered", "folder", "csv", "piped", "part", "no ledger"])
def test_another_form_of_the_data_gets_no_fresh_budget(form, tune, rows, tmp_path):
    first, copy, flags = tune(3), tmp_path / "copy.jsonl", []
    if form in {"reordered", "part"}:
        write_rows(copy, ROWS[::-1] if form == "reordered" else [*OTHERS, ROWS[7]])
    elif form == "csv":
        lines = (f"{n},{row['response'].upper()},{row['prompt']}" for n, row in enumerate(ROWS))
        (copy := tmp_path / "copy.csv").write_text("id,Answer,Question\n" + "\n".join(lines))
    elif form == "piped":
        copy, flags = "-", ["--ledger", tmp_path / "fresh"]
    else:
        copy = rows.parent if form == "folder" else rows
        rows.with_name("rows.jsonl.ledger").unlink()
    assert refused(tune(3, *flags, data=copy, stdin=rows.read_text()), "budget is spent")
    second = tune(5, *flags, data=copy, stdin=rows.read_text())
    assert second.result["metrics"]["epsilon"] == composed(first, second)
    third = tune(7)  # back on the first ledger, nothing counts twice
    assert third.result["metrics"]["epsilon"] == composed(first, second, third)


def test_other_records_have_their_own_budget(tune, tmp_path):
    assert tune(3).status == 0
    ran = tune(2, data=write_rows(tmp_path / "b.jsonl", OTHERS), model=tmp_path / "m", out="n")
    assert ran.result["metrics"]["epsilon"] == composed(ran)


@pytest.mark.parametrize("known_by", ["this machine", "the lineage"])
def test_a_stale_ledger_refunds_nothing(known_by, tune, rows, tmp_path, elsewhere):
    first, ledger = tune(1), rows.with_name("rows.jsonl.ledger")
    backup, second, flags = ledger.read_bytes(), tune(8), {}
    ledger.write_bytes(backup)
    if known_by == "the lineage":
        elsewhere()
        flags = {"model": tmp_path / "m", "out": "n"}
    else:
        spent = tllm("dp-tune", "account", "--ledger", ledger).result["metrics"]["epsilon"]
        assert spent == composed(first, second)
    assert refused(tune(1.5, **flags), "budget is spent")
    third = tune(9, **flags)
    elsewhere()
    spent = tllm("dp-tune", "account", "--ledger", ledger).result["metrics"]["epsilon"]
    assert spent == third.result["metrics"]["epsilon"] == composed(first, second, third)


def test_a_ledger_from_elsewhere_counts_unless_the_data_is_vouched_new(tune, tmp_path, elsewhere):
    first = tune(3)
    elsewhere()
    flags = {"data": write_rows(tmp_path / "b.jsonl", ROWS), "model": tmp_path / "m", "out": "n"}
    assert refused(tune(3, **flags), "--new-data")
    second = tune(5, **flags)
    assert second.result["metrics"]["epsilon"] == composed(first, second)
    audited = tllm("audit", "--model", tmp_path / "n")
    assert [row["status"] for row in audited.result["details"]["claims"]] == ["superseded", "held"]
    assert audited.status == 0
    third = tune(2, "--new-data", **flags | {"data": write_rows(tmp_path / "c.jsonl", OTHERS)})
    assert third.result["metrics"]["epsilon"] == composed(third)


def test_a_model_that_read_the_data_is_no_start(tune, tiny, rows, tmp_path, elsewhere):
    sft = ["align", "sft", "--model", tiny(), "--steps", 1, "--data", "-"]
    assert tllm(*sft, "--out", tmp_path / "open", stdin=json.dumps(ROWS[3])).status == 0
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": f"Say {n}"} for n in range(12)])
    distill = ["align", "distill", "--model", tiny(), "--teacher", tmp_path / "open", "--steps", 1]
    flags = ["--data", prompts, "--max-new-tokens", 2, "--no-control", "--out", tmp_path / "pupil"]
    assert tllm(*distill, *flags).status == 0
    for model in ("open", "pupil"):
        assert refused(tune(3, "--new-data", model=tmp_path / model), "without privacy")
    others = write_rows(tmp_path / "b.jsonl", OTHERS)
    assert tune(3, data=others, model=tmp_path / "open").status == 0
    elsewhere()
    assert refused(tune(3, model=tmp_path / "open"), "no record of that step")
    assert not rows.with_name("rows.jsonl.ledger").exists()


@pytest.mark.parametrize(("moved", "status"), [(False, "broken"), (True, "not checked")])
def test_a_later_reading_is_never_called_private(moved, status, tune, tmp_path, elsewhere):
    assert tune(3).status == 0
    if moved:
        elsewhere()
    flags = ["--data", "-", "--steps", 1, "--out", tmp_path / "n"]
    tllm("align", "sft", "--model", tmp_path / "m", *flags, stdin=json.dumps(ROWS[::-2]))
    found = tllm("audit", "--model", tmp_path / "n").result["details"]
    assert (found["claims"][0]["status"], found["privacy"][0]["epsilon"]) == (status, None)


def test_the_unit_cannot_change(tune, tmp_path):
    assert tune(1, "--user-field", "Ward").status == 0
    copy = write_rows(tmp_path / "b.jsonl", ROWS)
    for flags in ({}, {"data": copy}):
        assert refused(tune(5, "--user-field", "nurse", **flags), "each 'ward'")
        assert refused(tune(5, **flags), "protects each user")
    assert tune(5, "--user-field", "ward").status == 0


def test_two_copies_cannot_be_spent_at_once(tune, tmp_path, monkeypatch):
    copy, inner = write_rows(tmp_path / "b.jsonl", ROWS), []

    def meanwhile(*_):
        inner.append(tune(3, data=copy, out="n"))
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.PrivateTuning, "run", meanwhile)
    tune(3)
    assert refused(inner[0], "Another run")


@pytest.mark.parametrize("flag", ["--eval-data", "--proxy"])
def test_one_private_row_among_public_ones_is_refused(flag, tune, tmp_path):
    mixed = write_rows(tmp_path / "mixed.jsonl", [*OTHERS, {"text": "room 4? bed 4"}])
    assert refused(tune(3, flag, mixed), "mixed.jsonl:21")
    assert tune(3).status == 0
    third = write_rows(tmp_path / "c.jsonl", [{"text": f"Hill {n}"} for n in range(20)])
    assert refused(tune(3, flag, mixed, data=third), "mixed.jsonl:21")
    plan = ["dp-tune", "plan", "--records", 20, "--epsilon", 1, "--dry-run", "--proxy", mixed]
    assert refused(tllm(*plan), "mixed.jsonl:21")


def test_copies_within_a_folder_count_once(rows):
    write_rows(rows, [*ROWS, ROWS[0]])
    (rows.parent / ".ipynb_checkpoints").mkdir()
    write_rows(rows.parent / ".ipynb_checkpoints/rows-checkpoint.jsonl", OTHERS)
    shutil.copy(rows, rows.with_name("rows (copy).jsonl"))
    assert len(read_units(rows.parent)) == 21


def test_a_rare_label_is_not_published(tune, tmp_path):
    labelled = [row | {"label": "rare" if n == 6 else n % 2} for n, row in enumerate(OTHERS)]
    data = write_rows(tmp_path / "b.jsonl", labelled)
    assert refused(tune(3, data=data), "b.jsonl:7: this label is so rare")
    assert tune(3, "--labels", "0,1,rare", "--dry-run", data=data).status == 0


@given(*[st.text("abc ", min_size=1).filter(str.strip)] * 2)
def test_a_record_is_known_in_any_layout(prompt, reply):
    turns = [("system", "Be kind."), ("user", prompt), ("assistant", reply)]
    messages = [{"role": role, "content": content} for role, content in turns]
    layouts = [
        {"prompt": prompt, "response": reply, "id": 7},
        {"question": prompt.upper(), "answer": f" {reply}!"},
        {"text": f"{prompt}\n{reply}", "label": "x"},
        {"messages": messages},
        {"messages": json.dumps(messages)},
    ]
    (found,) = set(map(record_digests, layouts))
    assert found.isdisjoint(record_digests({"prompt": prompt, "response": f"{reply} d"}))
