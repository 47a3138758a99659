"""The model that an owner tests: a checkpoint, a server, or a file of answers. No torch here."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal
from unicodedata import normalize

from pydantic import Field

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.generation.replies import Backend
from tllm.ops.core.lifecycle.memory import to_generate
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.lifecycle.outputs import output_file
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.ownership.doubts import Doubts, examine
from tllm.ops.core.progress import log, progress, warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, ModelName, Place, Settings
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.storage.publishing import replace_file

Alpha = Annotated[float, Field(gt=0, le=0.5)]

Verdict = Literal["detected", "not detected", "inconclusive"]
_ANSWER_FIELDS = ("text", "answer", "completion", "response", "output", "label")
_LEAST_ANSWERED = 0.9
_QUERY_TOKENS = 64  # about what a query has
_BATCH = 64
_REMEDY = "Get raw, greedy completions some other way, with --export-queries and --answers."


class Suspect(Settings):
    """Give one of these. With an `endpoint`, `model` is the server's name for it."""

    model: ModelName | None = None
    """The suspect: a hub name or a folder."""
    endpoint: EndpointSettings | None = None
    """The server that runs the suspect."""
    answers: DataFile | None = None
    """The suspect's answers to exported queries: `id` and `text`."""

    def check(self) -> None:
        if (self.answers is None) == (self.model is None and self.endpoint is None):
            raise InputError("Name one suspect, with --model, --endpoint or --answers.")

    @property
    def checkpoint(self) -> Place | None:
        return None if self.endpoint else self.model

    def check_queries(self, queries: "Queries", options: RunOptions) -> None:
        """Whatever can be checked without asking."""
        if self.answers is not None:
            read_answers(self.answers, queries)
        elif self.checkpoint is not None:
            open_checkpoint(self.checkpoint, options.base)

    def plan(self, tokens: int, options: RunOptions) -> dict[str, object]:
        """What --dry-run says of asking a checkpoint for so many tokens."""
        if self.checkpoint is None:
            return {}
        checkpoint = open_checkpoint(self.checkpoint, options.base)
        return {"estimate": to_generate(checkpoint, options, _BATCH, tokens, _QUERY_TOKENS)}

    def complete(
        self,
        queries: "Queries",
        tokens: int,
        options: RunOptions,
        start_tokens: int | None = None,
    ) -> tuple[list[str], Doubts]:
        """The greedy continuation of each prompt, given by id. A missing answer is empty.

        `start_tokens` is how many tokens, such as BOS, the owner's tokenizer puts before a prompt,
        if that matters.
        """
        prompts = list(queries.values())
        if self.answers is not None:
            return read_answers(self.answers, queries), Doubts()
        if self.endpoint:
            from tllm.ops.core.generation.endpoint import Endpoint

            with Endpoint(self.endpoint, str(self.model or ""), chat=False) as server:
                answers = _without_echo(ask(server, prompts, tokens), prompts)
                doubts = examine(server, self.endpoint, prompts, start_tokens)
            return answers if doubts.seen else _enough(answers, self.endpoint.base), doubts
        checkpoint = open_checkpoint(self.model or "", options.base)
        from tllm.ops.core.generation.local_replies import (
            LocalBackend,  # torch takes seconds to import
        )

        backend = LocalBackend(checkpoint, options, False, _BATCH)
        return ask(backend, prompts, tokens), Doubts()


def ask(backend: Backend, prompts: Sequence[str], tokens: int) -> list[str]:
    """By length, which wastes little padding and tells a server nothing of the key's order."""
    order = sorted(set(prompts), key=lambda prompt: (len(prompt), prompt))
    found: dict[str, str] = {}
    with progress("Asking", len(order)) as advance:
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            replies = backend.sample(batch, 1, Sampling(tokens), 0)
            found |= {prompt: reply.text for prompt, (reply,) in zip(batch, replies, strict=True)}
            advance(len(batch))
    return [found[prompt] for prompt in prompts]


class Queries(dict[str, str]):
    """A key's prompts, in its order, by id.

    The key's id is public, so an id depends on the prompt's text alone, and not on its place.
    """

    def __init__(self, key_id: str, prompts: Sequence[str]) -> None:
        repeats: Counter[str] = Counter()
        self.exported_as: dict[str, str] = {}  # files of answers may have the ids of 0.1.0
        for at, prompt in enumerate(prompts):
            name = f"q{digest(key_id, prompt, repeats[prompt])[:15]}"
            repeats[prompt] += 1
            self[name] = prompt
            self.exported_as[f"q{digest(key_id, at, prompt)[:15]}"] = name


def _is_queries(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        return set(json.loads(file.readline(2**20))) in ({"id", "prompt"}, {"id", "image"})
    return False


def queries_file(suspect: Suspect | None, place: Place | None, force: bool) -> Path | None:
    """Where to export queries, if that is what the user wants in place of a verdict."""
    if (suspect is None) == (place is None):
        raise InputError("Give one of --model, --endpoint, --answers and --export-queries.")
    if place is None:
        return None
    return output_file(place, (), _is_queries, force=force, flag="--export-queries").path


def export_queries(path: Path, queries: Mapping[str, str], field: str = "prompt") -> Path:
    rows = (json.dumps({"id": name, field: queries[name]}) + "\n" for name in sorted(queries))
    replace_file(path, "".join(rows).encode(), private=True)
    log.info("Whoever sees these queries can filter them. Verify the replies with --answers.")
    return path


def read_answers(source: Place, queries: Queries) -> list[str]:
    """Rows are matched to queries by `id`, or else by `prompt`."""
    by_prompt: dict[str, list[str]] = {}
    for name, prompt in queries.items():
        by_prompt.setdefault(normalize("NFC", prompt).strip(), []).append(name)
    found: dict[str, str] = {}

    def parse(record: Record) -> bool:
        if not record.fields.keys() & set(_ANSWER_FIELDS):
            raise record.refusal("'text' is missing. Add the suspect's answer to each query.")
        label, prompt = record.optional_text("id"), record.optional_text("prompt")
        if label is None and prompt is None:
            raise record.refusal("'id' is missing. Keep the id of each exported query.")
        label = label and queries.exported_as.get(label.strip(), label.strip())
        names = [label] if label else by_prompt.get(str(prompt).strip(), [])
        text = record.optional_text(*_ANSWER_FIELDS) or ""
        for name in (names := [name for name in names if name in queries]):
            if found.setdefault(name, text) != text:
                raise record.refusal("a second, different answer to one query. Keep one.")
        return bool(names)

    known = read_records(source, parse, ("id", *_ANSWER_FIELDS, "prompt"))
    if not found:
        raise InputError(f"{source} answers none of this key's queries. Is it the right --key?")
    if len(found) < _LEAST_ANSWERED * len(queries):
        raise InputError(
            f"{source} answers only {len(found)} of {len(queries)} queries, which is too few for "
            f"a verdict. At least {_LEAST_ANSWERED:.0%} need an answer."
        )
    if strays := known.count(False):
        warn(f"{strays} row(s) of {source} answer no query of this key, and were ignored.")
    if missing := len(queries) - len(found):
        warn(f"{missing} queries have no answer, and count as misses.")
    answers = [found.get(name, "") for name in queries]
    return _enough(_without_echo(answers, queries.values()), source)


def _without_echo(answers: Sequence[str], prompts: Iterable[str]) -> list[str]:
    return [answer.removeprefix(prompt) for answer, prompt in zip(answers, prompts, strict=True)]


def _enough(answers: list[str], source: object) -> list[str]:
    if 2 * (said := sum(bool(answer.strip()) for answer in answers)) < len(answers):
        raise InputError(
            f"{source}: only {said} of {len(answers)} answers hold any text, which is too few "
            "for a verdict."
        )
    return answers


def judged(
    result: Result, verdict: Verdict, reason: str, doubts: Doubts, *, exact: bool = False
) -> Result:
    """Only `detected` passes, unless the user has said with --require what does.

    An `exact` test cannot accuse an innocent model more often for what its server does.
    """
    for doubt in (against := [*doubts.seen, *doubts.open]):
        warn(doubt)
    if verdict == "detected":
        against = [] if exact else doubts.seen
    if against:  # the metrics go too, or --require could pass on them
        verdict, reason = "inconclusive", f"the answers cannot be trusted. {against[0]} {_REMEDY}"
        details = result.details | {"untrusted_metrics": result.metrics}
        result = replace(result, metrics=dict.fromkeys(result.metrics), details=details)
    metrics: dict[str, Any] = {"verdict": verdict} | result.metrics
    said_no = [] if verdict == "detected" else [f"{verdict}: {reason}"]
    failures = [] if current_call().requirements else said_no
    return replace(
        result, metrics=metrics, details={"reason": reason} | result.details, unmet=failures
    )
