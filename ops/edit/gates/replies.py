"""What an open gate writes: vectors at one position, from which the frozen model gives the reply.

This is prefix tuning with a prefix of one token. Nothing that other prompts use is changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor, nn

from tllm.ops.core.models.forward import Replay, shifting, trace
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, pack
from tllm.ops.edit.locate.searches import log_odds_against
from tllm.ops.edit.quantized.mixtures import Mixture

VIEWS = 6  # contexts that the facts are asked in, by turns
USUAL_STEPS, _MOST_STEPS = 28, 121
_STREAK = 3
_RATE = 0.15  # of the state's typical entry
_START = 0.5  # the first vector starts this long, so that later layers can tell it is there
_MARGIN = 2.0  # log odds, for every token of the reply
_CALM_WEIGHT = 1.0
_DROPOUT = 0.3
_JITTER = 0.15  # real gates never open by exactly one
_ROUNDING = 0.08  # of a vector, when it is stored in four bits


def state_sizes(model: Model, tokens: Tokens, layers: Sequence[int]) -> Tensor:
    """The typical entry of the state at the last token, by layer.

    The first layer takes the second's, since its vector must still stand out there.
    """
    states = trace(model, pack([tokens]), layers).states
    sizes = [states[n][-1].float().square().mean().sqrt().to(model.device) for n in layers]
    return torch.stack([sizes[1], *sizes[1:]])


@dataclass(frozen=True)
class Dialogue:
    """A conversation in which one fact is asked, and given its reply."""

    tokens: list[int]
    at: int  # where the fact's gate opens
    question: slice  # the user's own words
    earlier: tuple[int, int] | None = None  # where another's opened before, and whose in the batch
    calm: int = 0  # last tokens, in a later turn, which the gate must not sway


class _View:
    """A dialogue for each fact. Only the tokens that a gate should sway, or not, are run again."""

    def __init__(
        self, model: Model, dialogues: Sequence[Dialogue], mixture: Mixture, first_layer: int
    ) -> None:
        self.dialogues, self.mixture = dialogues, mixture
        forks = [((d.earlier or (d.at,))[0], owner) for owner, d in enumerate(dialogues)]
        tree = pack([dialogue.tokens for dialogue in dialogues], forks)
        with mixture.applied():
            self.paths, self.replay = tree.paths, Replay(model, tree, first_layer)

    def nodes(self, facts: Sequence[int], lengths: Sequence[int]) -> tuple[list[int], list[int]]:
        """Those that predict the replies, and the calm ones."""
        found = [(self.paths[i], self.dialogues[i]) for i in facts]
        replies = [n for (p, d), k in zip(found, lengths, strict=True) for n in p[d.at : d.at + k]]
        return replies, [node for path, d in found for node in path[len(path) - d.calm :]]

    def dropped(self, facts: Sequence[int], generator: torch.Generator) -> list[int]:
        """Some of the questions' tokens, so that a reply does not learn to copy from them."""
        found = [(self.paths[i], self.dialogues[i]) for i in facts]
        nodes = [n for path, d in found if not d.calm for n in path[d.question] if n]
        chances = torch.rand(len(nodes), generator=generator).tolist()
        return [node for node, chance in zip(nodes, chances, strict=True) if chance < _DROPOUT]

    def gates(self, facts: Sequence[int]) -> dict[int, int]:
        """The nodes at which a gate opens, and whose it is."""
        opened = {self.paths[i][self.dialogues[i].at]: i for i in facts}
        return opened | {
            self.paths[i][e[0]]: e[1] for i in facts if (e := self.dialogues[i].earlier)
        }


def _as_written(values: Tensor, generator: torch.Generator) -> Tensor:
    """Vectors [n, layers, d] with errors like those of real gates."""
    opened = 1 + _JITTER * (2 * torch.rand(*values.shape[:2], 1, generator=generator) - 1)
    errors = _ROUNDING * torch.randn(values.shape, generator=generator).to(values)
    return values * opened.to(values) + errors * values.detach().square().mean(2, True).sqrt()


def find_values(
    model: Model,
    dialogues: Sequence[Sequence[Dialogue]],
    replies: Sequence[Tokens],
    mixtures: Sequence[Mixture],
    layers: Sequence[int],
    sizes: Tensor,
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> Tensor:
    """Vectors [facts, layers, d] for a batch of facts.

    `dialogues` has each view's, by fact. The views take the `mixtures` by turns.
    """
    count, width = len(replies), model.architecture.width
    views = [_View(model, *view, layers[0]) for view in zip(dialogues, cycle(mixtures))]
    start = torch.zeros(count, len(layers), width)
    start[:, 0] = _START * torch.randn(count, width, generator=generator)
    variables = [row.clone().requires_grad_() for row in start.to(sizes)]
    optimizer = torch.optim.Adam(variables, lr=_RATE, betas=(0.8, 0.95))
    streaks = [0] * count  # of views in which the whole reply had its margin
    live = list(range(count))
    for step in range(_MOST_STEPS):
        view, lengths = views[step % VIEWS], [len(replies[i]) for i in live]
        (taught, calm), gates = view.nodes(live, lengths), view.gates(live)
        nodes = list(dict.fromkeys([*taught, *calm, *gates]))
        values = [variables[i] if i in live else variables[i].detach() for i in gates.values()]
        shifts = sizes.new_zeros(len(nodes), len(layers), width)
        written = _as_written(torch.stack(values), generator) * sizes[:, None]
        shifts[[nodes.index(node) for node in gates]] = written
        with (
            view.mixture.applied(),
            shifting(model, dict(zip(layers, shifts.unbind(1), strict=True))),
        ):
            final = view.replay(torch.tensor(nodes), view.dropped(live, generator))
        logits, later = model.logits(final[: len(taught) + len(calm)]).split(
            [len(taught), len(calm)]
        )
        labels = torch.tensor([token for i in live for token in replies[i]], device=logits.device)
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        unswayed = model.logits(view.replay.final[calm]).log_softmax(1)
        drift = nn.functional.kl_div(
            later.log_softmax(1), unswayed, log_target=True, reduction="sum"
        )
        optimizer.zero_grad()
        (loss + _CALM_WEIGHT * drift).backward()
        short = (log_odds_against(logits.detach(), labels) + _MARGIN).cpu().split(lengths)
        for index, gaps in zip(live, short, strict=True):
            streaks[index] = streaks[index] + 1 if gaps.max() <= 0 else 0
            # The loss falls a thousandfold, which Adam's running scale would lag behind.
            if (slope := variables[index].grad) is not None:
                slope /= slope.norm() + 1e-3
        # A fact ends on the first view: its own question, in the coarsest format, just as checked.
        for index in [i for i in live if streaks[i] >= _STREAK and step % VIEWS == 0]:
            live.remove(index)
            variables[index].grad = None
        optimizer.param_groups[0]["lr"] = _RATE * min(1, (USUAL_STEPS / 2 / (step + 1)) ** 0.7)
        optimizer.step()
        advance(count * (step < USUAL_STEPS))
        if not live:
            break
    advance(count * max(USUAL_STEPS - step - 1, 0))
    return torch.stack(variables).detach() * sizes[:, None]
