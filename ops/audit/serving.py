"""Measure claims on a server's replies, and doubt those of a server that does not do as asked."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tllm.ops.audit.measuring import Failure, attempt
from tllm.ops.audit.stages import Deployment
from tllm.ops.core.checkpoints.files import ModelFiles, as_checkpoint
from tllm.ops.core.generation.connection import Refused
from tllm.ops.core.generation.served import ServedModel
from tllm.ops.core.lifecycle.checks import CHECKS, Measured
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.ownership.doubts import evident_doubts, examine
from tllm.ops.core.progress import warn
from tllm.ops.core.text.tokens import Encoder


def _doubted(entry: Entry, found: Measured, doubts: Sequence[str]) -> Measured:
    """Such replies may still show what a step taught, which cannot turn up by chance."""
    is_shown = entry.claim.better == "higher" and entry.holds(found)
    if not doubts or is_shown:
        return found
    return replace(found, unsure=True, note=f"the replies cannot be trusted. {doubts[0]}")


def on_server(
    server: Deployment, source: ModelFiles, entries: Sequence[Entry]
) -> dict[Entry, Measured | str]:
    """`source` is the checkpoint that made the claims. Its weights are not loaded."""
    checkpoint = as_checkpoint(source)
    tokenizer, refusals = load_tokenizer(checkpoint), []
    found: dict[Entry, Measured | str] = {}
    with ServedModel(server.settings, server.name, tokenizer, checkpoint.architecture) as model:

        @cache
        def raw_doubts() -> list[str]:
            prompts = [prompt for prompt in model.asked if isinstance(prompt, str)]
            start = len(Encoder(tokenizer).start)
            doubts = examine(model.routes[False], server.settings, prompts, start)
            for doubt in doubts.open:
                warn(doubt)
            return doubts.seen

        for entry in entries:
            work = CHECKS[entry.claim.check].served
            assert callable(work)
            model.asked.clear()
            try:
                result = attempt(work, model, entry, source)
            except Refused as error:  # a server may have only one of the two routes
                refusals.append(error)
                found[entry] = Failure(error)
                continue
            doubts = []
            for chat in sorted({not isinstance(prompt, str) for prompt in model.asked}):
                if chat in model.routes and not isinstance(result, str):
                    doubts += evident_doubts(model.routes[chat], server.settings)
                    doubts += [] if chat else raw_doubts()
            for doubt in doubts:
                warn(doubt)
            found[entry] = result if isinstance(result, str) else _doubted(entry, result, doubts)
        if refusals and not model.has_replied:
            raise refusals[0]
    return found
