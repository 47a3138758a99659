"""Run a model as llama.cpp would after quantising it, with no second copy of its weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, TypeGuard

import torch
from torch import Tensor, nn

from tllm.ops.core.models.matmul import linear
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, batches
from tllm.ops.core.models.tree_attention import swapped
from tllm.ops.edit.quantized import formats
from tllm.ops.edit.quantized.formats import BLOCK, SUPERBLOCK, Format, Grid

MixtureName = Literal["exact", "q4_0", "q4_k_m"]
MIXTURES: tuple[MixtureName, ...] = ("q4_0", "exact", "q4_k_m")  # that gates are fitted in
_VALUES = ("v_proj", "qkv_proj")


class _RoundedProduct(torch.autograd.Function):
    """Rounds the weight again for the backward pass, which would otherwise keep every copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, module: nn.Linear, grid: Grid) -> Tensor:
        context.module, context.grid = module, grid
        # llama.cpp multiplies in integers, so it rounds the input too.
        return linear(formats.q8_0(x.float())(x), grid(module.weight), module.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.grid(context.module.weight).T), None, None


class Mixture:
    """A choice of format for each matrix. The head, which gets 6 bits or more, stays exact."""

    def __init__(self, model: Model, name: MixtureName) -> None:
        self._model, self.name = model, name
        self._grids: dict[int, dict[nn.Module, Grid]] = {}  # by layer, from their first use

    def forget(self, layer: int) -> None:
        """Call this once the layer's weights have changed."""
        self._grids.pop(layer, None)

    def _format(self, columns: int, *, favoured: bool) -> Format:
        has_superblocks = columns % SUPERBLOCK == 0
        if favoured:
            return formats.q6_k if has_superblocks else formats.q8_0
        if self.name == "q4_0":
            return formats.q4_0
        return formats.q4_k if has_superblocks else formats.q5_0

    def _favours(self, layer: int) -> bool:
        """Q4_K_M spends more on the first and last eighth of the layers, and on every third."""
        depth = self._model.architecture.depth
        inner = depth // 8 <= layer < 7 * depth // 8
        return self.name == "q4_k_m" and (not inner or (layer - depth // 8) % 3 == 2)

    def _grid(self, layer: int, name: str, module: nn.Linear) -> Grid:
        grids = self._grids.setdefault(layer, {})
        if module not in grids:
            matters = name.endswith(_VALUES) or module is self._model.projection(layer)
            chosen = self._format(module.in_features, favoured=matters and self._favours(layer))
            grids[module] = chosen(module.weight.float())
        return grids[module]

    def _rounds(self, module: nn.Module) -> TypeGuard[nn.Linear]:
        """Rows that do not divide into blocks stay as they are, as in llama.cpp."""
        is_plain = self.name != "exact" and type(module) is nn.Linear
        return is_plain and module.get_parameter("weight").shape[1] % BLOCK == 0

    def matrix(self, layer: int) -> Tensor:
        """The layer's output matrix [d, m], as stored."""
        module, matrix = self._model.projection(layer), self._model.matrix(layer)
        return self._grid(layer, "", module)(matrix) if self._rounds(module) else matrix

    def _product(self, layer: int, name: str, module: nn.Linear, x: Tensor) -> Tensor:
        grid = self._grid(layer, name, module)
        product: Tensor = _RoundedProduct.apply(x, module, grid)  # type: ignore[no-untyped-call]
        return product

    def _embedded(self, table: nn.Module, _: Any, rows: Tensor) -> Tensor:
        tied = table.weight is self._model.net.get_output_embeddings().weight
        return self._format(rows.shape[-1], favoured=tied)(rows.float())(rows)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            table = self._model.net.get_input_embeddings()
            if self.name != "exact" and table.weight.shape[1] % BLOCK == 0:
                stack.enter_context(table.register_forward_hook(self._embedded))
            for layer, block in enumerate(self._model.blocks):
                for name, module in block.named_modules():
                    if self._rounds(module):
                        product = partial(self._product, layer, name, module)
                        stack.enter_context(swapped(module, "forward", product))
            yield


def mixed_batches(
    sequences: Sequence[Tokens], mixtures: Sequence[Mixture], budget: int
) -> list[list[int]]:
    """As `batches`, given each sequence's mixture. No batch has two mixtures."""
    found = []
    for mixture in dict.fromkeys(mixtures):
        own = [index for index, other in enumerate(mixtures) if other is mixture]
        found += [[own[i] for i in part] for part in batches([sequences[i] for i in own], budget)]
    return found
