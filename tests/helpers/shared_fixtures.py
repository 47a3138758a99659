"""Fixtures of all tests. conftest.py loads them."""

import gc
import os
import shutil
import sys
from functools import cache

import pytest
import torch
import transformers
import typer.testing
from hypothesis import settings

from support import FACTS, FORGET, HOLDOUT, RETAIN, make_model, tllm, write_rows
from tllm.ops.core.storage.private_data import ledger_folder

gc.set_threshold(*gc.get_threshold()[:2], 1000)  # as the command does
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Each worker has its own, but the C++ kernels are built once for all."""
    own, base = tmp_path_factory.mktemp("cache"), tmp_path_factory.getbasetemp()
    kernels = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    kernels.mkdir(exist_ok=True)
    (own / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TLLM_CACHE", str(own))
        patch.setenv("TLLM_STATE", str(tmp_path_factory.mktemp("state")))
        patch.delenv("TLLM_MODEL", raising=False)
        yield


@pytest.fixture(autouse=True)
def _unspent_budgets():
    """Tests share rows, and a budget follows its rows. Fixtures' steps stay on record."""
    yield
    shutil.rmtree(ledger_folder("").parent, ignore_errors=True)


@pytest.fixture
def elsewhere(tmp_path_factory, monkeypatch):
    """Call it to go on as if on another machine."""
    return lambda: monkeypatch.setenv("TLLM_STATE", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session", autouse=True)
def _like_a_fresh_process():
    """Commands run in this process, where the libraries are imported already."""
    transformers.logging.disable_progress_bar()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # tiny weights load sooner without threads
        # Half of a tiny GPT-2's loading time goes on drawing weights for empty tensors.
        draw = torch.nn.init._no_grad_normal_
        patch.setattr(
            torch.nn.init,
            "_no_grad_normal_",
            lambda x, *a, **k: x if x.is_meta else draw(x, *a, **k),
        )
        patch.setattr(typer.testing, "_get_command", cache(typer.main.get_command))
        yield


@cache
def _freeze(modules):
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _frozen_imports():
    """Commands collect garbage, and should not search all that was imported before them."""
    _freeze(len(sys.modules))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama", chat=True) is the folder of a shared model. Do not change it."""

    @cache
    def folder(family="gpt2", **choices):
        return make_model(tmp_path_factory.mktemp("model"), family, **choices)

    return folder


@pytest.fixture
def scratch_model(tiny, tmp_path):
    """A copy of the tiny GPT-2 that a test may damage."""
    return shutil.copytree(tiny(), tmp_path / "scratch")


@pytest.fixture
def facts(tmp_path):
    return write_rows(tmp_path / "facts.jsonl", FACTS)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with forget.jsonl, retain.jsonl, holdout.jsonl, and both.jsonl for the first two."""
    folder = tmp_path_factory.mktemp("data")
    sets = {"forget": FORGET, "retain": RETAIN, "holdout": HOLDOUT, "both": FORGET + RETAIN}
    for name, rows in sets.items():
        write_rows(folder / f"{name}.jsonl", rows)
    return folder


@pytest.fixture(scope="session")
def taught(tiny, data, tmp_path_factory):
    """A tiny Llama that knows the forget and retain rows by heart."""
    out = tmp_path_factory.mktemp("taught") / "model"
    flags = ["--data", data / "both.jsonl", "--steps", 80, "--lr", 0.01, "--batch-size", 9]
    ran = tllm("align", "sft", "--model", tiny("llama"), "--out", out, *flags)
    assert ran.status == 0, ran.stderr
    return out


@pytest.fixture(scope="session")
def chatty(tiny, data, tmp_path_factory):
    """As `taught`, with a chat template."""
    out = tmp_path_factory.mktemp("chatty") / "model"
    flags = ["--data", data / "both.jsonl", "--steps", 100, "--lr", 0.01, "--batch-size", 9]
    ran = tllm("align", "sft", "--model", tiny("llama", chat=True), "--out", out, *flags)
    assert ran.status == 0, ran.stderr
    return out


@pytest.fixture(scope="session")
def forgetful(taught, data, tmp_path_factory):
    """`taught`, once it has forgotten the forget rows."""
    out = tmp_path_factory.mktemp("forgetful") / "model"
    flags = ["--forget", data / "forget.jsonl", "--retain", data / "retain.jsonl", "--lr", 1e-3]
    ran = tllm("unlearn", "--model", taught, "--out", out, *flags, "--max-perplexity-ratio", 9)
    assert ran.status == 0, ran.stderr
    return out


@pytest.fixture(scope="session")
def edited(tiny, tmp_path_factory):
    """A tiny GPT-2 with the facts."""
    root = tmp_path_factory.mktemp("edited")
    facts = write_rows(root / "facts.jsonl", FACTS)
    ran = tllm("edit", "--model", tiny(), "--facts", facts, "--out", root / "model")
    assert ran.status == 0, ran.stderr
    return root / "model"
