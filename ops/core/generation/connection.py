"""JSON over HTTP to a model server: its address, its key, retries and errors. No torch here.

Every --help reads these settings, so the client imports its libraries when it is used.
"""

import ipaddress
import json
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat

from tllm.ops.core.errors import InputError, RunError, TllmError, first_line
from tllm.ops.core.generation.replies import ContextOverflow
from tllm.ops.core.settings import Flag, Settings

KEY_VARIABLE = "TLLM_API_KEY"
_PLAIN_VARIABLE = "TLLM_KEY_OVER_HTTP"
_PASSING = {408, 409, 425, 429, 500, 502, 503, 504}
_REFUSING = {400, 404, 405, 422, 500, 501}
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|prompt is too long", re.IGNORECASE
)
_OURS = {
    "model",
    "messages",
    "prompt",
    "n",
    "seed",
    "stream",
    "max_tokens",
    "max_completion_tokens",
}
_MOST_BYTES = 2**26
_FIRST_WAIT, _LONGEST_WAIT, _CONNECT_SECONDS = 0.5, 60.0, 10.0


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
    def root(self) -> str:
        """The URL that Ollama's own API hangs from."""
        return self.base.removesuffix("/v1")

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False


class Refused(RunError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int = 0, text: str = "") -> None:
        super().__init__(message)
        self.status, self.text = status, text


class Connection:
    """Safe to share between threads."""

    def __init__(self, settings: EndpointSettings) -> None:
        import httpx2

        self._settings, self._closed = settings, threading.Event()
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

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def request(self, url: str, body: Mapping[str, Any] | None, *, once: bool = False) -> Any:
        """POST `body`, or GET if there is none."""
        import httpx2

        try:
            status, _, text = self._retrying(once)(self._exchange, url, body)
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

    def _retrying(self, once: bool) -> Any:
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
            tenacity.stop_after_attempt(1 if once else self._settings.retries + 1),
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
        return Refused(said, status, text) if status in _REFUSING else RunError(said)

    def _safe(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text
