"""Fold a bundle, at one preference, into a plain checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from tllm.ops.align.experts.bundle import Blends, Bundle
from tllm.ops.align.experts.mixing import load_mixer
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.loading import load_model, read_tensor, stored_names, weights_dtype
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import pack
from tllm.ops.core.models.rounding import round_change
from tllm.ops.core.models.saving import save_checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.seed_prompts import TEXT_STARTS
from tllm.ops.core.text.tokens import Encoder


@torch.no_grad()
def _probe(model: Model) -> torch.Tensor:
    encoder, context = Encoder(model.tokenizer), model.architecture.context
    tree = pack([encoder.plain(text).ids[:context] for text in TEXT_STARTS[:4]])
    return model.logits(final_states(model, tree)).log_softmax(1).cpu()


def fold(bundle: Bundle, blends: Blends, folder: Path, options: RunOptions) -> float:
    """Write a router-free blend. Gives the saved model's largest error in log-probability."""
    base, ((_, blend),) = bundle.base, blends
    mixer = load_mixer(bundle, load_model(base, replace(options, dtype="float32")))
    ((_, speaking),) = mixer.ensemble(blends)
    with speaking():
        wanted = _probe(mixer.model)
    names, changed = stored_names(mixer.model.net, base.tensors), {}
    for layer in mixer.layers:
        (stored,) = names[f"{layer}.weight"]
        old = read_tensor(base.tensors[stored]).float()
        weight = old.clone()
        for number, share in blend.experts:
            if factors := mixer.experts[number].get(layer):
                view = weight.T if base.architecture.family.transposed else weight
                view += share * factors.dense
        changed[stored] = round_change(old, weight, getattr(torch, weights_dtype(base, options)))
    del mixer, speaking
    save_checkpoint(base, changed, folder, options.dtype)
    saved = load_model(open_checkpoint(folder), replace(options, dtype="float32"))
    return float((_probe(saved) - wanted).abs().max())
