"""The settings of private inference. No torch here."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import InputError, check_choice, check_range

Role = Literal["client", "server", "dealer"]
Protocol = Literal["soal", "baseline"]
File = str | os.PathLike[str]

DEALER_ADDRESS, SERVER_ADDRESS = "127.0.0.1:7461", "127.0.0.1:7462"


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """The owner's choices. Each field is the flag of the same name."""

    protocol: Protocol = "soal"
    calibration: File | None = None
    margin: float = 2.0
    exact: bool = False
    release_logits: bool = False

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, get_args(Protocol))
        check_range(self, "margin", least=1, most=1000)


@dataclass(frozen=True, kw_only=True)
class QuerySettings:
    """The client's choices."""

    max_new_tokens: int = 32
    chat: bool | None = None
    system: str | None = None
    pad_answer: bool = False
    score: bool = False

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", least=1)
        if self.system and self.chat is False:
            raise InputError("--system needs the chat template. Drop it, or drop --no-chat.")


@dataclass(frozen=True, kw_only=True)
class Network:
    """How a process connects. With no `identity` there is no TLS, and only loopback."""

    identity: File | None = None
    timeout: float = 120.0

    def __post_init__(self) -> None:
        check_range(self, "timeout", above=0, most=86400)
