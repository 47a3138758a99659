"""A small change must survive being stored in 16 bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel

from support import FACTS, stock, tllm, weights, write_rows
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models import devices, loading
from tllm.ops.core.models.rounding import round_change
from tllm.ops.core.options import RunOptions


def kept(old, wanted, saved):
    pairs = [(wanted[n].float() - old[n].float(), saved[n].float() - old[n].float()) for n in old]
    return float(sum((a * b).sum() for a, b in pairs) / sum((a * a).sum() for a, _ in pairs))


@given(st.sampled_from([torch.bfloat16, torch.float16]), st.floats(-5, -1), st.integers(0, 99))
def test_each_weight_gets_a_neighbour_and_the_change_is_kept(dtype, size, seed):
    seeded = torch.Generator().manual_seed(seed)
    old = torch.randn(400_000, generator=seeded).to(dtype).float()
    new = old + 10**size * torch.randn(400_000, generator=seeded)
    saved = round_change(old, new, dtype)
    below, above = (saved.nextafter(torch.full_like(saved, x)) for x in (-torch.inf, torch.inf))
    assert ((below < new) & (new < above)).all()
    assert kept({0: old}, {0: new}, {0: saved}) == pytest.approx(1, abs=0.12)


def test_a_large_change_is_rounded_to_nearest():
    old, new = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    assert round_change(old, new, torch.bfloat16).equal(new.bfloat16())


@pytest.mark.parametrize("route", ["tuned on", "edited", "folded", "loaded in 16 bits"])
def test_a_small_adapter_is_not_rounded_away(route, tiny, data, tmp_path, monkeypatch):
    base, adapter, out = tiny("llama", dtype=torch.bfloat16), tmp_path / "a", tmp_path / "out"
    sft = ["align", "sft", "--data", data / "both.jsonl", "--steps", 2, "--lora-rank", 4]
    assert tllm(*sft, "--model", base, "--lr", 1e-4, "--adapter", "--out", adapter).status == 0
    old = {n: t for n, t in weights(base).items() if "self_attn" in n}
    wanted = PeftModel.from_pretrained(stock(base), adapter).merge_and_unload().state_dict()
    assert kept(old, wanted, {n: wanted[n].bfloat16() for n in old}) < 0.5
    if route == "tuned on":
        ran = tllm(*sft, "--model", adapter, "--lr", 1e-7, "--out", out)
        assert ran.result["metrics"]["update_kept"] > 0.85
    elif route == "edited":
        facts = write_rows(tmp_path / "f.jsonl", FACTS)
        tllm("edit", "--model", adapter, "--facts", facts, "--steps", 2, "--out", out)
    elif route == "folded":
        tllm(*sft, "--model", base, "--adapter", "--out", tmp_path / "b")
        experts = ["--expert", f"a={adapter}", "--expert", f"b={tmp_path / 'b'}"]
        tllm("align", "experts", *experts, "--out", tmp_path / "bundle")
        flags = ["--model", tmp_path / "bundle", "--preference", "a=1,b=0", "--out", out]
        tllm("align", "experts", "export", *flags)
    else:
        monkeypatch.setattr(devices, "compute_dtype", lambda *_: torch.bfloat16)
        loading.load_model(open_checkpoint(adapter), RunOptions()).net.save_pretrained(out)
    assert {t.dtype for t in weights(out).values()} == {torch.bfloat16}
    assert kept(old, wanted, weights(out)) == pytest.approx(1, abs=0.15)
