"""One set of TLS identities, under an authority whose key is thrown away."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import get_args

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tllm.ops.mpc_infer.connections import Role

ROLES: tuple[Role, ...] = get_args(Role)
_ISSUER = x509.Name.from_rfc4514_string("CN=tllm mpc-infer authority")
_PEM = serialization.Encoding.PEM


def is_identity(path: Path) -> bool:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes()).issuer == _ISSUER
    except (OSError, ValueError):
        return False


def identities(days: int) -> dict[Role, bytes]:
    """For each role: its key, its certificate and the authority's."""
    signer, now = Ed25519PrivateKey.generate(), datetime.now(UTC)

    def certificate(subject: x509.Name, key: Ed25519PrivateKey) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=_ISSUER,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),  # clocks differ
            not_valid_after=now + timedelta(days=days),
        )
        constraints = x509.BasicConstraints(ca=key is signer, path_length=None)
        return (
            builder.add_extension(constraints, critical=True).sign(signer, None).public_bytes(_PEM)
        )

    authority, found = certificate(_ISSUER, signer), {}
    for role in ROLES:
        key, subject = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string(f"CN={role}")
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        found[role] = key.private_bytes(_PEM, *plain) + certificate(subject, key) + authority
    return found
