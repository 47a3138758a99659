"""Frames over a socket: a kind, a length, then raw words or JSON. Nothing is ever pickled."""

import math
import select
import socket
import ssl
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from tllm.ops.mpc_infer.network.connections import PeerError, socket_failure

M = TypeVar("M", bound=BaseModel)

HEADER = struct.Struct("<cQ")
WORDS, MESSAGE, REFUSAL = b"W", b"M", b"R"
_LONGEST_MESSAGE = 2**18
_PIECE = 2**20
_SLOWEST_BYTES_A_SECOND = 1e5
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def _bytes_of(words: Tensor) -> memoryview:
    return words.view(-1).numpy().data.cast("B")


class Channel:
    """A connection to the process that plays `name`. The receiver knows each size in advance."""

    def __init__(self, connection: socket.socket, name: str, timeout: float) -> None:
        connection.setblocking(False)
        self.connection, self.name, self._timeout = connection, name, timeout
        self.bytes = self.rounds = 0  # both ways, without TLS's own
        self._heard = False

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def send_words(self, words: Tensor) -> None:
        self._move(self._frame(WORDS, _bytes_of(words.cpu().contiguous())), iter(()))

    def receive_words(self, *shape: int) -> Tensor:
        words = torch.empty(shape, dtype=torch.int64)
        self._move([], self._expect(WORDS, _bytes_of(words)))
        return words

    def exchange(self, words: Tensor) -> Tensor:
        """Send and receive at once. One after the other, two large frames would deadlock."""
        theirs = torch.empty_like(words)
        self._move(self._frame(WORDS, _bytes_of(words)), self._expect(WORDS, _bytes_of(theirs)))
        self.rounds += 1
        return theirs

    def send(self, message: BaseModel) -> None:
        self._move(self._frame(MESSAGE, memoryview(message.model_dump_json().encode())), iter(()))

    def receive(self, kind: type[M]) -> M:
        text = bytearray()
        self._move([], self._expect(MESSAGE, text))
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            if any(problem["loc"] == ("version",) for problem in error.errors()):
                raise PeerError(f"The {self.name} runs another version of the protocol.") from None
            raise self._nonsense() from None

    def refuse(self, reason: str) -> None:
        """Say why the connection ends, if the peer still listens."""
        with suppress(OSError):
            self.connection.send(self._frame(REFUSAL, memoryview(reason.encode()[:1000]))[0])

    def _nonsense(self) -> PeerError:
        return PeerError(
            f"The {self.name} sent something that the protocol does not allow here. Check its "
            "address, and that all sides or none have an --identity."
        )

    def _frame(self, kind: bytes, body: memoryview) -> list[memoryview]:
        header = HEADER.pack(kind, len(body))
        return [memoryview(header + body)] if len(body) < 2**16 else [memoryview(header), body]

    def _expect(self, kind: bytes, body: memoryview | bytearray) -> Iterator[memoryview]:
        """The buffers to fill, in turn. A bytearray grows to fit."""
        header = bytearray(HEADER.size)
        yield memoryview(header)
        found, size = HEADER.unpack(header)
        if found == REFUSAL and size <= _LONGEST_MESSAGE:
            yield memoryview(reason := bytearray(size))
            raise PeerError(f"The {self.name} says: {reason.decode(errors='replace')}")
        if isinstance(body, bytearray) and size <= _LONGEST_MESSAGE:
            body.extend(bytes(size))
        if found != kind or size != len(body):
            raise self._nonsense()
        yield memoryview(body)

    def _move(self, outgoing: list[memoryview], incoming: Iterator[memoryview]) -> None:
        connection, wanted = self.connection, next(incoming, None)
        started = active = time.monotonic()
        moved = 0
        while outgoing or wanted is not None:
            before = moved
            try:
                if outgoing:
                    with suppress(*_WOULD_BLOCK):
                        moved += (sent := connection.send(outgoing[0][:_PIECE]))
                        outgoing[:1] = [outgoing[0][sent:]] if sent < len(outgoing[0]) else []
                if wanted:
                    with suppress(*_WOULD_BLOCK):
                        if not (received := connection.recv_into(wanted)):
                            raise ConnectionResetError
                        moved, wanted, self._heard = moved + received, wanted[received:], True
            except OSError as error:
                # TLS 1.3 tells of a refused certificate only after the handshake, if at all.
                unheard = isinstance(connection, ssl.SSLSocket) and not self._heard
                raise socket_failure(self.name, error, unheard=unheard) from None
            while wanted is not None and not wanted:
                wanted = next(incoming, None)
            now = time.monotonic()
            active = now if moved > before else active
            # The second bound stops a peer that drips a byte now and then.
            left = min(active, started + moved / _SLOWEST_BYTES_A_SECOND) + self._timeout - now
            if moved == before:
                reading, writing = [connection] * bool(wanted), [connection] * bool(outgoing)
                if left <= 0 or not any(select.select(reading, writing, [], left)):
                    raise PeerError(
                        f"The {self.name} stalled for {math.ceil(self._timeout)} s. If it is only "
                        "busy or slow, raise --timeout."
                    )
        self.bytes += moved
