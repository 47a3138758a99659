"""A checkpoint's matrices, read one at a time and found by their shapes.

A thief can rename tensors and rewrite the config, so neither is trusted.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from tokenizers import Tokenizer
from torch import Tensor

from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.checkpoints.gguf_files import GgufFile
from tllm.ops.core.checkpoints.tensor_files import FLOAT_TYPES, StoredTensor
from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.models.stored_weights import read_tensor
from tllm.ops.fingerprint.descent.adapters import lora_updates

_NUMBERED = re.compile(r"(.*?(?:^|[._]))(\d+)\.(.*)")
_HEAD = re.compile("head|out")
_RUN, _REPEATS = 32, 0.07  # in a run this long, bfloat16 repeats 2% of its values
NARROWEST = 16  # half of the coordinates are tested, and fewer than eight prove too little


def _decoded(stored: StoredTensor) -> Tensor:
    if stored.dtype in FLOAT_TYPES:
        return read_tensor(stored)
    gguf = import_extra("gguf", "gguf")
    packed = torch.frombuffer(bytearray().join(stored.chunks()), dtype=torch.uint8)
    kind = gguf.GGMLQuantizationType[stored.dtype]
    return torch.from_numpy(gguf.dequantize(packed.view(*stored.shape[:-1], -1).numpy(), kind))


class Layers:
    """The largest numbered stack. `width` is its residual stream's: the commonest side."""

    def __init__(self, files: ModelFiles, name: str) -> None:
        self.files, self.name, self._stored = files, name, files.tensors
        self._updates = lora_updates(files)
        stacks: dict[str, dict[str, int]] = defaultdict(dict)
        for key, tensor in self._stored.items():
            is_number = tensor.dtype in FLOAT_TYPES or isinstance(files, GgufFile)
            is_matrix = len(tensor.shape) in {2, 3} and min(tensor.shape[-2:]) >= NARROWEST
            if is_number and is_matrix and (match := _NUMBERED.fullmatch(key)):
                stacks[match[1]][key] = int(match[2])
        stack = max(stacks.values(), key=self._size, default={})
        sides = Counter(side for key in stack for side in set(self._stored[key].shape[-2:]))
        self.width = max(sides, key=lambda side: (sides[side], -side), default=0)
        self.matrices: dict[int, list[str]] = {}
        for key in sorted(stack, key=lambda key: (stack[key], key)):
            if self.width in self._stored[key].shape[-2:]:
                self.matrices.setdefault(stack[key], []).append(key)

    def _size(self, keys: dict[str, int]) -> int:
        return sum(math.prod(self._stored[key].shape) for key in keys)

    def oblong(self, layer: int) -> list[str]:
        """Only in these is it certain which side faces the residual stream."""
        return [key for key in self.matrices[layer] if len({*self._stored[key].shape[-2:]}) > 1]

    @property
    def testable(self) -> list[int]:
        return [layer for layer in self.matrices if self.oblong(layer)]

    def counterpart(self, layer: int, key: str) -> str | None:
        """This layer's matrix with the name that `key` has in its own."""
        role = _NUMBERED.sub(r"\3", key)
        return next((k for k in self.matrices[layer] if _NUMBERED.sub(r"\3", k) == role), None)

    def dtype(self, key: str) -> torch.dtype:
        exact = key in self._updates or self._stored[key].dtype not in FLOAT_TYPES
        return torch.float32 if exact else getattr(torch, FLOAT_TYPES[self._stored[key].dtype])

    def units(self, key: str) -> Iterator[Tensor]:
        """[units, width]: each unit's weights to or from the stream. A square is read both ways."""
        matrix = _decoded(self._stored[key])
        if key in self._updates:
            matrix = matrix.float() + self._updates[key]()
        if not torch.stack(matrix.aminmax()).isfinite().all():
            raise InputError(f"{self.name}: {key} holds NaN or infinite values.")
        yield from (m.flatten(0, -2) for m in (matrix, matrix.mT) if m.shape[-1] == self.width)

    @cached_property
    def is_compressed(self) -> bool:
        """Whether neighbouring weights repeat, as they do once they are quantised or pruned."""
        corner = next(self.units(self.oblong(self.testable[0])[0]))[:_RUN, :_RUN].float()
        repeats = ((corner.sort(dim).values.diff(dim=dim) == 0).float().mean() for dim in (0, 1))
        return bool(max(repeats) > _REPEATS)

    @cached_property
    def embedding(self) -> StoredTensor | None:
        inside = {key for keys in self.matrices.values() for key in keys}
        tables = {
            key: tensor
            for key, tensor in self._stored.items()
            if key not in inside and tensor.shape[1:] == (self.width,)
        }
        best = max(tables, key=lambda k: (tables[k].shape[0], not _HEAD.search(k)), default=None)
        return tables[best] if best else None

    def embeddings(self, tokens: Sequence[int]) -> Tensor:
        table = self.embedding
        assert table is not None
        size, found = table.size // table.shape[0], torch.empty(len(tokens), self.width)
        for at, token in enumerate(tokens):
            row = replace(table, shape=(1, self.width), start=table.start + token * size, size=size)
            found[at] = _decoded(row)[0]
        return found.nan_to_num(0, 0, 0)

    def vocabulary(self) -> dict[str, int] | None:
        if isinstance(self.files, GgufFile):
            return dict(self.files.tokenizer.get_vocab())
        with suppress(Exception):  # the library raises nothing narrower
            path = self.files.tokenizer_folder / "tokenizer.json"
            return dict(Tokenizer.from_file(str(path)).get_vocab())
        return None
