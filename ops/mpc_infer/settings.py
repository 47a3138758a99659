"""The settings of private inference. No torch here."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from tllm.ops.core.settings import (
    Place,
    Settings,
    check_system,
)

Role = Literal["client", "server", "dealer"]
Protocol = Literal["soal", "baseline"]
Silu = Literal["sigma", "soal"]

MARGIN, TIMEOUT = 2.0, 120.0
DEALER_ADDRESS, SERVER_ADDRESS = "127.0.0.1:7461", "127.0.0.1:7462"


class ServeSettings(Settings):
    """The owner's choices."""

    protocol: Protocol = "soal"
    """SOAL's narrow ranges, or wide ones everywhere."""
    silu: Silu = "sigma"
    """SiLU by SIGMA's table, or by SOAL's power and reciprocal. GELU always uses the table."""
    calibration: Place | None = None
    """From `mpc-infer calibrate`. Default: made and cached when needed."""
    margin: Annotated[float, Field(ge=1, le=1000)] = MARGIN
    """Room for values this many times the calibrated ones."""
    exact: bool = False
    """Round exactly, so that results repeat. It is much slower."""
    release_logits: bool = False
    """Allow --score. Logits tell much about the weights."""


class QuerySettings(Settings):
    """The client's choices."""

    max_new_tokens: PositiveInt = 32
    """The longest answer."""
    chat: bool | None = None
    """Apply the chat template. Default: if the model has one."""
    system: str | None = None
    """A system message."""
    pad_answer: bool = False
    """Always run --max-new-tokens, to hide the answer's length."""
    score: bool = False
    """Give the prompt's perplexity, from logits, and no answer."""

    def check(self) -> None:
        check_system(self.system, self.chat)


class Network(Settings):
    """How a process connects. With no `identity` there is no TLS, and only loopback."""

    identity: Place | None = None
    """This role's .pem, for mutual TLS. The .crt files beside it are trusted."""
    timeout: Annotated[float, Field(gt=0, le=86400)] = TIMEOUT
    """Seconds to wait for a silent peer."""
