"""What a gate reads: the input of an added block's MLP, at chosen tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import final_states, recording
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, batches, pack
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.cache import Store
from tllm.ops.edit.bank.layout import TEXT_TOKENS
from tllm.ops.edit.placement import pack_nodes

TAIL = 8  # tokens by which a state's text is recognised
NOBODY = -1
_RARE_SHARE = 0.25  # as many random tokens, since no gate may open on those that samples lack


@dataclass(frozen=True)
class States:
    """Rows at which gates are to stay shut, unless a row is the gate's own."""

    rows: Tensor  # [n, d]
    owners: Tensor  # [n]: the gate whose row it is, or NOBODY
    tails: Tensor  # [n, TAIL]: the last tokens of its text, after any padding of -1


def joined(parts: Sequence[States]) -> States:
    return States(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def tails_of(sequences: Sequence[Tokens]) -> Tensor:
    padded = [[*[-1] * TAIL, *tokens[-TAIL:]][-TAIL:] for tokens in sequences]
    return torch.tensor(padded, dtype=torch.long).view(-1, TAIL)


def unowned(rows: Tensor, sequences: Sequence[Tokens]) -> States:
    return States(rows, torch.full((len(rows),), NOBODY), tails_of(sequences))


@torch.no_grad()
def at_ends(model: Model, reader: nn.Module, sequences: Sequence[Tokens], task: str) -> Tensor:
    """What `reader` gets at each sequence's last token: [n, d]. Runs no deeper than that."""
    rows = torch.zeros(len(sequences), model.architecture.width, device=model.device)

    def read(batch: Sequence[int]) -> None:
        tree = pack([sequences[i] for i in batch])
        with recording([reader], stop=True) as found:
            final_states(model, tree)
        rows[list(batch)] = found[0][[path[-1] for path in tree.paths]].to(rows)

    run_batches(read, batches(sequences, pack_nodes(model)), task)
    return rows


def ordinary(
    model: Model, reader: nn.Module, text: Sequence[Tokens], store: Store, role: str
) -> States:
    """At every token of some of the text, and of random tokens."""
    shape, generator = model.architecture, torch.Generator().manual_seed(0)
    chosen = list(text[:: 1 + sum(map(len, text)) // TEXT_TOKENS])
    length = min(32, shape.context)
    size = (1 + int(_RARE_SHARE * sum(map(len, chosen))) // length, length)
    words = min(shape.vocabulary, len(model.tokenizer))
    chosen += torch.randint(words, size, generator=generator).tolist()
    starts = list({tuple(tokens[:end]) for tokens in chosen for end in range(1, len(tokens) + 1)})
    starts.sort()
    name = f"bank-{role}-{cache.digest(chosen)}"
    if (stored := store.recall(name)) is None:
        stored = {"rows": at_ends(model, reader, starts, f"Ordinary states: {role}")}
        store.remember(name, stored)
    return unowned(stored["rows"].to(model.device), starts)
