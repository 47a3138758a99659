"""Addresses and sockets: mutual TLS 1.3, or plain TCP on loopback alone. No torch here."""

import ipaddress
import socket
import ssl
from pathlib import Path
from typing import NamedTuple, get_args

from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.progress import warn
from tllm.ops.mpc_infer.settings import Network, Role


class PeerError(RunError):
    """Another process died, stalled, refused or sent nonsense."""


def socket_failure(name: str, error: OSError, *, unheard: bool = False) -> PeerError:
    if isinstance(error, TimeoutError):
        return PeerError(f"The {name} did not answer in time. If it is only busy, raise --timeout.")
    if unheard or (isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)):
        cause = getattr(error, "reason", None) or "it closed the connection"
        return PeerError(
            f"TLS with the {name} failed ({cause}). Each side needs an --identity, "
            "with the other's certificate beside it."
        )
    return PeerError(f"The {name} closed the connection.")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _certificate(path: Path) -> tuple[str, bytes]:
    """Its role, and its DER form."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    from tllm.ops.mpc_infer.network.certificates import role_of

    try:
        found = x509.load_pem_x509_certificate(path.read_text("utf-8-sig").encode())
    except ValueError as error:
        raise InputError(
            f"{path} is not as `tllm mpc-infer certificates` wrote it. Copy it again."
        ) from error
    except OSError as error:
        raise InputError(f"--identity {path}: {error.strerror}.") from error
    if (role := role_of(found)) is None:
        raise InputError(
            f"{path} is not from `tllm mpc-infer certificates --role ROLE`, which each role runs "
            "on its own machine."
        )
    return role, found.public_bytes(Encoding.DER)


class Connector:
    """One process's side of its connections."""

    def __init__(self, role: Role, network: Network) -> None:
        self.role, self.timeout = role, network.timeout
        self._contexts: dict[int, ssl.SSLContext] = {}
        if network.identity is not None:
            self._load(Path(network.identity).expanduser())

    def _load(self, path: Path) -> None:
        """The file holds a key and its certificate. Those of the peers lie beside it."""
        if (holder := _certificate(path)[0]) != self.role:
            raise InputError(f"{path} is the {holder}'s identity. Give {self.role}.pem.")
        peers = [_certificate(file) for file in sorted(path.parent.glob("*.crt"))]
        known = {self.role, *(role for role, _ in peers)}
        if missing := [role for role in get_args(Role) if role not in known]:
            raise InputError(f"No {missing[0]} is trusted. Put its {missing[0]}.crt beside {path}.")
        for side in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER):
            context = self._contexts[side] = ssl.SSLContext(side)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            # A certificate vouches for a role, wherever its holder runs.
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=b"".join(content for _, content in peers))
            try:
                context.load_cert_chain(path, password="")
            except ssl.SSLError as error:
                raise InputError(f"{path} holds no key. Give {self.role}.pem.") from error
        if path.stat().st_mode & 0o077:
            warn(f"Other users can read {path}. Run chmod 600 on it.")

    def address(self, flag: str, text: str) -> Address:
        host, _, port = text.strip().rpartition(":")
        host = "127.0.0.1" if host in {"", "localhost"} else host.strip("[]")
        if not (port.isascii() and port.isdigit() and int(port) < 2**16) or "/" in host:
            raise InputError(f"{flag} {text!r}: write HOST:PORT, such as 127.0.0.1:7461.")
        if not self._contexts and not _is_loopback(host):
            raise InputError(
                f"{flag} {text}: beyond loopback, give --identity, or anyone on the network could "
                "read the secrets. `tllm mpc-infer certificates` makes the files."
            )
        return Address(host, int(port))

    def listen(self, address: Address) -> socket.socket:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            return socket.create_server(address, family=family)
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
            raise InputError(f"--listen {address}: {cause}. Choose another address.") from error

    def connect(self, address: Address, role: Role) -> socket.socket:
        try:
            connection = socket.create_connection(address, self.timeout)
        except OSError as error:
            raise PeerError(
                f"The {role} at {address} cannot be reached ({error.strerror or error}). Start it, "
                f"or correct --{role}."
            ) from None
        connection = self.secure(connection, role, ssl.PROTOCOL_TLS_CLIENT)
        check_role(connection, role)
        return connection

    def secure(
        self, connection: socket.socket, name: str, side: int = ssl.PROTOCOL_TLS_SERVER
    ) -> socket.socket:
        try:
            connection.settimeout(self.timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not self._contexts:
                return connection
            return self._contexts[side].wrap_socket(connection, side == ssl.PROTOCOL_TLS_SERVER)
        except OSError as error:
            connection.close()
            raise socket_failure(name, error) from None


def check_role(connection: socket.socket, role: Role) -> None:
    """A server that could pose as the client would get the client's masks."""
    if isinstance(connection, ssl.SSLSocket):
        subject = (connection.getpeercert() or {}).get("subject", ())
        if (("commonName", role),) not in subject:
            connection.close()
            raise PeerError(f"The peer's certificate is not a {role}'s. Check the addresses.")
