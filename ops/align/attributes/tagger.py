"""The language model with new tokens, LoRA and the books: its loss and its predictions.

Ids run past the vocabulary: two markers, the attributes, and then a batch's visual tokens. So
packing and generation treat an image as they treat text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor, nn

from tllm.ops.align.attributes.backbone import VisionBackbone
from tllm.ops.align.attributes.books import Books
from tllm.ops.align.attributes.readout import Guesses, decide
from tllm.ops.align.attributes.rows import AttributeManifest, ImageRow
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.devices import autocast
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.likelihood import log_probs, token_scores
from tllm.ops.core.models.packing import pack
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.parameters import unfreeze
from tllm.ops.core.training.settings import TrainPlan

MARKERS = ("<|attribute_start|>", "<|attribute_end|>")
_TOKENS_AT_ONCE = 512


class _Embedding(nn.Module):
    def __init__(self, old: nn.Embedding, rows: Tensor) -> None:
        super().__init__()
        self.old, self.rows, self.visual = old, nn.Parameter(rows), rows[:0]

    def forward(self, ids: Tensor) -> Tensor:
        known, added = self.old.num_embeddings, torch.cat([self.rows, self.visual])
        old = self.old(ids.clamp(max=known - 1))
        return torch.where(ids[..., None] < known, old, added[(ids - known).clamp(min=0)])


class _Head(nn.Module):
    def __init__(self, old: nn.Module, rows: Tensor) -> None:
        super().__init__()
        self.old, self.weight = old, nn.Parameter(rows)

    def forward(self, states: Tensor) -> Tensor:
        return torch.cat([self.old(states), states @ self.weight.T], -1)


@dataclass(frozen=True)
class Seen:
    """A row, and its picture's visual tokens."""

    row: ImageRow
    visual: Tensor


class Tagger:
    """Takes the backbone's language model over. Until it is trained, it answers as that does."""

    def __init__(self, backbone: VisionBackbone, description: AttributeManifest, seed: int) -> None:
        self._backbone, self.description = backbone, description
        self.model, self._encoder, net = backbone.model, backbone.encoder, backbone.model.net
        self._names = [attribute.name for attribute in description.attributes]
        self._keywords = [self._encoder.ids(f" {a.keyword}") for a in description.attributes]
        self._start = self.model.architecture.vocabulary  # the first marker; the end one follows
        self._first = self._start + len(MARKERS)

        def rows(table: Tensor) -> Tensor:
            means = [table[ids].mean(0) for ids in self._keywords]
            return torch.stack([table.mean(0)] * len(MARKERS) + means)

        plan = replace(TrainPlan.constant(1, 1), lora_rank=description.lora_rank)
        unfreeze(net, self.model.architecture, plan, seed)
        self._embedding = _Embedding(net.model.embed_tokens, rows(net.model.embed_tokens.weight))
        net.model.embed_tokens, net.lm_head = (
            self._embedding,
            _Head(net.lm_head, rows(net.lm_head.weight)),
        )
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.books = Books(self._embedding.rows.detach()[len(MARKERS) :]).to(self.model.device)
        tuned = {name: p for name, p in net.named_parameters() if p.requires_grad}
        self.readout = torch.zeros_like(self.trained_rows), torch.zeros(len(self._names))
        self.parameters = tuned | {f"books.{n}": p for n, p in self.books.named_parameters()}
        if description.tune_vision:
            self.parameters |= backbone.adapt(description.lora_rank, seed)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that a bundle holds."""
        weight, bias = self.readout
        books = {f"books.{name}": buffer for name, buffer in self.books.named_buffers()}
        return self.parameters | books | {"readout.weight": weight, "readout.bias": bias}

    def look(self, rows: Sequence[ImageRow], *, trained: bool) -> list[Seen]:
        tuned = trained and self.description.tune_vision
        return list(map(Seen, rows, self._backbone.visual([r.picture for r in rows], tuned=tuned)))

    def numbers(self, seen: Seen) -> list[int]:
        """A reply names its attributes in this order."""
        return sorted(map(self._names.index, seen.row.attributes))

    def truths(self, seen: Sequence[Seen]) -> Tensor:
        """Whether each row has each attribute: [rows, attributes]."""
        return torch.tensor([[name in one.row.attributes for name in self._names] for one in seen])

    def _pages(self) -> Tensor:
        return self.books.pages(self._embedding.rows[len(MARKERS) :])

    def _prompts(self, batch: Sequence[Seen], hint: str = "") -> list[list[int]]:
        """Also makes the batch's visual tokens the ones that those ids stand for."""
        visual = torch.cat([seen.visual for seen in batch]).to(self.model.device)
        if self.description.method in {"atttok", "acc"}:
            visual = self.books.attend(visual, self._pages())
        self._embedding.visual = visual
        ids = torch.arange(len(visual)).view(len(batch), -1) + self._first + len(self._names)
        questions = [(seen.row.question or self.description.question) + hint for seen in batch]
        return list(map(self._backbone.prompt, ids.tolist(), questions))

    def _naming(self, numbers: Sequence[int]) -> list[int]:
        """How a reply starts to name its attributes."""
        if self.description.method != "text":
            return [self._start, *(self._first + number for number in numbers)]
        comma = self._encoder.ids(",")
        return [token for n in numbers for token in comma + self._keywords[n]][len(comma) :]

    def _lead(self, numbers: Sequence[int]) -> list[int]:
        return self._naming(numbers) + [self._start + 1] * (self.description.method != "text")

    def _reply(self, seen: Seen) -> list[int]:
        numbers, answer = self.numbers(seen), seen.row.answer
        if self.description.method == "text":
            rest = self._encoder.ids(f": {answer}") if answer else []
        else:
            keywords = ", ".join(self.description.attributes[n].keyword for n in numbers)
            rest = self._encoder.ids(f" {answer or keywords}")
        return self._lead(numbers) + rest + self._encoder.end

    def check_lengths(self, seen: Sequence[Seen]) -> None:
        for one in seen:
            size = len(one.visual) + len(self._backbone.prompt([], one.row.question or ""))
            size += len(self._encoder.ids(one.row.answer or "")) + 2
            size += (max(map(len, self._keywords)) + 2) * self.description.per_row[1]
            if size > self.model.architecture.context:
                raise InputError(f"{one.row.picture.where}: too long for the model. Shorten it.")

    def parts(self, seen: Sequence[Seen]) -> Iterator[Sequence[Seen]]:
        size = max(_TOKENS_AT_ONCE // (len(seen[0].visual) + 32), 1)
        return (seen[at : at + size] for at in range(0, len(seen), size))

    def _loss(self, part: Sequence[Seen], tokens: int, rows: int) -> Tensor:
        prompts, replies = self._prompts(part), list(map(self._reply, part))
        tree = pack([(p + r)[:-1] for p, r in zip(prompts, replies, strict=True)])
        final = final_states(self.model, tree)
        nodes = [path[len(p) - 1 :] for path, p in zip(tree.paths, prompts, strict=True)]
        logits = self.model.logits(final[list(chain(*nodes))])
        labels = torch.tensor(list(chain(*replies))).to(logits.device)
        loss = -log_probs(logits, labels).sum() / tokens
        if self.description.method in {"atttok", "acm"}:
            # The state before an attribute's token predicts it, and cannot see it.
            for own, numbers in zip(nodes, map(self.numbers, part), strict=True):
                states = final[own[1 : 1 + len(numbers)]]
                mismatch = self.books.mismatch(states, self._pages(), labels.new_tensor(numbers))
                loss = loss + mismatch / len(numbers) / rows
        return loss

    def losses(self, batch: Sequence[Seen]) -> Iterator[Tensor]:
        """The parts of the mean next-token loss on the replies, plus the mean matching loss.

        The prototypes then move towards the batch's images.
        """
        tokens, shown = sum(len(self._reply(seen)) for seen in batch), list[Seen]()
        for part in self.parts(batch):
            fresh = part
            with autocast(self.model.device):
                if self.description.tune_vision:
                    rows = [seen.row for seen in part]
                    fresh = list(map(Seen, rows, self._backbone.see([r.picture for r in rows])))
                loss = self._loss(fresh, tokens, len(batch))
            shown += fresh
            yield loss
        for seen in shown:
            for number in self.numbers(seen):
                self.books.remember(number, seen.visual.to(self.model.device))

    @torch.no_grad()
    def _scores(
        self, starts: Sequence[list[int]], options: Sequence[Sequence[list[int]]]
    ) -> Tensor:
        """The log-probability of each of a row's options after its start: [rows, options]."""
        examples = [
            Example(start + ids, list(range(len(start), len(start) + len(ids))))
            for start, own in zip(starts, options, strict=True)
            for ids in own
        ]
        sums = [scores.sum() for scores in token_scores(self.model, examples, None)]
        return torch.stack(sums).view(len(starts), -1).float().cpu()

    @torch.no_grad()
    def keyword_logits(self, part: Sequence[Seen], hint: str = "") -> Tensor:
        """Each keyword's log-probability as the reply: [rows, attributes]."""
        return self._scores(self._prompts(part, hint), [self._keywords] * len(part))

    @torch.no_grad()
    def states(self, part: Sequence[Seen]) -> Tensor:
        """Those that predict the first attribute: [rows, d]."""
        tree = pack([prompt + self._naming([]) for prompt in self._prompts(part)])
        return final_states(self.model, tree)[[path[-1] for path in tree.paths]].float().cpu()

    @property
    def trained_rows(self) -> Tensor:
        """The attributes' rows in the head. `readout` is these, or a refit of them."""
        rows: Tensor = self.model.net.lm_head.weight.data[len(MARKERS) :]
        return rows.float().cpu()

    @torch.no_grad()
    def spoken(self, part: Sequence[Seen]) -> Guesses:
        """The model's own choice, an attribute at a time, with no readout.

        An attribute's probability is its highest at any point of the reply.
        """
        prompts, count, (fewest, most) = (
            self._prompts(part),
            len(self._names),
            self.description.per_row,
        )
        chosen, chances = (
            torch.zeros(len(part), count, dtype=torch.bool),
            torch.zeros(len(part), count),
        )
        said: dict[int, list[int]] = {row: [] for row in range(len(part))}
        text = self.description.method == "text"
        stops = [self._encoder.ids(":"), self._encoder.end] if text else [[self._start + 1]]
        for turn in range(most):
            rows, starts = list(said), [self._naming(own) for own in said.values()]
            options = [
                [self._naming([*own, n])[len(start) :] for n in range(count)]
                + stops * (turn >= fewest)
                for own, start in zip(said.values(), starts, strict=True)
            ]
            scores = self._scores(
                [prompts[r] + s for r, s in zip(rows, starts, strict=True)], options
            )
            scores[:, :count].masked_fill_(chosen[rows], -torch.inf)
            chances[rows] = chances[rows].maximum(scores.softmax(1)[:, :count])
            picks = zip(rows, scores.argmax(1).tolist(), strict=True)
            if not (said := {row: [*said[row], pick] for row, pick in picks if pick < count}):
                break
            chosen[list(said), [own[-1] for own in said.values()]] = True
        return Guesses(chosen, chances)

    def guess(self, part: Sequence[Seen]) -> Guesses:
        described = self.description
        if not described.refit and (described.several or described.method == "text"):
            return self.spoken(part)
        return decide(nn.functional.linear(self.states(part), *self.readout), described.per_row)

    @torch.no_grad()
    def answers(self, part: Sequence[Seen], chosen: Tensor, longest: int) -> list[str]:
        """The text that follows each row's `chosen` attributes, or else their keywords."""
        leads = [self._lead(own.nonzero().flatten().tolist()) for own in chosen]
        prompts = [prompt + lead for prompt, lead in zip(self._prompts(part), leads, strict=True)]

        def text(ids: Sequence[int]) -> str:
            return self._encoder.decode([token for token in ids if token < self._start]).strip()

        replies = zip(leads, generate(self.model, prompts, Sampling(longest)), strict=True)
        return [text(rest).removeprefix(":").strip() or text(lead) for lead, rest in replies]
