"""Fold a bundle, at one preference, into a plain checkpoint."""

from typing import Any

import torch

from tllm.ops.align.experts.bundle import Bundle
from tllm.ops.align.experts.mixing import load_mixer
from tllm.ops.align.experts.settings import Mixture
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.loading import load_model, stored_weights, weights_dtype
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import pack
from tllm.ops.core.models.rounding import round_change
from tllm.ops.core.models.saving import StoredValues, save_checkpoint, saved_size
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.text.seed_prompts import TEXT_STARTS
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.mending import Mendable


@torch.no_grad()
def _probe(model: Model) -> torch.Tensor:
    encoder, context = Encoder(model.tokenizer), model.architecture.context
    tree = pack([encoder.plain(text).ids[:context] for text in TEXT_STARTS[:4]])
    return model.logits(final_states(model, tree)).log_softmax(1).cpu()


class Folding(Mendable):
    """Writes a router-free blend, and measures its largest error in log-probability."""

    def __init__(
        self, bundle: Bundle, point: tuple[float, ...], mixture: Mixture, options: RunOptions
    ) -> None:
        self._bundle, self._options, self.source = bundle, options, bundle.base
        self._blends = bundle.description.blends(point, mixture)
        preference = dict(zip(bundle.description.objectives, point, strict=True))
        self.settings = {"mixture": mixture, "preference": preference}
        self.needed_bytes = saved_size(bundle.base, options.dtype)

    def plan(self) -> dict[str, Any]:
        if self._bundle.description.routers:
            warn("Routers depend on the token, so no checkpoint can hold them. They are left out.")
        exact = self._options.replace(dtype="float32")
        return self.settings | {"estimate": to_read([self._bundle.base], exact)}

    def run(self, space: Workspace) -> Checkpoint:
        bundle, blends, options = self._bundle, self._blends, self._options
        base, ((_, blend),) = bundle.base, blends
        mixer = load_mixer(bundle, load_model(base, options.replace(dtype="float32")))
        ((_, speaking),) = mixer.ensemble(blends)
        with speaking():
            self._wanted = _probe(mixer.model)
        weights, dtype = stored_weights(base), getattr(torch, weights_dtype(base, options))

        def folded(name: str) -> torch.Tensor:
            old = weights.read(name).float()
            weight = old.clone()
            for number, share in blend.experts:
                if factors := mixer.experts[number].get(name.removesuffix(".weight")):
                    view = weight.T if base.architecture.transposed else weight
                    view += share * factors.dense
            return round_change(old, weight, dtype)

        changed = StoredValues(base, [f"{layer}.weight" for layer in mixer.layers], folded)
        save_checkpoint(base, changed, space.staged, options.dtype)
        return open_checkpoint(space.staged)

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        found = _probe(load_model(saved, self._options.replace(dtype="float32")))
        error = float((found - self._wanted).abs().max())
        return Findings({"logit_error": error}, details=self.settings)
