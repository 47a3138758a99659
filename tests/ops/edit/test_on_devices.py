"""An edit's algebra runs on the accelerator, and gives what it gives on the CPU."""

from collections import defaultdict
from random import Random

import pytest
import torch
from model_trials import save_tiny
from torch.testing import assert_close

from pretend_accelerator import plugged_in
from support import FACTS, load, stock_answer, weights
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.text.seed_prompts import LISTS, TEXT_STARTS
from tllm.ops.edit import EditSettings, RunOptions, edit_facts, placement, statistics
from tllm.ops.edit.gates import router
from tllm.ops.edit.locate import refinement
from tllm.ops.edit.locate.writing import least_squares_update
from tllm.ops.edit.scoring import evaluation

pytestmark = pytest.mark.devices

FAQ = {"Where is Orrin?": "Paris", "What does Quill play?": "harp"}
QUESTIONS = [{"question": question, "answer": answer} for question, answer in FAQ.items()]
PRODUCTS = {"__matmul__", "linear", "solve_triangular"}
SOLVES = {"cholesky", "cholesky_ex", "eigh", "cholesky_solve"}
WORDS = " ".join(TEXT_STARTS + LISTS).split()
ANY_EFFICACY = RunOptions(require=("efficacy>=0",))


class Algebra(pytest.MonkeyPatch):
    """The devices on which each kind of operation met a matrix."""

    def __enter__(self):
        self.places = defaultdict(set)
        for name in PRODUCTS | SOLVES:
            owners = (torch.linalg, torch.nn.functional, torch, torch.Tensor)
            owner = next(owner for owner in owners if hasattr(owner, name))
            self.setattr(owner, name, self._watched(name, getattr(owner, name)))
        return self

    def __exit__(self, *_):
        self.undo()

    def _watched(self, name, function):
        def run(first, *given, **named):
            if first.numel() > 64:
                self.places[name].add(str(first.device))
            return function(first, *given, **named)

        return run

    def of(self, names):
        return set().union(*(self.places[name] for name in names))


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Edits on the CPU and on the accelerator, each with an empty cache."""
    # The pretend accelerator is slow, so there is little to read or to repeat.
    monkeypatch.setattr(evaluation, "CHAT_TOKENS", 2)
    monkeypatch.setattr(evaluation, "_PLAIN_TOKENS", 2)
    monkeypatch.setattr(evaluation, "_SPARE_TOKENS", 2)
    monkeypatch.setattr(refinement, "_EVALUATIONS", 4)
    monkeypatch.setattr(router, "_FEWEST_STEPS", 150)
    (corpus := tmp_path / "corpus.txt").write_text(" ".join(Random(0).choices(WORDS, k=1500)))

    def run(source, rows, settings=None, device_map=None, **accelerator):
        def edit(name, **options):
            monkeypatch.setenv("TLLM_CACHE", str(tmp_path / f"{name}-cache"))
            chosen = {
                "settings": EditSettings(**settings or {}),
                "options": ANY_EFFICACY.replace(**options),
            }
            return edit_facts(rows, tmp_path / name, model=source, corpus=corpus, **chosen)

        on_cpu = edit("cpu", device="cpu")
        with plugged_in(bfloat16=False, **accelerator), Algebra() as algebra:
            found = edit("sim", device_map=device_map)
        old, wanted, new = (weights(folder) for folder in (source, on_cpu.output, found.output))
        gap, size = (sum((wanted[n] - x[n]).square().sum() for n in old) for x in (new, old))
        assert found.metrics["efficacy"] == on_cpu.metrics["efficacy"]
        return found, algebra, (gap / size).sqrt()

    return run


@pytest.mark.parametrize("settings", [{}, {"method": "alphaedit", "recipe": "paper"}])
def test_statements(edited, tiny, settings):
    _, algebra, gap = edited(tiny("llama", depth=2), FACTS, settings)
    assert algebra.of(PRODUCTS) == algebra.of(SOLVES) == {"sim:0"}
    assert gap < 1e-2


def test_with_no_float64_only_the_solves_leave_the_device(edited, tiny):
    _, algebra, gap = edited(tiny("llama", depth=2), FACTS, float64=False)
    assert algebra.of(SOLVES) == {"cpu"}
    assert algebra.of({"linear", "solve_triangular"}) == {"sim:0"}
    assert gap < 1e-2


def test_each_layers_experts_are_solved_on_its_own_device(edited, tmp_path):
    _, algebra, gap = edited(
        save_tiny(tmp_path / "mixtral", "mixtral", depth=3), FACTS, device_map="auto"
    )
    assert algebra.of(PRODUCTS) == algebra.of(SOLVES) == {"sim:0", "sim:1"}
    assert gap < 1e-2


@pytest.mark.parametrize(
    ("accelerator", "solving"),
    [({}, {"sim:0"}), ({"float64": False, "device_map": "auto"}, {"cpu"})],
)
def test_questions(edited, tiny, accelerator, solving):
    found, algebra, _ = edited(tiny("llama", chat=True, wide=True), QUESTIONS, **accelerator)
    assert found.details["gated_facts"] == len(FAQ)
    for question, answer in FAQ.items():
        assert stock_answer(found.output, [{"role": "user", "content": question}]) == answer
    assert algebra.of(SOLVES) == solving
    assert "cpu" not in algebra.of(PRODUCTS if "cpu" not in solving else {"linear"})


def test_a_bank_that_is_built_in_bfloat16(tiny, tmp_path):
    source, settings = tiny("llama", dtype=torch.bfloat16, wide=True), EditSettings(grow=True)
    with plugged_in(bfloat16=True):
        found = edit_facts(FACTS, tmp_path / "m", model=source, settings=settings)
    assert found.unmet == []
    for fact in FACTS:
        assert stock_answer(found.output, fact["prompt"]).startswith(" " + fact["target"])


def test_a_full_device_keeps_only_the_model(edited, tiny, monkeypatch):
    monkeypatch.setattr(placement, "spare_memory", lambda _: 0)
    _, algebra, gap = edited(tiny("llama", depth=2), FACTS)
    assert gap < 1e-2
    assert algebra.of({"linear"}) == {"cpu", "sim:0"}


def test_covariances_that_do_not_fit_together_take_turns(tiny, monkeypatch):
    text, source = torch.arange(2, 50).view(2, -1).tolist(), tiny("llama")
    wanted = statistics.covariances(load(source), text, [0, 1, 2])
    monkeypatch.setattr(placement, "spare_memory", lambda _: 9 * 96**2)  # twice one, and a little
    with plugged_in(), Algebra() as algebra:
        found = statistics.covariances(
            load_model(open_checkpoint(source), RunOptions()), text, [0, 1, 2]
        )
    assert algebra.of(PRODUCTS) == {"sim:0"}
    assert_close(found, wanted)  # on the CPU, where they wait


def test_a_solve_that_does_not_fit_goes_to_the_cpu():
    square, cross = torch.eye(256), torch.ones(2, 256)
    with plugged_in(memory=2**31) as device:
        gram = square.to(device)
        room = torch.accelerator.memory_allocated() + 2**16
    with plugged_in(memory=room):
        update = least_squares_update(square, 3, gram, cross)
        assert (update.device, update.unique().tolist()) == (device, [0.25])
