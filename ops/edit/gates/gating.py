"""The gated method from end to end: free units, train the router, find the replies, wire them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.insertion import empty_values
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.progress import Advance, Stopwatch, progress
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit import statistics
from tllm.ops.edit.gates import replies
from tllm.ops.edit.gates.dialogues import write_dialogues
from tllm.ops.edit.gates.examples import NO_FACT, RouterExamples
from tllm.ops.edit.gates.layout import GateLayout
from tllm.ops.edit.gates.recalling import Recalled
from tllm.ops.edit.gates.relays import wire_relays
from tllm.ops.edit.gates.router import STEEPNESS
from tllm.ops.edit.gates.routing import Wiring, fit_router
from tllm.ops.edit.gates.units import Units
from tllm.ops.edit.placement import by_device
from tllm.ops.edit.quantized.mixtures import MIXTURES, Mixture
from tllm.ops.edit.weights import Weights

_REPLY_TOKENS = (224, 448)  # searched together
_PROTECTED_SHARE = 0.3  # of the covariance
_CLOSED_EXAMPLES = 100


def clear_units(model: Model, weights: Weights, taken: Mapping[int, Sequence[int]]) -> None:
    """Take an earlier edit's gates out of the model."""
    for layer, indices in taken.items():
        Units(model, weights, layer, indices).clear()


def clear_blocks(model: Model, weights: Weights, layers: Sequence[int]) -> None:
    """Make added blocks empty again. A bias on an MLP's output stays, since steering uses it."""
    shape = model.architecture
    for layer in layers:
        for name, value in empty_values(model.block(layer), shape.blocks[layer]):
            is_empty = model.net.get_parameter(name).eq(value.flatten()[0].item()).all()
            if not is_empty and name != f"{shape.mlp_output(layer)}.bias":
                weights.set(name, value.clone())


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
        layout: GateLayout,
        recalled: Recalled,
        seed: int,
        stopwatch: Stopwatch,
    ) -> None:
        """`answers` are the facts' replies, each with its end token."""
        self._model, self._weights, self._examples = model, weights, examples
        self._answers, self._timed = answers, stopwatch
        self._layout, self._recalled, self._seed = layout, recalled, seed
        self._units: dict[int, Units] = {}

    @property
    def taken(self) -> dict[int, list[int]]:
        """The units that were pruned from the model's own layers."""
        return {} if self._layout.added else {n: units.indices for n, units in self._units.items()}

    def free_units(
        self,
        text: Sequence[Tokens],
        protected: Sequence[Tokens],
        taken: Mapping[int, Sequence[int]],
        store: Store,
    ) -> bool:
        """Prune what ordinary `text` and `protected` need least, beyond the cleared units `taken`.

        Added blocks need no pruning. Returns whether the text's statistics came from the cache.
        """
        model, wanted = self._model, self._layout.units(len(self._answers))
        layers = list(wanted)
        with self._timed("statistics"):
            self._text, hit = statistics.cached(
                statistics.inputs, model, _with_rare_tokens(text, model), layers, store
            )
            if self._layout.added:
                self._units = {n: Units(model, self._weights, n, range(wanted[n])) for n in layers}
                return hit
            ordinary, hit_too = statistics.cached(
                statistics.covariances, model, text, layers, store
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
                covariance = statistics.with_ridge(own.pop(layer))
                self._units[layer].take(count, covariance, paired=layer == self._layout.gates)
        return hit and hit_too

    def teach(self, resume_state: ResumeState, statements: Sequence[Tokens]) -> None:
        """No gate is to open on `statements`, whose states a write may have made unusual."""
        if statements:
            found = statistics.inputs(self._model, statements, list(self._text))
            self._text = {n: torch.cat([text, found[n].to(text)]) for n, text in self._text.items()}
        layout, count = self._layout, len(self._answers)
        wanted = layout.units(count)
        units = {layer: found.first(wanted[layer]) for layer, found in self._units.items()}
        mixtures = [Mixture(self._model, name) for name in MIXTURES]
        with self._timed("router"):
            wiring = self._route(units, mixtures, resume_state)
        with self._timed("replies"):
            values = self._find_values(mixtures, resume_state)
        with self._timed("relays"):
            self._wire(units, wiring, values, mixtures)

    def _generator(self, part: int) -> torch.Generator:
        """Each piece has its own, so that a resumed run draws what an unbroken one would."""
        return torch.Generator().manual_seed(self._seed * 1_000_003 + part)

    def _gains(self, units: Units, outputs: Tensor) -> Tensor:
        """An added block has no other weights to match, and `recall` reads its outputs back."""
        return torch.ones(len(outputs), 1) if self._layout.added else units.gains(outputs)

    def _route(
        self, units: Mapping[int, Units], mixtures: Sequence[Mixture], resume_state: ResumeState
    ) -> Wiring:
        """Put the router's hidden layer in place. The gates stay silent until the end."""
        model, layout = self._model, self._layout
        copies = [(units[layout.hidden], 1)]
        if layout.added:  # the gates' block ends with units that undo the hidden ones
            last = range(model.architecture.projection(layout.gates).inputs)[-layout.hidden_units :]
            copies.append((Units(model, self._weights, layout.gates, last), -1))

        def install(wiring: Wiring) -> None:
            gains = self._gains(units[layout.hidden], wiring["outputs"])
            for copy, sign in copies:
                copy.read(wiring["hidden"], sign * gains * wiring["hidden_one"].cpu())
                copy.write(wiring["outputs"].cpu() / gains)
                for mixture in mixtures:
                    mixture.forget(copy.layer)

        def fit() -> Wiring:
            count, generator = len(self._answers), self._generator(0)
            return fit_router(
                model, self._examples, count, layout, self._text, mixtures, install, generator
            )

        wiring = self._recalled.wiring or resume_state.once("router", fit)
        install(wiring)
        return wiring

    def _wire(
        self,
        units: Mapping[int, Units],
        wiring: Wiring,
        values: Tensor,
        mixtures: Sequence[Mixture],
    ) -> None:
        """Write the replies' vectors, and then the units that fire to add them."""
        model, count, gates = self._model, len(values), units[self._layout.gates]
        writers = [units[layer] for layer in self._layout.writers]
        gains = []
        for writer, vectors in zip(writers, (values.cpu() / STEEPNESS).unbind(1), strict=True):
            gains.append(self._gains(writer, vectors))
            # A gate's two units have the same output, so that no format can round them apart.
            writer.write((vectors / gains[-1]).repeat_interleave(len(writer.indices) // count, 0))
            for mixture in mixtures:
                mixture.forget(writer.layer)
        writers[0] = Units(model, self._weights, gates.layer, gates.indices[::2])
        examples = self._examples.reseeded(count)
        views = write_dialogues(examples, range(count), self._answers)
        closed = [e.tokens for e in examples.draw(_CLOSED_EXAMPLES) if e.fact == NO_FACT]
        wire_relays(model, writers, gains, views, closed, mixtures, self._text)
        signed = torch.cat([gains[0], -gains[0]], 1).view(-1, 1)
        gates.read(wiring["gates"], signed * wiring["gate_one"].cpu())

    def _find_values(self, mixtures: Sequence[Mixture], resume_state: ResumeState) -> Tensor:
        model, layers, backoff = self._model, self._layout.writers, Backoff()
        sizes = replies.state_sizes(model, self._examples.anchors()[0].tokens, layers)

        def search(facts: Sequence[int], advance: Advance) -> Tensor:
            answers = [self._answers[i] for i in facts]
            views = write_dialogues(self._examples.reseeded(facts[0]), facts, answers)
            generator = self._generator(1 + facts[0])
            return replies.find_values(
                model, views, answers, mixtures, layers, sizes, generator, advance
            )

        def piece(facts: Sequence[int], advance: Advance) -> dict[str, Tensor]:
            return {"values": torch.cat(backoff(partial(search, advance=advance), facts))}

        found, facts = dict(self._recalled.values), range(len(self._answers))
        missing = [index for index in facts if index not in found]
        with progress("Fitting replies", len(missing) * replies.USUAL_STEPS) as advance:
            for batch in self._batches(missing):
                name = f"replies-{batch[0]}-{batch[-1]}"
                fitted = resume_state.once(name, partial(piece, batch, advance))["values"]
                found |= dict(zip(batch, fitted, strict=True))
        return torch.stack([found[index].to(model.device) for index in facts])

    def _batches(self, facts: Sequence[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in facts:
            batch.append(index)
            if sum(len(self._answers[i]) for i in batch) >= by_device(self._model, *_REPLY_TOKENS):
                yield batch
                batch = []
        yield from [batch] * bool(batch)
