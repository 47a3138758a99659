"""Fold profiles into the biases of MLP outputs, and check the saved result against the hook."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.forward import steered
from tllm.ops.core.models.loading import check_loadable, load_model, skeleton, stored_weights
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.saving import changed_tensors, round_adapter, save_checkpoint, saved_size
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.text.ordinary import EXCHANGES, UNSEEN
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.mending import Mendable
from tllm.ops.core.uncertainty import mean_of, uncertainty, values
from tllm.ops.steer.claims import topic_claim, topic_losses, topic_words
from tllm.ops.steer.harm import losses, ordinary_examples
from tllm.ops.steer.pairs import Pair, PairFormatter
from tllm.ops.steer.profiles import Profile, by_layer

_TOLERANCE = 1e-4
_ROUNDING = 1e-5  # of the largest logit: what float32 sums in another order can differ by
_CHECKED_TEXTS = 4
_KEPT_NATS = 0.2


class Baking(Mendable):
    source: Checkpoint

    def __init__(
        self,
        source: Checkpoint,
        profiles: Sequence[Profile],
        ordinary: Sequence[Sample] | None,
        options: RunOptions,
    ) -> None:
        self._given = ordinary
        self.source, self._options, self._chat = source, options, profiles[0].chat
        self.needed_bytes = saved_size(source, options.dtype)
        self._directions = [direction for profile in profiles for direction in profile.directions]
        self._held_out = [Pair(*pair) for d in self._directions for pair in d.held_out()]

    def plan(self) -> dict[str, Any]:
        check_loadable(self.source, self._options)
        topics = [
            {"layer": d.topic.layer, "strength": d.topic.strength * d.scale}
            for d in self._directions
        ]
        self.settings = {"topics": topics, "config": _config_change(self.source, self._options)}
        needed = to_read([self.source], self._options.replace(dtype="float32"))
        return {"model": str(self.source.folder), "plan": self.settings, "estimate": needed}

    def run(self, space: Workspace) -> Checkpoint:
        source, dtype, config = self.source, self._options.dtype, self.settings["config"]
        shifts = {layer: torch.tensor(shift) for layer, shift in by_layer(self._directions).items()}
        model = load_model(source, self._options.replace(dtype="float32"))
        round_adapter(model, source, dtype)
        context = model.architecture.context
        formatter = PairFormatter(Encoder(model.tokenizer), context, self._chat)
        answers = (answer for _, answer in EXCHANGES[:_CHECKED_TEXTS])
        self._texts = [formatter.said(answer).tokens[:context] for answer in answers]
        self._before = topic_losses(model, self._held_out, self._chat)
        self._ordinary = ordinary_examples(self._given, UNSEEN, formatter)
        self._ordinary_before = losses(model, self._ordinary)
        with steered(model, shifts):
            hooked = _logits(model, self._texts)
        changed = changed_tensors(model, source, {})  # an adapter's
        biases = _biases(model, source, shifts, add_missing=bool(config))
        save_checkpoint(source, changed, space.staged, dtype, unrounded=biases, config=config)
        del model, changed
        saved = open_checkpoint(space.staged)
        self._error = float((_logits(self._reloaded(saved), self._texts) - hooked).abs().max())
        if not self._error <= max(_TOLERANCE, _ROUNDING * float(hooked.abs().max())):
            raise RunError(
                f"Baked logits differ from the hook's by {self._error:.2g}; nothing was saved."
            )
        return saved

    def _reloaded(self, saved: Checkpoint) -> Model:
        return load_model(saved, self._options.replace(dtype="float32", base=None))

    @property
    def lessons(self) -> Lessons:
        """A topic's texts become less likely, or with a negative strength more so."""
        away, towards = (
            [
                Sample("", text=text)
                for direction in self._directions
                if sign * direction.topic.strength * direction.scale > 0
                for text, _ in direction.held_out()
            ]
            for sign in (1, -1)
        )
        return Lessons(towards, away)

    def own_drills(self, saved: Model) -> list[Drill]:
        aim: Literal["floor", "ceiling"] = "floor" if self.lessons.taught else "ceiling"
        return [Drill(aim, topic_words(saved, self._held_out, self._chat), "row", slack=_KEPT_NATS)]

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        model = self._reloaded(saved)
        costs = {
            kind: mean_of(
                [new - old for old, new in zip(self._ordinary_before[kind], now, strict=True)]
            )
            for kind, now in losses(model, self._ordinary).items()
        }
        worst = {"loss_rise": max(costs.values(), key=lambda c: c.value)} if costs else {}
        metrics = {"logit_error": self._error} | values(worst)
        details = {"plan": self.settings, "loss_rise_by_kind": values(costs)}
        if not self._held_out:
            return Findings(metrics, details=details | uncertainty(worst))
        after = topic_losses(model, self._held_out, self._chat)
        rise = mean_of([new - old for old, new in zip(self._before, after, strict=True)])
        claim, private = topic_claim(after, rise.value, self._held_out, self._chat)
        metrics |= {"avoidance": rise.value}
        details |= uncertainty(worst | {"avoidance": rise})
        return Findings(metrics, [claim], details, private=private)


def _config_change(source: Checkpoint, options: RunOptions) -> dict[str, Any]:
    """What config.json needs for the biases to be loaded. Refuses where baking is not exact."""
    shape, instead = source.architecture, "Use `tllm generate --profile`, or `tllm steer export`."
    if options.dtype not in {"auto", "float32", source.dtype}:
        raise InputError(f"Rounding to --dtype {options.dtype} would change the logits. Drop it.")
    kind, net = shape.model_type, skeleton(source)
    if not shape.additive:
        raise InputError(
            f"This {kind} model has a norm after its MLP, or a scale, so no bias there equals a "
            f"shift of the block's output. {instead}"
        )
    if all(projection and projection.kind == "mlp" for projection in shape.projections):
        if net.get_submodule(shape.mlp_output(0)).bias is not None:
            return {}
        if hasattr(type(net.config), "mlp_bias") and "text_config" not in source.config:
            return {"mlp_bias": True}
    raise InputError(f"This {kind} model has no MLP bias to hold the shift. {instead}")


def _biases(
    model: Model, source: Checkpoint, shifts: dict[int, Tensor], *, add_missing: bool
) -> dict[str, Tensor]:
    """By stored name. The config's switch gives a bias to every projection of every MLP."""
    shape, names = model.architecture, stored_weights(source).names
    found = {}
    for layer in range(shape.depth):
        output = shape.mlp_output(layer)
        mlp = output.rpartition(".")[0]
        for name, module in model.net.get_submodule(mlp).named_modules(prefix=mlp):
            shift = shifts.get(layer) if name == output else None
            if shift is not None or (add_missing and isinstance(module, nn.Linear)):
                bias = torch.zeros(len(module.weight)) if module.bias is None else module.bias.cpu()
                stored = names[f"{name}.weight"][0].removesuffix("weight") + "bias"
                found[stored] = bias if shift is None else bias + shift
    return found


@torch.no_grad()
def _logits(model: Model, texts: Sequence[list[int]]) -> Tensor:
    """From transformers' own forward pass."""
    inputs = (torch.tensor([tokens], device=model.device) for tokens in texts)
    return torch.cat([model.net(ids, use_cache=False).logits[0].float().cpu() for ids in inputs])
