import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from support import make_encoder, make_model, rewrite_weights, weights
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.saving import changed_tensors, save_checkpoint
from tllm.ops.core.options import RunOptions


@pytest.mark.parametrize(
    ("family", "old_names"),
    [
        ("gpt2", {"transformer.": ""}),
        ("gpt_neox", {"lm_head.": "embed_out."}),
        ("gpt_neox", {"embed_out.": "lm_head."}),
        ("bert", {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}),
    ],
)
def test_tensors_keep_the_names_that_they_came_with(tmp_path, family, old_names):
    def renamed(name):
        for new, old in old_names.items():
            name = name.replace(new, old)
        return name

    encoder, out = family == "bert", tmp_path / "out"
    folder = (make_encoder if encoder else make_model)(tmp_path / "model", family)
    rewrite_weights(folder, lambda tensors: {renamed(n): t for n, t in tensors.items()})
    source = open_checkpoint(folder, encoders=True)
    model = load_model(source, RunOptions(device="cpu"))
    wanted = {name: torch.randn_like(value) for name, value in model.net.named_parameters()}
    out.mkdir()
    save_checkpoint(source, changed_tensors(model, source, wanted), out)
    assert weights(out).keys() == weights(folder).keys()
    stock = (AutoModelForMaskedLM if encoder else AutoModelForCausalLM).from_pretrained(out)
    torch.testing.assert_close(dict(stock.named_parameters()), wanted, rtol=0, atol=0)
