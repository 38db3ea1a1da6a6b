"""A TLS port for a Mosquitto on loopback."""

from datetime import datetime, timedelta, timezone
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import SECP256R1, generate_private_key
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from edgefl.harness.brokers import LOOPBACK


def tls_listener(folder: Path, port: int) -> tuple[str, Path]:
    """Returns the broker's settings, and the self-signed certificate for clients to trust."""
    key, name = generate_private_key(SECP256R1()), x509.Name.from_rfc4514_string("CN=broker")
    now, day = datetime.now(timezone.utc), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))]), False)
        .sign(key, SHA256())
    )
    public, private = folder / "broker.pem", folder / "broker.key"
    public.write_bytes(certificate.public_bytes(Encoding.PEM))
    private.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return f"listener {port} {LOOPBACK}\ncertfile {public}\nkeyfile {private}", public
