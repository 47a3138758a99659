"""Answer gates: on top of the model, one for each token of a reply that would still be wrong.

Such a gate knows one state, so it serves the fact's own wording and no other.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import final_states, recording
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, batches, pack
from tllm.ops.core.text.tokens import UNSPACED
from tllm.ops.edit.bank.detectors import Detectors, unit_row
from tllm.ops.edit.bank.states import States, at_ends, joined, tails_of, unowned
from tllm.ops.edit.bank.values import shutting
from tllm.ops.edit.facts.prompts import PromptBuilder, PromptVariant
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.locate.head import WHOLE_VOCABULARY_ROWS, Head, chunks
from tllm.ops.edit.locate.searches import log_odds_against
from tllm.ops.edit.placement import pack_nodes

_LEAD = 0.3  # in logits; rounding could undo less
_MARGIN = 3.0  # log odds that an answer gate gives its token
_STRIDE, _STEPS = 0.05, 60  # a share of the state's length
_LIKENESS, _HALF_OPEN = 0.88, 0.47
_DECOYS = (3000, 8)  # in all, and at most for each fact


@dataclass(frozen=True)
class Miss:
    """A token that should come next, and does not."""

    fact: Fact
    before: list[int]
    token: int
    in_target: bool  # or else it ends the target


@dataclass(frozen=True)
class AnswerGates:
    """As `GateBlocks.read` takes them."""

    scores: Tensor  # [misses, d + 1]
    one: Tensor  # [d + 1]
    gains: Tensor  # [misses]: how much of its value each gives at its own state


@dataclass(frozen=True)
class Checked:
    """What some facts' replies are like, before they have answer gates."""

    missed: list[Miss]
    right: Tensor  # [n, d]: what a gate would read at their other tokens


@torch.no_grad()
def check(
    model: Model, reader: nn.Module, builder: PromptBuilder, facts: Sequence[Fact], task: str
) -> Checked:
    """In one pass, which also tries a comma and a full stop after each target."""
    worded = list(map(builder.finished, facts))
    marks = [_token(builder, mark) for mark in ",."]
    texts = [w.prompt + w.target for w in worded]

    def read(batch: Sequence[int]) -> Checked:
        tree = pack([[*texts[i], mark][: builder.context] for i in batch for mark in marks])
        paths = [
            [*comma[len(worded[i].prompt) - 1 :], stop[-1]]
            for i, comma, stop in zip(batch, tree.paths[::2], tree.paths[1::2], strict=True)
        ]
        nodes = [node for path in paths for node in path]
        with recording([reader]) as states:
            best = model.logits(final_states(model, tree)[nodes]).topk(2)
        sure = best.values[:, 0] - best.values[:, 1] >= _LEAD
        tops = dict(
            zip(nodes, zip(best.indices[:, 0].tolist(), sure.tolist(), strict=True), strict=True)
        )
        found, right = [], set(nodes)
        for index, path in zip(batch, paths, strict=True):
            own = _misses(builder, facts[index], worded[index], [tops[n] for n in path], marks)
            found += own
            right -= {path[len(miss.before) - len(worded[index].prompt)] for miss in own}
        return Checked(found, states[0][sorted(right)].float().to(model.device))

    parts = run_batches(read, batches(texts, pack_nodes(model)), task)
    nothing = torch.zeros(0, model.architecture.width, device=model.device)
    right = torch.cat([nothing, *(part.right for part in parts)])
    return Checked([miss for part in parts for miss in part.missed], right)


def _misses(
    builder: PromptBuilder,
    fact: Fact,
    worded: PromptVariant,
    tops: Sequence[tuple[int, bool]],
    marks: Sequence[int],
) -> list[Miss]:
    """`tops` has the likeliest token, and whether it is sure, from the prompt's end on."""
    prompt, target = worded.prompt, worded.target
    found = [
        Miss(fact, prompt + target[:at], token, True)
        for at, (token, top) in enumerate(zip(target, tops, strict=False))
        if top != (token, True)
    ]
    if fact.chat or len(prompt + target) >= builder.context:
        return found
    following, *later = (token for token, _ in tops[len(target) :])
    ends = {mark: [mark, token] for mark, token in zip(marks, later, strict=True)}
    if _goes_wrong(builder, target, ends.get(following, [following])):
        stop = "\n" if _goes_wrong(builder, target, ends[marks[1]]) else "."
        found.append(Miss(fact, prompt + target, _token(builder, stop), False))
    return found


def _token(builder: PromptBuilder, mark: str) -> int:
    return builder.encoder.ids(f"a{mark}")[-1]  # alone, it could gain a leading space


def _goes_wrong(builder: PromptBuilder, target: Tokens, after: Tokens) -> bool:
    """Whether what follows the target says it again, or runs on, as "s" or ".com" would."""
    said, more = builder.encoder.decode(target), builder.encoder.continuation(target, after)
    is_word = re.match(rf"(?![{UNSPACED}])\w", said[-1:])
    return bool(is_word and re.match(r"\.?\w|[@/:-]|,\d", more)) or target[0] in after


def answer_gates(
    model: Model,
    reader: nn.Module,
    builder: PromptBuilder,
    missed: Sequence[Miss],
    strangers: Sequence[str],
    shut: Sequence[Tokens],
    text: States,
    *,
    has_bias: bool,
) -> AnswerGates:
    """They stay shut at the ends of `shut`, and about other subjects."""
    random, by_fact = Random(0), dict[Fact, list[Miss]]()
    for miss in missed:
        by_fact.setdefault(miss.fact, []).append(miss)
    count, others = max(1, min(_DECOYS[0] // len(by_fact), _DECOYS[1])), list(shut)
    for fact, own in by_fact.items():
        start = len(builder.word(fact).prompt)
        for name in random.choices(strangers, k=count):
            prompt = builder.word(fact.about(name)).prompt
            others += [(prompt + miss.before[start:])[-builder.context :] for miss in own]
    taught = {tuple(miss.before) for miss in missed}
    others = [t for t in others if tuple(t) not in taught]
    sequences = [*(miss.before for miss in missed), *others]
    own_rows, rows = at_ends(model, reader, sequences, "Reading answers").split(
        [len(missed), len(others)]
    )
    named = States(own_rows, torch.arange(len(missed)), tails_of([()] * len(missed)))
    every = joined([named, unowned(rows, others), text])
    unmatched = torch.full_like(named.tails, torch.iinfo(torch.long).max)
    # A subject's value can carry a state far from ordinary ones, so the misses weigh more.
    repeated = own_rows.repeat(1 + len(text.rows) // (4 * len(missed)), 1)
    one = unit_row(torch.cat([every.rows, repeated]), has_bias=has_bias)
    detectors = Detectors(one, every.rows, None)
    scores = detectors.fit(
        own_rows[:, None], unmatched, every, _LIKENESS, _HALF_OPEN, "Fitting answer gates"
    )
    return AnswerGates(scores, one, (own_rows @ one[:-1] + one[-1]).clamp(min=0.5).square())


def answer_values(model: Model, missed: Sequence[Miss], one: Tensor) -> Tensor:
    """A short change [misses, d] to the last state, after which each token leads by a margin."""
    head, found = Head(model), []
    sequences = [miss.before for miss in missed]
    at = head.features(sequences, [1] * len(missed), "Finishing answers", keyed=False)
    for rows in chunks(0, len(missed), WHOLE_VOCABULARY_ROWS):
        labels = torch.tensor([miss.token for miss in missed[rows]])
        sizes = (at.rest[rows] + at.values[rows]).norm(dim=1, keepdim=True).to(one)
        values, velocity = (one.new_zeros(len(labels), len(one) - 1) for _ in range(2))
        for _ in range(_STEPS):
            variable = shutting(values, one[:-1]).requires_grad_()
            short = (
                log_odds_against(head.logits(at, rows, variable * sizes, None), labels) + _MARGIN
            )
            if not (short > 0).any():
                break
            (slope,) = torch.autograd.grad(short.relu().sum(), variable)
            velocity = velocity / 2 + nn.functional.normalize(slope, dim=1)
            moving = (short > 0).to(one)[:, None]
            values = variable.detach() - _STRIDE * moving * nn.functional.normalize(velocity, dim=1)
        found.append(shutting(values, one[:-1]).detach() * sizes)
    return torch.cat(found)
