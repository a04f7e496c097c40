"""The certificates of HTTPS."""

import ssl
from pathlib import Path

from yoke.config import flag
from yoke.errors import StartError
from yoke.server.settings import ServerConfig


def tls_context(settings: ServerConfig) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        _check_readable(name, getattr(settings, name))
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile or settings.ssl_certfile

    def refuse_to_prompt() -> str:
        raise StartError(f"The key in {key} has a passphrase. Remove it with `openssl pkey`.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        raise StartError(
            f"{certificate} must hold a PEM certificate (--ssl-certfile), and {key} its private key "
            f"(--ssl-keyfile). OpenSSL says: {error}."
        ) from None
    if settings.ssl_ca_certs:
        try:
            context.load_verify_locations(settings.ssl_ca_certs)
        except ssl.SSLError as error:
            raise StartError(
                f"--ssl-ca-certs {settings.ssl_ca_certs} must hold PEM certificates. OpenSSL says: {error}."
            ) from None
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    return context


def _check_readable(name: str, path: str | None) -> None:
    """OpenSSL's own error would not say which of the files is at fault."""
    if path is not None:
        try:
            Path(path).open().close()
        except OSError as error:
            raise StartError(f"Cannot read {flag(name)} {path!r}: {error.strerror}.") from None
