"""The language model with new tokens, LoRA and the books: its loss and its predictions.

Ids run past the vocabulary: two markers, the attributes, and then a batch's visual tokens. So
packing and generation treat an image as they treat text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tllm.ops.align.attributes.backbone import VisionBackbone
from tllm.ops.align.attributes.books import Books
from tllm.ops.align.attributes.rows import AttributeManifest, ImageRow
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.decoding import generate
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

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that a bundle holds."""
        weight, bias = self.readout
        books = {f"books.{name}": buffer for name, buffer in self.books.named_buffers()}
        return self.parameters | books | {"readout.weight": weight, "readout.bias": bias}

    def number(self, seen: Seen) -> int:
        return self._names.index(seen.row.attribute or "")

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

    def _lead(self, number: int) -> list[int]:
        """How a reply names its attribute."""
        if self.description.method == "text":
            return self._keywords[number]
        return [self._start, self._first + number, self._start + 1]

    def _reply(self, seen: Seen) -> list[int]:
        number, answer = self.number(seen), seen.row.answer
        if self.description.method == "text":
            rest = self._encoder.ids(f": {answer}") if answer else []
        else:
            rest = self._encoder.ids(f" {answer}") if answer else self._keywords[number]
        return self._lead(number) + rest + self._encoder.end

    def check_lengths(self, seen: Sequence[Seen]) -> None:
        for one in seen:
            size = len(one.visual) + len(self._backbone.prompt([], one.row.question or ""))
            size += len(self._encoder.ids(one.row.answer or "")) + max(map(len, self._keywords)) + 4
            if size > self.model.architecture.context:
                raise InputError(f"{one.row.picture.where}: too long for the model. Shorten it.")

    def parts(self, seen: Sequence[Seen]) -> Iterator[Sequence[Seen]]:
        size = max(_TOKENS_AT_ONCE // (len(seen[0].visual) + 32), 1)
        return (seen[at : at + size] for at in range(0, len(seen), size))

    def losses(self, batch: Sequence[Seen]) -> Iterator[Tensor]:
        """The parts of the mean next-token loss on the replies, plus the mean matching loss."""
        tokens = sum(len(self._reply(seen)) for seen in batch)
        for part in self.parts(batch):
            prompts, replies = self._prompts(part), list(map(self._reply, part))
            tree = pack([(p + r)[:-1] for p, r in zip(prompts, replies, strict=True)])
            final = final_states(self.model, tree)
            nodes = [path[len(p) - 1 :] for path, p in zip(tree.paths, prompts, strict=True)]
            logits = self.model.logits(final[[node for own in nodes for node in own]])
            labels = torch.tensor([token for reply in replies for token in reply]).to(logits.device)
            loss = -log_probs(logits, labels).sum() / tokens
            if self.description.method in {"atttok", "acm"}:
                # The opening marker's state predicts the attribute, and cannot see it.
                states, numbers = final[[own[1] for own in nodes]], list(map(self.number, part))
                mismatch = self.books.mismatch(states, self._pages(), labels.new_tensor(numbers))
                loss = loss + mismatch / len(batch)
            yield loss

    @torch.no_grad()
    def keyword_logits(self, part: Sequence[Seen], hint: str = "") -> Tensor:
        """Each keyword's log-probability as the reply: [rows, attributes]."""
        examples = [
            Example(prompt + ids, list(range(len(prompt), len(prompt) + len(ids))))
            for prompt in self._prompts(part, hint)
            for ids in self._keywords
        ]
        sums = [scores.sum() for scores in token_scores(self.model, examples, None)]
        return torch.stack(sums).view(len(part), -1)

    @torch.no_grad()
    def states(self, part: Sequence[Seen]) -> Tensor:
        """Those that predict the attribute: [rows, d]."""
        tree = pack([[*prompt, self._start] for prompt in self._prompts(part)])
        return final_states(self.model, tree)[[path[-1] for path in tree.paths]].float().cpu()

    @property
    def trained_rows(self) -> Tensor:
        """The attributes' rows in the head. `readout` is these, or a refit of them."""
        rows: Tensor = self.model.net.lm_head.weight.data[len(MARKERS) :]
        return rows.float().cpu()

    @torch.no_grad()
    def logits(self, part: Sequence[Seen]) -> Tensor:
        """[rows, attributes]."""
        if self.description.method == "text":
            return self.keyword_logits(part)
        return nn.functional.linear(self.states(part), *self.readout)

    @torch.no_grad()
    def answers(self, part: Sequence[Seen], numbers: Sequence[int], longest: int) -> list[str]:
        """The text that follows each row's attribute."""
        leads = list(map(self._lead, numbers))
        prompts = [prompt + lead for prompt, lead in zip(self._prompts(part), leads, strict=True)]
        replies = zip(leads, generate(self.model, prompts, Sampling(longest)), strict=True)
        words = ([token for token in lead + rest if token < self._start] for lead, rest in replies)
        return [self._encoder.decode(ids).strip() for ids in words]
