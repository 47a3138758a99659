"""Make a model deeper with blocks that change nothing, and that an edit can then fill."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from tllm.ops.core.checkpoints.depth import restacked
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.checkpoints.structure import build_skeleton, read_architecture, text_config
from tllm.ops.core.checkpoints.tensor_files import StoredTensor
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.models.loading import load_model, skeleton, stored_weights
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.probing import agree, holds, probe_sequences, stock_states
from tllm.ops.core.models.saving import (
    StoredValues,
    changed_parameters,
    round_adapter,
    save_checkpoint,
)
from tllm.ops.core.models.stored_weights import StoredWeights
from tllm.ops.core.options import RunOptions

# What a module may know of its place and of the depth. A short pass shows whether that matters.
_PLACE = ("layer", "idx", "index", "block", "drop")


class Insertion:
    """New blocks for a checkpoint. Making one reads no weights, and refuses what cannot work.

    A new block's matrices and biases are zero, and its norms have a gain of one.
    """

    def __init__(self, source: Checkpoint, after: Sequence[int]) -> None:
        """One block follows each of the layers `after`. Blocks at one place keep that order."""
        self._source, shape = source, source.architecture
        places = sorted(
            [(layer, -1) for layer in range(shape.depth)] + list(zip(after, count())),
        )
        numbers = {place: number for number, place in enumerate(places)}
        self.kept = [numbers[layer, -1] for layer in range(shape.depth)]  # the old layers' numbers
        self.added = [numbers[place] for place in zip(after, count())]
        self._origins = [layer if new < 0 else self._model_for(layer) for layer, new in places]
        self.config = restacked(source.config, shape.depth, self._origins)
        self.skeleton = self._checked_skeleton()
        self.architecture = read_architecture(self.skeleton, str(source.folder))
        self.tensors = self._renumbered()  # each points at the bytes that it is, or is shaped like
        blocks = (self.skeleton.get_submodule(self.architecture.blocks[n]) for n in self.added)
        self.parameters = sum(p.numel() for block in blocks for p in block.parameters())

    def _model_for(self, layer: int) -> int:
        """The nearest layer with a dense MLP, whose kind and shapes a new block takes."""
        projections = self._source.architecture.projections
        dense = [n for n, found in enumerate(projections) if found and found.kind == "mlp"]
        return min(dense, key=lambda n: abs(n - layer), default=layer)

    def _refusal(self, cause: str) -> InputError:
        source = self._source
        return InputError(
            f"{source.folder}: blocks cannot be added to this {source.architecture.model_type} "
            f"model, since {cause}. Leave out --grow."
        )

    def _checked_skeleton(self) -> Any:
        shape, old = self._source.architecture, skeleton(self._source)
        stack = shape.blocks[0].rpartition(".")[0]
        if len(old.get_submodule(stack)) != shape.depth:
            raise self._refusal("some of its layers read only images")
        with TemporaryDirectory() as folder:
            (file := Path(folder) / "config.json").write_text(json.dumps(self.config), "utf-8")
            try:
                new = build_skeleton(file, str(self._source.folder))
            except InputError as error:
                cause = first_line(error.__cause__ or error)
                raise self._refusal(f"transformers rejects a deeper config ({cause})") from error
        if len(new.get_submodule(stack)) != len(self._origins):
            raise self._refusal("its config does not give the depth as a number of layers")
        if _outside(new, stack) != _outside(old, stack):
            raise self._refusal("it has weights for each layer outside the layers")
        inside = [id(p) for block in old.get_submodule(stack) for p in block.parameters()]
        if len(set(inside)) < len(inside):
            raise self._refusal("its layers share weights")
        before, now = (text_config(net).to_dict() for net in (old, new))
        wanted = restacked(before, shape.depth, self._origins)
        for key, value in before.items():
            if isinstance(value, list) and wanted[key] != value and now[key] != wanted[key]:
                raise self._refusal(f"its {key} follow from the layers' numbers")
        if before.get("num_kv_shared_layers"):
            raise self._refusal("its layers share keys and values")
        images = self.config.get("vision_config") or {}
        if min(self.added) < len(images.get("deepstack_visual_indexes", ())):
            raise self._refusal("it adds image features to its first layers by number")
        for layer, origin in enumerate(self._origins):
            was, found = (
                _outline(net.get_submodule(f"{stack}.{n}"))
                for net, n in ((old, origin), (new, layer))
            )
            if odd := sorted(key for key in was | found if was.get(key) != found.get(key)):
                raise self._refusal(f"a layer's {odd[0]} depends on its number or on the depth")
        return new

    def _renumbered(self) -> dict[str, StoredTensor]:
        source, depth = self._source, len(self.kept)
        last, names = source.architecture.blocks[-1], stored_weights(source).names
        stored = next(found[0] for name, found in names.items() if name.startswith(f"{last}."))
        stack, dot, _ = f".{stored}".partition(f".{depth - 1}.")
        if not dot:
            raise self._refusal("its stored tensors are not named by layer")
        tensors, prefix = {}, f"{stack}."[1:]
        for name, tensor in source.tensors.items():
            # GPT-2's stored masks: transformers ignores them, and llama.cpp's converter fails.
            if name.endswith((".attn.bias", ".attn.masked_bias")) and len(tensor.shape) != 1:
                continue
            number, _, rest = name.removeprefix(prefix).partition(".")
            if not (name.startswith(prefix) and number.isdecimal()):
                tensors[name] = tensor
                continue
            layers = [n for n, origin in enumerate(self._origins) if origin == int(number)]
            # Some files go on past the last layer, with heads that predict further tokens.
            for layer in layers or [int(number) + len(self.added)]:
                tensors[f"{prefix}{layer}.{rest}"] = tensor
        return tensors

    def load(self, folder: Path, options: RunOptions) -> tuple[Checkpoint, Model]:
        """Write the deeper checkpoint in `folder`, load it, and check it against the source.

        A patch or an adapter is merged into it.
        """
        source, model = self._source, load_model(self._source, options)
        dtype = "float32" if source.adapter and options.dtype == "float32" else "auto"
        round_adapter(model, source, dtype)
        probes = probe_sequences(model)[:1]
        expected = stock_states(model, probes)
        self._save(changed_parameters(model, source, {}), folder, dtype)
        del model
        gc.collect()  # one model in memory at a time
        grown = replace(
            open_checkpoint(folder), lineage=source.lineage, lineage_folder=source.lineage_folder
        )
        model = load_model(grown, options)
        if not _pass_through(model, self.added, probes):
            raise self._refusal("its blocks normalise or scale the residual stream itself")
        if not agree(stock_states(model, probes), expected, torch.float32):
            raise self._refusal("what a layer computes depends on its number or on the depth")
        return grown, model

    def _save(self, merged: Mapping[str, Tensor], folder: Path, dtype: str) -> None:
        """`merged` has the source's parameters that differ from its files'."""
        old, new = self._source.architecture.blocks, self.architecture.blocks
        moved = {f"{old[layer]}.": f"{new[number]}." for layer, number in enumerate(self.kept)}

        def renamed(name: str) -> str:
            block = next((block for block in moved if name.startswith(block)), None)
            return moved[block] + name.removeprefix(block) if block else name

        values = {renamed(name): value for name, value in merged.items()}
        for layer in self.added:
            values |= empty_values(self.skeleton.get_submodule(new[layer]), new[layer])
        weights = StoredWeights(self.skeleton, self.tensors)
        changed = StoredValues(weights, values, values.__getitem__)
        folder.mkdir(parents=True, exist_ok=True)
        save_checkpoint(
            self._source, changed, folder, dtype, config=self.config, renumbered=self.tensors
        )


def _pass_through(model: Model, layers: Sequence[int], probes: Sequence[Sequence[int]]) -> bool:
    """Whether each of these blocks gives back exactly what it is given."""
    same = []

    def compare(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given = args[0] if args else kwargs["hidden_states"]
        found = output if isinstance(output, Tensor) else output[0]
        same.append(found.equal(given.to(found)))

    with ExitStack() as stack:
        for block in map(model.block, layers):
            stack.enter_context(block.register_forward_hook(compare, with_kwargs=True))
        stock_states(model, probes)
    return all(same)


def _outside(net: Any, stack: str) -> dict[str, torch.Size]:
    found = net.state_dict().items()
    return {name: tensor.shape for name, tensor in found if not name.startswith(f"{stack}.")}


def _outline(block: nn.Module) -> dict[str, object]:
    """A block's parts, shapes and plain settings, by name."""
    found: dict[str, object] = {name: tensor.shape for name, tensor in block.state_dict().items()}
    for name, module in block.named_modules():
        found[name or "kind"] = type(module)
        for key, value in vars(module).items():
            counts = type(value) in {int, float} and any(word in key for word in _PLACE)
            if isinstance(value, int | float | str | None) and not counts:
                found[f"{name}.{key}".lstrip(".")] = value
    return found


def empty_values(block: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The values of a new block's parameters. They take no memory."""
    for name, module in block.named_modules(prefix=prefix):
        for own, parameter in module.named_parameters(recurse=False):
            is_gain = own == "weight" and "Norm" in type(module).__name__
            value = _plain_gain(module) if is_gain else 0.0
            yield f"{name}.{own}", torch.tensor(value).expand(parameter.shape)


def _plain_gain(norm: nn.Module) -> float:
    """The weight that gives a gain of one: zero in a norm that adds one to it, as Gemma's does."""
    trial = deepcopy(norm).to_empty(device="cpu").float().requires_grad_(False)
    for parameter in trial.parameters():
        parameter.zero_()
    state = torch.arange(1.0, 1 + trial.get_parameter("weight").numel())[None, None]
    return 0.0 if holds(lambda: bool(trial(state).any())) else 1.0
