"""What is said to a server and how its reply is read: OpenAI's API, and Ollama's own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from tllm.ops.core.generation.connection import EndpointSettings, Refused
from tllm.ops.core.generation.replies import Flaw
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.conversations import Message

Fields = dict[str, Any]
Asked = str | Sequence[Message]  # only the chat route takes messages

# A field that is left out takes the server's default, or the model's, so each is turned off.
_LLAMA_CPP_OFF = {
    "typical_p": 1.0,
    "top_n_sigma": -1.0,
    "dry_multiplier": 0.0,
    "xtc_probability": 0.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
}
_EXTENSIONS = {"top_k", "min_p", "repetition_penalty", "repeat_penalty", *_LLAMA_CPP_OFF}
# OpenAI's own fields, the least missed first.
_STANDARD = ("logprobs", "presence_penalty", "frequency_penalty", "seed", "top_p", "temperature")
_WITHHELD = {"content_filter", "abort", "error"}
_TIE = 1e-3  # of log-probability


def sampling_fields(sampling: Sampling, seed: int, *, chat: bool) -> Fields:
    """Every sampling setting, under the name that each server has for it."""
    greedy = sampling.temperature == 0
    return {
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": seed,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "top_k": 1 if greedy else 0,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,  # vLLM
        "repeat_penalty": sampling.repetition_penalty,  # llama.cpp and Ollama
        **_LLAMA_CPP_OFF,
        # They show a penalty that the fields above did not turn off.
        **({"logprobs": 1} if greedy and not chat and sampling.repetition_penalty == 1 else {}),
    }


def without_refused(error: Refused, fields: Fields, *, guess: bool) -> set[str]:
    """The fields to leave out of the next try. If the error names none, `guess` at them."""
    if error.status not in {400, 422}:
        return set()
    words = set(re.findall(r"\w+", error.text))
    if named := words & _EXTENSIONS & fields.keys():
        return named
    if "max_tokens" in fields and "max_completion_tokens" in words:
        return {"max_tokens"}
    for name in _STANDARD:
        if name in words and name in fields:
            return {name}
    if not guess:
        return set()
    return _EXTENSIONS & fields.keys() or {"logprobs"} & fields.keys()


@dataclass(frozen=True)
class Response:
    texts: list[str]
    cut: list[bool]
    prompt_tokens: int | None
    completion_tokens: int | None
    flaws: set[Flaw] = field(default_factory=set)
    counts_first_only: bool = False  # of several replies
    fills_context: bool = False  # it writes until the context is full, and raises no error


def out_of_tokens(error: Refused, n: int, limit: int) -> Response | None:
    """OpenAI may report as an error that a model's reasoning used up the limit."""
    if "model output limit was reached" not in error.text:
        return None
    return Response([""] * n, [True] * n, None, n * limit, {Flaw.ONLY_REASONING})


def is_from_ollama(content: Any) -> bool:
    return isinstance(content, dict) and content.get("system_fingerprint") == "fp_ollama"


class Dialect(Protocol):
    url: str

    def body(self, model: str | None, prompt: Asked, n: int, fields: Fields) -> Fields: ...

    def read(self, content: Any) -> Response:
        """A reply of another shape raises what indexing it raises."""


class OpenAIDialect:
    def __init__(self, settings: EndpointSettings, chat: bool) -> None:
        self._extra, self._chat = settings.extra_body, chat
        self.url = settings.base + ("/chat/completions" if chat else "/completions")

    def body(self, model: str | None, prompt: Asked, n: int, fields: Fields) -> Fields:
        several = {"n": n} if n > 1 else {}
        return {"model": model, **_asking(prompt, self._chat), **several, **fields, **self._extra}

    def read(self, content: Any) -> Response:
        choices, usage = content["choices"], content.get("usage") or {}
        if not choices:
            raise ValueError("no choices")
        texts, flaws = [], {Flaw.OLLAMA_PROXIED} if is_from_ollama(content) else set()
        cut = [choice.get("finish_reason") == "length" for choice in choices]
        for choice, is_cut in zip(choices, cut, strict=True):
            withheld = choice.get("finish_reason") in _WITHHELD
            message = choice["message"] if self._chat else {"content": choice["text"]}
            texts.append("" if withheld else _text(message.get("content")))
            if withheld or message.get("refusal"):
                flaws.add(Flaw.WITHHELD)
            elif self._chat and is_cut and not texts[-1]:
                flaws.add(Flaw.ONLY_REASONING)
            if not self._chat and _passed_over_the_likeliest(choice.get("logprobs")):
                flaws.add(Flaw.NOT_GREEDY)
        total = _count(usage.get("completion_tokens"))
        first = (content.get("timings") or {}).get("predicted_n")  # only llama.cpp sends it
        return Response(
            texts,
            cut,
            _count(usage.get("prompt_tokens")),
            total,
            flaws,
            counts_first_only=total == first,
            fills_context=first is not None,
        )


class OllamaDialect:
    """Its /v1 routes wrap every prompt in the chat template, drop the start of a long one, and
    cannot turn off its sampling defaults."""

    _OPTIONS = frozenset({*_STANDARD, "top_k", "min_p", "repeat_penalty"} - {"logprobs"})
    _NOT_OPTIONS = frozenset({"think", "keep_alive", "format", "system", "template"})

    def __init__(self, settings: EndpointSettings, chat: bool) -> None:
        self.url, self._chat = settings.root + ("/api/chat" if chat else "/api/generate"), chat
        extra = dict(settings.extra_body)
        if effort := extra.pop("reasoning_effort", None):
            extra["think"] = effort != "none" and effort
        if isinstance(extra.get("stop"), str):
            extra["stop"] = [extra["stop"]]
        self._extra = {name: extra.pop(name) for name in self._NOT_OPTIONS & extra.keys()}
        self._extra_options = flattened(extra)

    def body(self, model: str | None, prompt: Asked, n: int, fields: Fields) -> Fields:
        options = {name: value for name, value in fields.items() if name in self._OPTIONS}
        limit = fields.get("max_tokens") or fields["max_completion_tokens"]
        options |= {"num_predict": limit} | ({} if self._chat else {"stop": []})
        return {
            "model": model,
            **_asking(prompt, self._chat),
            **({} if self._chat else {"raw": True, "think": False}),
            **dict.fromkeys(("stream", "truncate", "shift"), False),
            "options": options | self._extra_options,
            **self._extra,
        }

    def read(self, content: Any) -> Response:
        text = _text(content["message"]["content"] if self._chat else content["response"])
        cut, flaws = content.get("done_reason") == "length", set()
        if not content["done"]:
            text, flaws = "", {Flaw.WITHHELD}
        elif self._chat and cut and not text:
            flaws = {Flaw.ONLY_REASONING}
        counts = _count(content.get("prompt_eval_count")), _count(content.get("eval_count"))
        return Response([text], [cut], *counts, flaws, fills_context=True)


def flattened(extra: Mapping[str, Any]) -> Fields:
    """--extra-body, with Ollama's `options` among the other fields."""
    fields = dict(extra)
    nested = fields.pop("options") if isinstance(extra.get("options"), Mapping) else {}
    return fields | dict(nested)


def _asking(prompt: Asked, chat: bool) -> Fields:
    if not isinstance(prompt, str):
        return {"messages": list(map(dict, prompt))}
    return {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def _text(content: Any) -> str:
    """Null where a model only reasoned, and a list where its reasoning is one of the parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    if content is not None and not isinstance(content, str):
        raise TypeError("not text")
    return content or ""


def _passed_over_the_likeliest(logprobs: Any) -> bool:
    with suppress(LookupError, TypeError, AttributeError, ValueError):
        return any(chosen < best - _TIE for chosen, best in _chosen_and_best(logprobs))
    return False


def _chosen_and_best(logprobs: Any) -> Iterator[tuple[float, float]]:
    for token in logprobs.get("content") or ():  # llama.cpp uses the layout of chat
        yield token["logprob"], max(top["logprob"] for top in token["top_logprobs"])
    for chosen, tops in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        yield chosen, max(tops.values())
