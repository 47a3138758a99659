"""The flags of a command that can talk to a server."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tllm.ops.core.errors import InputError

if TYPE_CHECKING:
    from tllm.ops.core.generation.endpoint import EndpointSettings

Url = Annotated[
    str | None,
    Option(
        "--endpoint",
        metavar="URL",
        help="An OpenAI-compatible server; --model is then its name for the model. "
        "A key is read from $TLLM_API_KEY.",
    ),
]
Concurrency = Annotated[int, Option(help="Requests open at once.")]
Retries = Annotated[int, Option(help="Further tries of a failed request, with back-off.")]
Timeout = Annotated[float, Option(help="Seconds that a request may take.")]
ExtraBody = Annotated[
    str | None, Option(metavar="JSON", help="More fields for each request, as a JSON object.")
]


def endpoint_settings(
    url: str | None, concurrency: int, retries: int, timeout: float, extra_body: str | None
) -> "EndpointSettings | None":
    from tllm.ops.core.generation.endpoint import EndpointSettings

    if url is None:
        if extra_body:
            raise InputError("--extra-body is for a server. Add --endpoint, or drop it.")
        return None
    try:
        extra = json.loads(extra_body or "{}")
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise InputError("""--extra-body must be a JSON object, as in '{"top_k": 20}'.""")
    return EndpointSettings(
        url=url, concurrency=concurrency, retries=retries, timeout=timeout, extra_body=extra
    )
