"""An OpenAI-compatible server, such as vLLM, llama.cpp or Ollama, as a `Backend`. No torch here."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from tllm.ops.core.errors import InputError, RunError, TllmError, suggestion
from tllm.ops.core.generation.connection import Connection, EndpointSettings, Refused
from tllm.ops.core.generation.dialects import (
    Asked,
    Dialect,
    Fields,
    OllamaDialect,
    OpenAIDialect,
    Response,
    is_from_ollama,
    out_of_tokens,
    sampling_fields,
    without_refused,
)
from tllm.ops.core.generation.replies import ContextOverflow, Flaw, Reply
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import log

_CHARACTERS_A_TOKEN = 3
_SEEDS = 2**31 - 1
_MISCOUNT = 1  # servers differ on whether the last token counts
_ENOUGH_SAMPLES = 4


class Endpoint:
    """Safe to share between threads. At most `concurrency` requests are open at once.

    `flaws` gathers each way in which the server has not done as it was asked.
    """

    def __init__(self, settings: EndpointSettings, model: str | None, *, chat: bool = True) -> None:
        from multiprocessing.pool import ThreadPool

        self._settings, self._chat = settings, chat
        self._connection = Connection(settings)
        self._dialect: Dialect = OpenAIDialect(settings, chat)
        # Its threads are daemons, so Ctrl-C does not wait for a slow server.
        self._pool = ThreadPool(settings.concurrency)
        self._honours_n: bool | None = None
        self._refused: set[str] = set()
        self._varied: set[bool] = set()
        self._flaws: set[Flaw] = set()
        self.model = model

    def __enter__(self) -> Self:
        try:
            self.model = self.model or self._only_model()
            if self._is_ollama():
                log.info("The server is Ollama, so tllm uses its own API.")
                self._dialect, self._honours_n = OllamaDialect(self._settings, self._chat), False
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._pool.terminate()

    @property
    def flaws(self) -> list[Flaw]:
        found = self._flaws | ({Flaw.ALIKE} if self._varied == {False} else set())
        return [flaw for flaw in Flaw if flaw in found]

    def sample(
        self, prompts: Sequence[Asked], n: int, sampling: Sampling, seed: int
    ) -> list[list[Reply]]:
        """Asks for `n` at once, and fills up one by one if the server refuses or ignores that."""

        def ask(job: tuple[int, int, int]) -> list[Reply]:
            index, done, count = job
            # Servers count a request's choices up from its seed, so each reply gets its own.
            return self._ask(prompts[index], count, sampling, (seed + index * n + done) % _SEEDS)

        found: list[list[Reply]] = [[] for _ in prompts]
        if n > 1 and self._honours_n is not False:
            found = self._pool.map(ask, [(index, 0, n) for index in range(len(prompts))], 1)
        missing = [
            (i, done, 1) for i, replies in enumerate(found) for done in range(len(replies), n)
        ]
        for (index, *_), replies in zip(missing, self._pool.map(ask, missing, 1), strict=True):
            found[index] += replies
        if n >= _ENOUGH_SAMPLES and sampling.temperature:
            self._varied.update(len({reply.text for reply in replies}) > 1 for replies in found)
        return found

    def _ask(self, prompt: Asked, n: int, sampling: Sampling, seed: int) -> list[Reply]:
        """Up to `n` replies: none if the server will not take that `n`."""
        wanted = sampling_fields(sampling, seed, chat=self._chat)
        try:
            response = self._negotiate(prompt, n, wanted)
            replies = self._replies(response, sampling.max_new_tokens)[:n]
        except Refused:
            if n == 1:
                raise
            replies = []
        if "temperature" in self._refused:
            self._flaws.add(Flaw.TEMPERATURE)
        if "top_p" in self._refused and sampling.top_p < 1:
            self._flaws.add(Flaw.TOP_P)
        penalties = {"repetition_penalty", "repeat_penalty"}
        if penalties <= self._refused and sampling.repetition_penalty != 1:
            self._flaws.add(Flaw.PENALTY)
        if n > 1:
            if len(replies) < n and self._honours_n is not False:
                log.info("The server gives one reply a request, so each is asked for alone.")
            self._honours_n = len(replies) == n and self._honours_n is not False
        return replies

    def _negotiate(self, prompt: Asked, n: int, wanted: Fields) -> Response:
        """Leaves out the fields that the server refuses, and remembers them if that helps."""
        dialect, refused = self._dialect, set(self._refused)
        ours = {k: v for k, v in wanted.items() if k not in self._settings.extra_body}
        while True:
            fields = {name: value for name, value in ours.items() if name not in refused}
            if "max_tokens" in refused:
                fields["max_completion_tokens"] = wanted["max_tokens"]
            try:
                content = self._connection.request(
                    dialect.url, dialect.body(self.model, prompt, n, fields)
                )
            except Refused as error:
                if response := out_of_tokens(error, n, wanted["max_tokens"]):
                    return response
                if not (more := without_refused(error, fields, guess=n == 1)):
                    raise self._with_remedy(error) from None
                refused |= more
                continue
            self._refused.update(refused)
            try:
                return dialect.read(content)
            except (LookupError, TypeError, AttributeError, ValueError):
                raise RunError(
                    f"{self._settings.base} sent no completion. Is it OpenAI-compatible?"
                ) from None

    def _with_remedy(self, error: Refused) -> Refused:
        if error.status != 404:
            return error
        needs = "" if self._chat else " A server that has only chat cannot complete a raw prompt."
        return Refused(f"{error} Check --endpoint and --model.{needs}")

    def _replies(self, response: Response, limit: int) -> list[Reply]:
        texts, cut, total = response.texts, response.cut, response.completion_tokens
        self._flaws.update(response.flaws)
        sizes = [len(text) + 1 for text in texts]
        if total is None:
            self._flaws.add(Flaw.UNCOUNTED)
            total = sum(sizes) // _CHARACTERS_A_TOKEN
        else:
            counted = cut[:1] if response.counts_first_only else cut
            self._check_length(response, counted, total, limit)
            if len(counted) < len(texts):  # one reply a request counts exactly
                self._honours_n, total = False, total * sum(sizes) // sizes[0]
        # Usage covers the whole request, so it is shared out by length.
        marks = [round(total * sum(sizes[:end]) / sum(sizes)) for end in range(len(sizes) + 1)]
        shares = [min(max(marks[i + 1] - marks[i], 1), limit) for i in range(len(texts))]
        return [
            Reply(text, limit if is_cut else share, is_cut, response.prompt_tokens)
            for text, is_cut, share in zip(texts, cut, shares, strict=True)
        ]

    def _check_length(
        self, response: Response, cut: Sequence[bool], total: int, limit: int
    ) -> None:
        if total > len(cut) * (limit + _MISCOUNT):
            self._flaws.add(Flaw.TOO_LONG)
        if total >= sum(cut) * (limit - _MISCOUNT):
            return
        if response.fills_context:  # where vLLM and a local model refuse at the start
            raise ContextOverflow(
                f"{self._settings.base} stopped after {total} of {limit} tokens: its context is "
                "full, or it has a limit of its own."
            )
        self._flaws.add(Flaw.CUT_EARLY)

    def _only_model(self) -> str:
        try:
            listed = self._connection.request(f"{self._settings.base}/models", None)
            names = [str(entry["id"]) for entry in listed["data"]]
        except (KeyError, TypeError, Refused):
            names = []
        if len(names) != 1:
            known = f" {suggestion('', names[:20])}" if names else ""
            raise InputError(f"Name the server's model with --model.{known}")
        return names[0]

    def _is_ollama(self) -> bool:
        """Other servers imitate its routes, so a completion must bear its signature too."""
        base, version = self._settings.base, None
        if base.endswith("/v1"):
            with suppress(TllmError, KeyError, TypeError):
                url = f"{self._settings.root}/api/version"
                version = self._connection.request(url, None, once=True)["version"]
        if version:
            with suppress(Refused):
                body = {"model": self.model, "prompt": "a", "max_tokens": 1}
                return is_from_ollama(self._connection.request(f"{base}/completions", body))
        return False
