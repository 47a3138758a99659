"""Prompts in, completions out: the operation behind `tllm generate`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tllm.ops.core.checkpoints import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.profiles import Profile
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.records import Record, read_records
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.tokens import Encoder, Message

if TYPE_CHECKING:
    from tllm.ops.core.generation import Voice
    from tllm.ops.core.model import Model

METRICS = ("prompts", "tokens")
_PROMPT_FIELDS = ("prompt", "question", "instruction", "text")
PROMPT_COLUMNS = (*_PROMPT_FIELDS, "messages", "id")


@dataclass(frozen=True)
class Prompt:
    """Text, or a conversation."""

    content: str | list[Message]
    where: str
    id: str | int | None = None
    template: str | None = None  # a reply with gaps, for a model that fills masks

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
        field = "prompt" if isinstance(self.content, str) else "messages"
        return ({} if self.id is None else {"id": self.id}) | {field: self.content}


def distinct_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    found = list({prompt.text.strip(): prompt for prompt in prompts}.values())
    if repeats := len(prompts) - len(found):
        warn(f"{repeats} repeated prompt(s) were left out.")
    return found


def read_prompts(source: str) -> list[Prompt]:
    return read_records(source, parse_prompt, PROMPT_COLUMNS)


def parse_prompt(record: Record) -> Prompt:
    label, given = record.label(), record.get("template")
    template = given if isinstance(given, str) else None  # other models ignore the field
    if record.get("messages") is None:
        text, subject = record.text(*_PROMPT_FIELDS), record.optional_text("subject")
        # A facts file is a prompts file too.
        text = text.replace("{}", subject, 1) if subject else text
        return Prompt(text, record.where, label, template)
    return Prompt(record.messages("messages"), record.where, label, template)


def encode_prompt(
    encoder: Encoder, prompt: Prompt, chat: bool | None, system: str | None
) -> list[int]:
    content = prompt.content
    if isinstance(content, str):
        if not (chat or system or (chat is None and encoder.has_chat_template)):
            return encoder.plain(content).ids
        content = [{"role": "user", "content": content}]
    if system and content[0]["role"] != "system":
        content = [{"role": "system", "content": system}, *content]
    return encoder.chat(content)[0].ids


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
    adapt: Callable[[Model], Sequence[Voice]] | None = None,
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

    from tllm.ops.core.generation import ALONE, generate
    from tllm.ops.core.loading import check_loadable, load_model, load_tokenizer
    from tllm.ops.core.steering import Steering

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
        plan = {"model": str(checkpoint.folder), "prompts": len(prompts)}
        return Result(metrics=dict.fromkeys(METRICS), details={"dry_run": True, **plan})
    model = load_model(checkpoint, options)
    voices = adapt(model) if adapt else ALONE
    generator = torch.Generator().manual_seed(options.seed)
    steer = Steering(model, [direction for p in profiles for direction in p.directions])
    answers = generate(
        model,
        encoded,
        sampling,
        batch_size=batch_size,
        generator=generator,
        steer=steer,
        voices=voices,
    )
    tokens = 0
    with progress("Generating", len(prompts)) as advance:
        for prompt, ids, answer in zip(prompts, encoded, answers, strict=True):
            tokens += len(answer)
            cut_off = len(answer) == min(sampling.max_new_tokens, context - len(ids))
            emit(
                prompt.echo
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
