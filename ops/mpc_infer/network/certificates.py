"""A role's TLS identity. Its key stays where it was made, and only its certificate travels."""

import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tllm.ops.mpc_infer.settings import Role

_MAKER = "tllm mpc-infer"
_PEM = serialization.Encoding.PEM


def role_of(certificate: x509.Certificate) -> str | None:
    """None unless `identity` made it."""
    names = {attribute.rfc4514_attribute_name: attribute.value for attribute in certificate.subject}
    return str(names.get("CN")) if names.get("O") == _MAKER else None


def is_own(path: Path) -> bool:
    try:
        return role_of(x509.load_pem_x509_certificate(path.read_bytes())) is not None
    except (OSError, ValueError):
        return False


def identity(role: Role, days: int) -> tuple[bytes, bytes]:
    """A new key, and its self-signed certificate, which can vouch for no other."""
    key, now = Ed25519PrivateKey.generate(), datetime.now(UTC)
    # TLS finds a trusted certificate by its name, so two clients' must differ.
    name = x509.Name.from_rfc4514_string(f"CN={role},OU={secrets.token_hex(8)},O={_MAKER}")
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),  # clocks differ
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(_PEM, *plain), builder.sign(key, None).public_bytes(_PEM)
