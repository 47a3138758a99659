"""The gated method from end to end: free units, train the router, find the replies, wire them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.progress import Advance, Stopwatch, progress
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit import statistics
from tllm.ops.edit.gates import replies, router
from tllm.ops.edit.gates.dialogues import write_dialogues
from tllm.ops.edit.gates.examples import NO_FACT, RouterExamples
from tllm.ops.edit.gates.layout import examples_needed, lay_out
from tllm.ops.edit.gates.relays import wire_relays
from tllm.ops.edit.gates.units import Units
from tllm.ops.edit.placement import by_device
from tllm.ops.edit.weights import Weights

_REPLY_TOKENS = (224, 448)  # searched together
_PROTECTED_SHARE = 0.3  # of the covariance
_CLOSED_EXAMPLES = 100


def clear_units(model: Model, weights: Weights, taken: Mapping[int, Sequence[int]]) -> None:
    """Take an earlier edit's gates out of the model."""
    for layer, indices in taken.items():
        Units(model, weights, layer, indices).clear()


def _with_rare_tokens(text: Sequence[Tokens], model: Model) -> list[Tokens]:
    """Half of the text, and random tokens: no gate may open on those that samples lack."""
    shape, generator = model.architecture, torch.Generator().manual_seed(0)
    size = (shape.mlp_width // 16, min(32, shape.context))
    rare = torch.randint(min(shape.vocabulary, len(model.tokenizer)), size, generator=generator)
    return [*text[::2], *rare.tolist()]


class Gating:
    """Call `free_units` before any other change to the model, and `teach` after all others."""

    def __init__(
        self,
        model: Model,
        weights: Weights,
        examples: RouterExamples,
        answers: Sequence[Tokens],
        seed: int,
        stopwatch: Stopwatch,
    ) -> None:
        """`answers` are the facts' replies, each with its end token."""
        self._model, self._weights, self._examples = model, weights, examples
        self._answers, self._timed = answers, stopwatch
        self._layout, self._seed = lay_out(model.architecture), seed
        self._units: dict[int, Units] = {}

    @property
    def taken(self) -> dict[int, list[int]]:
        return {layer: units.indices for layer, units in self._units.items()}

    def free_units(
        self,
        text: Sequence[Tokens],
        protected: Sequence[Tokens],
        taken: Mapping[int, Sequence[int]],
        store: Store,
    ) -> bool:
        """Prune what ordinary `text` and `protected` need least, beyond the cleared units `taken`.

        Returns whether the statistics of the text came from the cache.
        """
        model, wanted = self._model, self._layout.units(len(self._answers))
        with self._timed("statistics"):
            layers = list(wanted)
            ordinary, hit = statistics.cached(statistics.covariances, model, text, layers, store)
            self._text, hit_too = statistics.cached(
                statistics.inputs, model, _with_rare_tokens(text, model), layers, store
            )
        with self._timed("units"):
            self._units = {n: Units(model, self._weights, n, taken.get(n, ())) for n in layers}
            asked = [example.tokens for example in self._examples.draw(_CLOSED_EXAMPLES // 2)]
            texts = [*asked, *protected]
            # Whole, since pruning one layer would change the keys of those above it.
            own = {
                layer: ordinary[layer].lerp(found.to(ordinary.pop(layer)), _PROTECTED_SHARE)
                for layer, found in statistics.each_covariance(
                    model, texts, layers, "Choosing units"
                )
            }
            for layer, count in wanted.items():
                self._units[layer].take(count, statistics.with_ridge(own.pop(layer)))
        return hit and hit_too

    def teach(self, resume_state: ResumeState, statements: Sequence[Tokens]) -> None:
        """No gate is to open on `statements`, whose states a write may have made unusual."""
        if statements:
            found = statistics.inputs(self._model, statements, list(self._text))
            self._text = {n: torch.cat([text, found[n].to(text)]) for n, text in self._text.items()}
        layout, count = self._layout, len(self._answers)
        wanted = layout.units(count)
        units = {layer: found.first(wanted[layer]) for layer, found in self._units.items()}
        with self._timed("router"):
            self._route(units[layout.hidden], units[layout.gates], resume_state)
        with self._timed("replies"):
            values = self._find_values(resume_state)
        with self._timed("relays"):
            examples = self._examples.reseeded(count)
            views = write_dialogues(examples, range(count), self._answers)
            closed = [e.tokens for e in examples.draw(_CLOSED_EXAMPLES) if e.fact == NO_FACT]
            writers = [units[layer] for layer in layout.writers]
            wire_relays(self._model, writers, values, views, closed, self._text)
        units[layout.gates].write(router.paired(values[:, 0]))

    def _generator(self, part: int) -> torch.Generator:
        """Each piece has its own, so that a resumed run draws what an unbroken one would."""
        return torch.Generator().manual_seed(self._seed * 1_000_003 + part)

    def _route(self, hidden: Units, gates: Units, resume_state: ResumeState) -> None:
        model, anchors = self._model, self._examples.anchors()
        examples = anchors + self._examples.draw(
            examples_needed(model.architecture, len(self._answers))
        )

        def train() -> dict[str, Tensor]:
            found = router.read_features(model, [e.tokens for e in examples], hidden.layer)
            text = torch.stack(
                [self._text[n].to(found.others) for n in (hidden.layer, gates.layer)]
            )
            found = router.RouterFeatures(found.ends, torch.cat([found.others, text], 1))
            trained = router.train_router(
                found,
                torch.tensor([example.fact for example in examples]),
                len(anchors),
                router.response(model, anchors[0].tokens, hidden.layer),
                len(hidden.indices),
                self._generator(0),
                model.device,
            )
            return router.wiring(trained, found)

        wiring = resume_state.once("router", train)
        hidden.read(wiring["hidden"], wiring["multipliers"][0].expand_as(wiring["hidden"]))
        hidden.write(wiring["outputs"])
        gates.read(wiring["gates"], wiring["multipliers"][1].expand_as(wiring["gates"]))

    def _find_values(self, resume_state: ResumeState) -> Tensor:
        model, layers, backoff = self._model, self._layout.writers, Backoff()
        sizes = replies.state_sizes(model, self._examples.anchors()[0].tokens, layers)

        def search(facts: Sequence[int], advance: Advance) -> Tensor:
            answers = [self._answers[i] for i in facts]
            views = write_dialogues(self._examples.reseeded(facts[0]), facts, answers)
            generator = self._generator(1 + facts[0])
            return replies.find_values(model, views, answers, layers, sizes, generator, advance)

        def piece(facts: Sequence[int], advance: Advance) -> dict[str, Tensor]:
            return {"values": torch.cat(backoff(partial(search, advance=advance), facts))}

        with progress("Fitting replies", len(self._answers) * replies.USUAL_STEPS) as advance:
            found = [
                resume_state.once(f"replies-{batch[0]}-{batch[-1]}", partial(piece, batch, advance))
                for batch in self._batches()
            ]
        return torch.cat([own["values"].to(model.device) for own in found])

    def _batches(self) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in range(len(self._answers)):
            batch.append(index)
            if sum(len(self._answers[i]) for i in batch) >= by_device(self._model, *_REPLY_TOKENS):
                yield batch
                batch = []
        yield from [batch] * bool(batch)
