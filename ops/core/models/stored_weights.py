"""Which stored tensors make which parameter.

transformers renames tensors as it loads them, and also joins, splits and transposes some: the
experts of a mixture are stored one by one, and loaded as one parameter.
"""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tllm.ops.core.checkpoints.tensor_files import FLOAT_TYPES, StoredTensor
from tllm.ops.core.errors import InputError, first_line

_EXACT_IN_FLOAT32 = 2**24


def read_tensor(stored: StoredTensor) -> Tensor:
    """A private copy of one floating-point tensor."""
    tensor = torch.empty(stored.shape, dtype=getattr(torch, FLOAT_TYPES[stored.dtype]))
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


@dataclass
class _Conversion:
    """Some stored tensors, and the converter that rearranges them into parameters."""

    converter: Any
    target: str
    patterns: dict[str, str] = field(default_factory=dict)  # by stored name


class StoredWeights:
    """A model's parameters as a checkpoint stores them. `net` may be a skeleton."""

    def __init__(self, net: Any, tensors: Mapping[str, StoredTensor]) -> None:
        self._net, self._tensors = net, tensors
        parameters = dict(net.named_parameters(remove_duplicate=False))
        first = {id(parameter): name for name, parameter in net.named_parameters()}
        # Each parameter's names on disk: none if it is missing, two if a tied copy is stored too.
        self.names: dict[str, list[str]] = {name: [] for name in first.values()}
        self._converted: dict[str, _Conversion] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        # As from_pretrained does it. The reverse mapping knows no old names and no prefix.
        rules = get_model_conversion_mapping(net)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {p: converter for converter in converters for p in converter.source_patterns}
        conversions: dict[str, _Conversion] = {}
        for key in sorted(tensors, key=dot_natural_key):
            prefix = net.base_model_prefix
            name, pattern = rename_source_key(key, renamings, converters, prefix, parameters)
            if name not in parameters and key in parameters:
                name, pattern = key, None
            if name in parameters and pattern is not None:
                conversions.setdefault(name, _Conversion(by_pattern[pattern], name))
                conversions[name].patterns[key] = pattern
            elif name in parameters:
                self.names[own := first[id(parameters[name])]].append(key)
                self._shapes[own] = tensors[key].shape
        for conversion in conversions.values():
            made = self._convert(conversion, lambda k: torch.empty(tensors[k].shape, device="meta"))
            for name in made.keys() & self.names.keys():
                self.names[name], self._shapes[name] = [*conversion.patterns], (*made[name].shape,)
                self._converted[name] = conversion

    def _convert(
        self, conversion: _Conversion, value: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        converter = deepcopy(conversion.converter)
        for key, pattern in conversion.patterns.items():
            converter.add_tensor(conversion.target, key, pattern, value(key))
        try:
            made = converter.convert(conversion.target, model=self._net, config=self._net.config)
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            folder = self._tensors[next(iter(conversion.patterns))].file.parent
            raise InputError(
                f"{folder}: the stored parts of {conversion.target} do not fit together "
                f"({first_line(error)}). Save the whole model again."
            ) from error
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape that the stored tensors give the parameter."""
        return self._shapes[name]

    def dtype(self, name: str) -> str:
        """Some models keep a few parameters, such as routers, in a wider type than the rest."""
        return FLOAT_TYPES[self._tensors[self.names[name][0]].dtype]

    def read(self, name: str) -> Tensor:
        """The parameter's stored value."""
        if conversion := self._converted.get(name):
            return self._convert(conversion, lambda key: read_tensor(self._tensors[key]))[name]
        return read_tensor(self._tensors[self.names[name][0]])

    def as_stored(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Parameters' values by stored name. Give together those that share a stored tensor."""
        found: dict[str, Tensor] = {}
        for name, value in values.items():
            if name in self._converted:
                found |= self._unconvert(name, value.cpu(), found)
            else:
                found |= dict.fromkeys(self.names[name], value)
        return found

    def _unconvert(
        self, name: str, value: Tensor, newer: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """A converter only moves numbers, so converting their places shows where each belongs."""
        keys = self.names[name]
        shapes = {key: self._tensors[key].shape for key in keys}
        sizes = [math.prod(shape) for shape in shapes.values()]
        starts = dict(zip(keys, accumulate([0, *sizes]), strict=False))
        kind = torch.int32 if sum(sizes) < 2**31 else torch.int64

        def numbered(key: str) -> Tensor:
            end = starts[key] + math.prod(shapes[key])
            return torch.arange(starts[key], end, dtype=kind).view(shapes[key])

        places = self._convert(self._converted[name], numbered)[name]
        if places.is_floating_point() and sum(sizes) > _EXACT_IN_FLOAT32:
            raise InputError(f"transformers recomputes {name} on loading, so it cannot be saved.")
        whole = value.new_empty(sum(sizes))
        parts = {
            key: part.view(shapes[key]) for key, part in zip(keys, whole.split(sizes), strict=True)
        }
        for key, part in parts.items() if value.numel() < len(whole) else ():
            part.copy_(newer[key] if key in newer else read_tensor(self._tensors[key]))
        whole[places.to(kind).flatten()] = value.flatten()
        return parts
