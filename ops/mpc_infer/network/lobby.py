"""Accept connections so that one which says nothing holds up no other."""

import socket
from collections.abc import Callable
from contextlib import suppress
from threading import Lock, Thread

_MOST_STRANGERS = 64
_POLL_SECONDS = 0.2

Introduced = Callable[[], None]


class Lobby:
    """A thread attends to each connection. When too many are still strangers, the oldest goes."""

    def __init__(self, attend: Callable[[socket.socket, Introduced], None]) -> None:
        self._attend, self._lock = attend, Lock()
        self._strangers: list[socket.socket] = []

    def run(self, listener: socket.socket, is_done: Callable[[], bool]) -> None:
        listener.settimeout(_POLL_SECONDS)
        while not is_done():
            with suppress(TimeoutError, ConnectionError):
                connection, _ = listener.accept()
                handle = connection.dup()  # TLS takes the socket over
                with self._lock:
                    self._strangers.append(handle)
                    for oldest in self._strangers[:-_MOST_STRANGERS]:
                        with suppress(OSError):
                            oldest.shutdown(socket.SHUT_RDWR)
                Thread(target=self._host, args=(connection, handle), daemon=True).start()

    def _host(self, connection: socket.socket, handle: socket.socket) -> None:
        def introduced() -> None:
            with self._lock, suppress(ValueError):
                self._strangers.remove(handle)
                handle.close()

        try:
            self._attend(connection, introduced)
        finally:
            introduced()
