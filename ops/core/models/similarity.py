"""How alike two models' representations of the same prompts are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import refuse_all
from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import trace
from tllm.ops.core.models.loading import load_model, load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, batches, pack
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage import cache
from tllm.ops.core.text.prompts import Prompt, encode_prompt
from tllm.ops.core.text.tokens import Encoder

DEPTH = 0.8
_SUFFIX = "\nAnswer:"  # or a prompt's last punctuation would dominate its state
_ROWS_AT_ONCE = 1024


def default_neighbours(prompts: int) -> int:
    return min(100, max(10, prompts // 100), max(prompts // 4, 1))


def layer_at(depth: float, blocks: int) -> int:
    """The block whose output is hidden state ⌊depth · blocks⌋, where state 0 is the embedding."""
    return max(math.floor(depth * blocks + 1e-9), 1) - 1


def probe_tokens(checkpoint: Checkpoint, prompts: Sequence[Prompt], chat: bool) -> list[list[int]]:
    """Every model reads the same text, unless `chat` asks for each one's own template."""
    if not chat:
        prompts = [Prompt(prompt.text.strip() + _SUFFIX, prompt.where) for prompt in prompts]
    return asked_tokens(checkpoint, prompts, chat)


def asked_tokens(
    checkpoint: Checkpoint, prompts: Sequence[Prompt], chat: bool | None
) -> list[list[int]]:
    """As the model is given them to answer."""
    encoder, context = Encoder(load_tokenizer(checkpoint)), checkpoint.architecture.context
    encoded = [encode_prompt(encoder, prompt, chat, None) for prompt in prompts]
    refuse_all(
        [
            f"{prompt.where}: {len(ids)} tokens, but {checkpoint.folder} takes {context}."
            for prompt, ids in zip(prompts, encoded, strict=True)
            if len(ids) > context
        ]
    )
    return encoded


def last_states(model: Model, prompts: Sequence[list[int]], layers: Sequence[int]) -> Tensor:
    """The blocks' outputs at each prompt's last token: [layers, prompts, d]."""
    found = torch.empty(len(layers), len(prompts), model.architecture.width)

    def read(batch: Sequence[int]) -> None:
        tree = pack([prompts[index] for index in batch])
        states, ends = (
            trace(model, tree, layers, projections=False).states,
            [path[-1] for path in tree.paths],
        )
        found[:, list(batch)] = torch.stack([states[n][ends].float().cpu() for n in layers])

    run_batches(read, batches(prompts, PACK_NODES), "Reading prompts")
    return found


def cached_states(
    checkpoint: Checkpoint,
    prompts: Sequence[list[int]],
    depths: Sequence[float],
    options: RunOptions,
) -> Tensor:
    """As `last_states`. The model is loaded only if need be, and not kept."""
    layers = [layer_at(depth, checkpoint.architecture.depth) for depth in depths]
    name = cache.digest(checkpoint.weights_hash, checkpoint.config, options.dtype, prompts, layers)
    path = cache.cache_folder() / "states" / f"{name}.safetensors"
    if not (found := cache.recall(path)):
        found = {"states": last_states(load_model(checkpoint, options), prompts, layers)}
        cache.remember(path, found)
    return found["states"]


def neighbours(states: Tensor, k: int) -> Tensor:
    """Each row's k nearest others by cosine: [n, d] -> [n, k]. Ties go to the lower index."""
    unit, found = normalize(states.double(), dim=1), []
    for start in range(0, len(unit), _ROWS_AT_ONCE):
        cosines = unit[start : start + _ROWS_AT_ONCE] @ unit.T
        cosines.diagonal(start).fill_(-math.inf)
        found.append(cosines.sort(dim=1, descending=True, stable=True).indices[:, :k].clone())
    return torch.cat(found)


def overlap(first: Tensor, second: Tensor) -> float:
    """The share of one graph's edges that the other has too (Huh et al., 2024)."""
    both = torch.cat([first, second], 1).sort(1).values
    return int((both.diff() == 0).sum()) / first.numel()


def jaccard(first: Tensor, second: Tensor) -> float:
    """Of two graphs' directed edges."""
    shared = overlap(first, second)
    return shared / (2 - shared)


def half_graphs(states: Tensor, k: int, orders: Sequence[Tensor]) -> list[Tensor]:
    """`neighbours` within the first half of each order. A measure's spread over such halves
    estimates its standard error on the whole."""
    half = len(states) // 2
    return [neighbours(states[order[:half]], min(max(k // 2, 1), half - 1)) for order in orders]


def cka(first: Tensor, second: Tensor) -> float:
    """Linear centred kernel alignment of [n, d] and [n, d']."""
    x, y = (states.double() - states.double().mean(0) for states in (first, second))
    return float((x.T @ y).norm() ** 2 / ((x.T @ x).norm() * (y.T @ y).norm()))
