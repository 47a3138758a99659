"""A client for an OpenAI-compatible server, such as vLLM or llama.cpp. No torch here.

Every --help reads these settings, so the client imports its libraries when it is used.
"""

import ipaddress
import json
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat

from tllm.ops.core.errors import InputError, RunError, TllmError, first_line, suggestion
from tllm.ops.core.generation.replies import ContextOverflow, Reply
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import log
from tllm.ops.core.settings import Flag, Settings

KEY_VARIABLE = "TLLM_API_KEY"
_PLAIN_VARIABLE = "TLLM_KEY_OVER_HTTP"
_PASSING = {408, 409, 425, 429, 500, 502, 503, 504}
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|prompt is too long", re.IGNORECASE
)
_OURS = {"model", "messages", "prompt", "n", "seed", "stream", "max_tokens"}
_MOST_BYTES = 2**26
_FIRST_WAIT, _LONGEST_WAIT, _CONNECT_SECONDS = 0.5, 60.0, 10.0
_CHARACTERS_A_TOKEN = 3
_SEEDS = 2**31 - 1


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise InputError("""--extra-body must be a JSON object, as in '{"top_k": 20}'.""")


class EndpointSettings(Settings):
    """An OpenAI-compatible server, and how it is called."""

    url: Annotated[str, Flag("URL", name="endpoint")]
    """An OpenAI-compatible server; --model is then its name for the model. A key is read from
    $TLLM_API_KEY."""
    concurrency: Annotated[int, Field(gt=0, le=256)] = 8
    """Requests open at once."""
    retries: NonNegativeInt = 4
    """Further tries of a failed request, with back-off."""
    timeout: PositiveFloat = 300.0
    """Seconds that a request may take."""
    extra_body: Annotated[
        Mapping[str, Any], Flag("JSON", repeatable=False, parse=_json_object, needs="endpoint")
    ] = {}
    """More fields for each request, as a JSON object."""

    def check(self) -> None:
        try:
            parts = urlsplit(self.url)
            usable = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InputError("--endpoint must be a URL such as http://127.0.0.1:8000/v1.")
        if parts.username or parts.password or parts.query:
            raise InputError(f"--endpoint takes no key or query. Put a key in ${KEY_VARIABLE}.")
        if taken := _OURS & self.extra_body.keys():
            raise InputError(f"--extra-body cannot set '{min(taken)}', which tllm sets itself.")

    @property
    def base(self) -> str:
        """The URL that /models and /completions hang from."""
        url = re.sub(r"(/chat)?/completions$", "", self.url.rstrip("/"))
        return url if urlsplit(url).path else f"{url}/v1"

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False


class _Refused(RunError):
    """The server answered, with an error."""


class Endpoint:
    """Safe to share between threads. At most `concurrency` requests are open at once."""

    def __init__(self, settings: EndpointSettings, model: str | None, *, chat: bool = True) -> None:
        from multiprocessing.pool import ThreadPool

        import httpx2

        self._settings, self._chat = settings, chat
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"${KEY_VARIABLE} holds spaces or odd characters. Set it again.")
        exposed = self._key and urlsplit(settings.url).scheme == "http" and not settings.is_local
        if exposed and os.environ.get(_PLAIN_VARIABLE) != "1":
            raise InputError(
                f"${KEY_VARIABLE} would travel unencrypted. Use an https:// endpoint, or on a "
                f"network that you trust, set {_PLAIN_VARIABLE}=1."
            )
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(
                settings.timeout, connect=min(settings.timeout, _CONNECT_SECONDS)
            ),
            limits=httpx2.Limits(max_connections=None),
            trust_env=not settings.is_local,  # a proxy would reach its own loopback, not ours
        )
        # Its threads are daemons, so Ctrl-C does not wait for a slow server.
        self._pool, self._closed = ThreadPool(settings.concurrency), threading.Event()
        self._honours_n: bool | None = None
        self.model, self.tokens_estimated = model, False

    def __enter__(self) -> Self:
        try:
            self.model = self.model or self._only_model()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._pool.terminate()
        self._client.close()

    def sample(
        self, prompts: Sequence[str], n: int, sampling: Sampling, seed: int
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
        return found

    def _ask(self, prompt: str, n: int, sampling: Sampling, seed: int) -> list[Reply]:
        """Up to `n` replies: none if the server will not take that `n`."""
        body = {
            "model": self.model,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": seed,
            **({"n": n} if n > 1 else {}),
            **self._settings.extra_body,
        }
        asked = {"messages": [{"role": "user", "content": prompt}]}
        path = "/chat/completions" if self._chat else "/completions"
        try:
            content = self._request(path, body | (asked if self._chat else {"prompt": prompt}))
            replies = self._replies(content, sampling.max_new_tokens)[:n]
        except _Refused:
            if n == 1:
                raise
            replies = []
        if n > 1:
            if len(replies) < n and self._honours_n is not False:
                log.info("The server gives one reply a request, so each is asked for alone.")
            self._honours_n = len(replies) == n and self._honours_n is not False
        return replies

    def _replies(self, content: Any, limit: int) -> list[Reply]:
        try:
            choices = content["choices"]
            texts = [(c["message"]["content"] if self._chat else c["text"]) or "" for c in choices]
            cut = [choice.get("finish_reason") == "length" for choice in choices]
            total = (content.get("usage") or {}).get("completion_tokens")
            first_only = total == (content.get("timings") or {}).get("predicted_n")
            sound = texts and all(isinstance(text, str) for text in texts)
        except (KeyError, TypeError, AttributeError):
            sound = False
        if not sound:
            raise RunError(f"{self._settings.base} sent no completion. Is it OpenAI-compatible?")
        sizes = [len(text) + 1 for text in texts]
        if not isinstance(total, int) or total < 1:
            self.tokens_estimated, total = True, sum(sizes) // _CHARACTERS_A_TOKEN
        elif first_only and len(texts) > 1:  # llama.cpp; one reply a request counts exactly
            self._honours_n, total = False, total * sum(sizes) // sizes[0]
        # Usage covers the whole request, so it is shared out by length.
        marks = [round(total * sum(sizes[:end]) / sum(sizes)) for end in range(len(sizes) + 1)]
        return [
            Reply(text, limit if cut[i] else min(max(marks[i + 1] - marks[i], 1), limit), cut[i])
            for i, text in enumerate(texts)
        ]

    def _only_model(self) -> str:
        try:
            names = [str(entry["id"]) for entry in self._request("/models", None)["data"]]
        except (KeyError, TypeError, _Refused):
            names = []
        if len(names) != 1:
            known = f" {suggestion('', names[:20])}" if names else ""
            raise InputError(f"Name the server's model with --model.{known}")
        return names[0]

    def _request(self, path: str, body: Mapping[str, Any] | None) -> Any:
        import httpx2

        url = self._settings.base + path
        try:
            status, _, text = self._retrying()(self._exchange, url, body)
        except httpx2.TimeoutException:
            raise RunError(f"{url} did not answer in time. Check it, or raise --timeout.") from None
        except httpx2.HTTPError as error:
            cause = self._safe(first_line(error))
            raise RunError(f"{url} cannot be reached ({cause}). Is the server running?") from None
        if status != 200:
            raise self._failure(url, status, text)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise RunError(f"{url} did not send JSON. Is it OpenAI-compatible?") from None

    def _retrying(self) -> Any:
        import httpx2
        import tenacity

        jitter = tenacity.wait_random_exponential(_FIRST_WAIT / 2, _LONGEST_WAIT)
        back_off = tenacity.wait_exponential(_FIRST_WAIT, _LONGEST_WAIT) + jitter

        def wait(state: Any) -> float:
            asked = "" if state.outcome.failed else state.outcome.result()[1]
            return min(float(asked) if asked.isdecimal() else back_off(state), _LONGEST_WAIT)

        def sleep(seconds: float) -> None:
            if self._closed.wait(seconds):
                raise RunError("The endpoint was closed.")

        return tenacity.Retrying(
            sleep,
            tenacity.stop_after_attempt(self._settings.retries + 1),
            wait,
            tenacity.retry_if_exception_type(httpx2.HTTPError)
            | tenacity.retry_if_result(lambda r: r[0] in _PASSING and not _OVERFLOW.search(r[2])),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )

    def _exchange(self, url: str, body: Mapping[str, Any] | None) -> tuple[int, str, str]:
        """The status, the Retry-After header and the text."""
        from httpx2 import ReadTimeout

        deadline, data = time.monotonic() + self._settings.timeout, bytearray()
        with self._client.stream("POST" if body else "GET", url, json=body) as response:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > _MOST_BYTES:
                    raise RunError(f"{url} sent more than {_MOST_BYTES >> 20} MiB in one reply.")
                if time.monotonic() > deadline:  # a trickle never trips the read timeout
                    raise ReadTimeout("too slow")
        wait = response.headers.get("Retry-After", "")
        return response.status_code, wait, data.decode(errors="replace")

    def _failure(self, url: str, status: int, text: str) -> TllmError:
        said = f"{url} answered {status}: {' '.join(self._safe(text).split())[:300]}"
        if status in {401, 403}:
            return InputError(f"{said} Check ${KEY_VARIABLE}.")
        if status >= 400 and _OVERFLOW.search(text):
            return ContextOverflow(said)
        if 300 <= status < 400:
            return RunError(f"{url} redirects, and tllm does not follow. Give the final URL.")
        return _Refused(said) if status in {400, 404, 405, 422, 500, 501} else RunError(said)

    def _safe(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text
