"""Prompts in, completions out: the operation behind `tllm generate`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.data.unused import could_matter
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.text.conversations import (
    LIST_FIELDS,
    PROMPT_FIELDS,
    Conversation,
    Message,
    Turn,
    read_conversation,
    with_history,
)
from tllm.ops.core.text.examples import PREVIEWED, Example, Preview
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.steer.profiles import Profile

if TYPE_CHECKING:
    from tllm.ops.core.generation.decoding import EnsembleMember
    from tllm.ops.core.models.model import Model

METRICS = ("prompts", "tokens")
PROMPT_COLUMNS = (*PROMPT_FIELDS, "text", *LIST_FIELDS, "id", "chosen")


def shapes_prompt(name: str) -> bool:
    """Answers and labels are of no use to a reader of prompts, and change none."""
    answers = r"answer|response|reply|completion|output|target|chosen|rejected|label|is_safe|weight"
    return could_matter(name) and not re.search(answers, name)


@dataclass(frozen=True)
class Prompt:
    """Text, or a conversation."""

    content: str | list[Message]
    where: str
    id: str | int | None = None
    template: str | None = None  # a reply with gaps, for a model that fills masks
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the chat template

    @property
    def messages(self) -> list[Message]:
        content = self.content
        return [{"role": "user", "content": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def echo(self) -> dict[str, Any]:
        """How its row of output begins."""
        row: dict[str, Any] = {} if self.id is None else {"id": self.id}
        if isinstance(self.content, str):
            return row | {"prompt": self.content}
        others = {name: value for name, value in self.arguments.items() if name != "tools"}
        row |= {"messages": list(map(dict, self.content))}
        row |= {"tools": self.arguments["tools"]} if "tools" in self.arguments else {}
        return row | ({"chat_template_kwargs": others} if others else {})

    def under(self, system: str | None) -> Prompt:
        """With this system prompt, unless it has its own."""
        if not system or self.messages[0]["role"] == "system":
            return self
        return replace(self, content=[Turn("system", system), *self.messages])


def distinct_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    found = list({prompt.text.strip(): prompt for prompt in prompts}.values())
    if repeats := len(prompts) - len(found):
        warn(f"{repeats} repeated prompt(s) were left out.")
    return found


def read_prompts(source: str) -> list[Prompt]:
    return read_records(source, parse_prompt, PROMPT_COLUMNS, matters=shapes_prompt)


def parse_prompt(record: Record) -> Prompt:
    """What training would have asked. A row's own last reply is left out."""
    label, given = record.label(), record.get("template")
    template = given if isinstance(given, str) else None  # other models ignore the field
    has_prompt = record.has(*PROMPT_FIELDS, *LIST_FIELDS)
    found = read_conversation(record, () if has_prompt else ("chosen",), mask_prompt=False)
    if not found.messages:
        asked = with_history(record, [Turn("user", record.text("prompt", "text"))])
        found = replace(found, messages=tuple(asked))
    found = found.without_reply()
    if not found.messages:
        raise record.refusal("it has a reply and no prompt.")
    if not found.is_one_prompt or record.has(*LIST_FIELDS):
        return Prompt(list(found.messages), record.where, label, template, found.arguments)
    text, subject = found.messages[0]["content"], record.optional_text("subject")
    # A facts file is a prompts file too.
    return Prompt(
        text.replace("{}", subject, 1) if subject else text, record.where, label, template
    )


def encode_prompt(
    encoder: Encoder, prompt: Prompt, chat: bool | None, system: str | None
) -> list[int]:
    messages = prompt.under(system).messages
    is_plain = not (encoder.has_chat_template if chat is None else chat)
    if is_plain and Conversation(prompt.where, tuple(messages), prompt.arguments).is_one_prompt:
        return encoder.plain(prompt.text).ids
    try:
        return encoder.chat(messages, arguments=prompt.arguments)[0].ids
    except InputError as error:
        raise InputError(f"{prompt.where}: {error}".removeprefix(": ")) from error


def complete(
    reference: str | Checkpoint,
    prompts: Sequence[Prompt],
    emit: Callable[[dict[str, Any]], None],
    *,
    sampling: Sampling,
    options: RunOptions,
    chat: bool | None = None,
    system: str | None = None,
    batch_size: int = 16,
    profiles: Sequence[Profile] = (),
    adapt: Callable[[Model], Sequence[EnsembleMember]] | None = None,
) -> Result:
    """Hand one row per prompt to `emit`, in order, as each batch finishes.

    `adapt` may change the model once it is loaded, and gives the voices that speak.
    """
    requirements = parse_requirements(options.require, METRICS)
    if system and chat is False:
        raise InputError("--system needs the chat template. Drop it, or drop --no-chat.")
    checkpoint = (
        open_checkpoint(reference, options.base) if isinstance(reference, str) else reference
    )
    for profile in profiles:
        profile.check_model(checkpoint)

    import torch

    from tllm.ops.core.generation.decoding import ALONE, generate
    from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
    from tllm.ops.steer.steering import Steering

    encoder = Encoder(load_tokenizer(checkpoint))
    encoded = [encode_prompt(encoder, prompt, chat, system) for prompt in prompts]
    context = checkpoint.architecture.context
    refuse_all(
        [
            f"{prompt.where}: the prompt has {len(ids)} tokens; the model takes 1 to {context - 1}."
            for prompt, ids in zip(prompts, encoded, strict=True)
            if not 0 < len(ids) < context
        ]
    )
    if options.dry_run:
        check_loadable(checkpoint, options)
        preview = Preview()
        shown = zip(prompts, encoded[:PREVIEWED], strict=False)
        preview.add(encoder, [Example(ids, [], Sample(p.where)) for p, ids in shown])
        plan = {"model": str(checkpoint.folder), "prompts": len(prompts), "preview": preview.rows}
        return Result(metrics=dict.fromkeys(METRICS), details={"dry_run": True, **plan})
    model = load_model(checkpoint, options)
    ensemble = adapt(model) if adapt else ALONE
    generator = torch.Generator().manual_seed(options.seed)
    steer = Steering(model, [direction for p in profiles for direction in p.directions])
    answers = generate(
        model,
        encoded,
        sampling,
        batch_size=batch_size,
        generator=generator,
        steer=steer,
        ensemble=ensemble,
    )
    tokens = 0
    with progress("Generating", len(prompts)) as advance:
        for prompt, ids, answer in zip(prompts, encoded, answers, strict=True):
            tokens += len(answer)
            cut_off = len(answer) == min(sampling.max_new_tokens, context - len(ids))
            emit(
                prompt.echo
                | ({"system": system} if prompt.under(system) is not prompt else {})
                | {
                    "text": encoder.continuation(ids, answer),
                    "tokens": len(answer),
                    "finish": "length" if cut_off else "stop",
                }
                | ({"steered": steer.applied(ids)} if profiles else {})
            )
            advance(1)
    metrics = {"prompts": len(prompts), "tokens": tokens}
    return Result(metrics=metrics, unmet=unmet(requirements, metrics))
