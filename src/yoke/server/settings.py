"""The server's own settings. Like `EngineConfig`, this table gives the command line its flags."""

import math
import re
from dataclasses import dataclass

from yoke.config import flag, setting
from yoke.errors import StartError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/*?#]+")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str | None = setting(
        None, "the address to listen on; 0.0.0.0 is every IPv4 address (default: 127.0.0.1)"
    )
    port: int = setting(8000, "the port to listen on; 0 picks a free one")
    uds: str | None = setting(None, "a Unix socket to listen on, in place of the host and port")
    root_path: str | None = setting(None, "the path that a proxy serves the API under, such as /llm")
    served_model_name: tuple[str, ...] = setting((), "the model's names in the API (default: MODEL as given)")
    api_key: tuple[str, ...] = setting(
        (), "keys, needed for all but health checks and the page (default: $YOKE_API_KEY or $VLLM_API_KEY)"
    )
    ssl_certfile: str | None = setting(None, "serve HTTPS with this PEM certificate chain")
    ssl_keyfile: str | None = setting(None, "the certificate's private key, if it is in another file")
    ssl_ca_certs: str | None = setting(None, "the authorities that sign clients' certificates")
    ssl_cert_reqs: int = setting(0, "a client's certificate is not asked for (0), optional (1) or needed (2)")
    allowed_origins: tuple[str, ...] = setting((), "the web origins that may call the API (default: none)")
    allowed_methods: tuple[str, ...] = setting((), "the methods that those origins may use (default: all)")
    allowed_headers: tuple[str, ...] = setting((), "the headers that those origins may send (default: all)")
    allow_credentials: bool = setting(False, "let those origins send cookies")
    nul_delimiter: bool = setting(False, "end the objects of a /generate stream with NUL, as vLLM 0.6 did")
    disable_log_stats: bool = setting(False, "print no line of throughput every 10 seconds of work")
    enable_log_requests: bool = setting(False, "print each request's counts and times when it ends")
    shutdown_timeout: float = setting(25.0, "seconds that open requests get to finish after SIGTERM")

    @property
    def prefix(self) -> str:
        """`root_path` with a slash before it and none after, or nothing."""
        return f"/{(self.root_path or '').strip('/')}".rstrip("/")

    @property
    def origins(self) -> list[str]:
        """As browsers spell them."""
        return [origin.lower().rstrip("/") for origin in self.allowed_origins]

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise StartError(f"--port must be from 0 to 65535, not {self.port}.")
        if not all(key.strip() for key in self.api_key):
            raise StartError("--api-key cannot be empty.")
        if not 0 <= self.shutdown_timeout < math.inf:
            raise StartError(f"--shutdown-timeout must be 0 or more seconds, not {self.shutdown_timeout}.")
        if re.search(r"[?#]|//", self.prefix):
            raise StartError(f"--root-path must be a path, such as /llm, not {self.root_path!r}.")
        self._check_tls()
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise StartError(
                    f"--allowed-origins has {origin!r}, which no browser would send. "
                    "An origin is * or a scheme and a host, such as https://example.com:8443."
                )

    def _check_tls(self) -> None:
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise StartError(f"--ssl-cert-reqs must be 0, 1 or 2, not {self.ssl_cert_reqs}.")
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"):
            if getattr(self, name) and not self.ssl_certfile:
                raise StartError(f"{flag(name)} needs --ssl-certfile.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartError("--ssl-cert-reqs needs --ssl-ca-certs, to check the clients' certificates by.")
