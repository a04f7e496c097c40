"""The server's own settings. Like `EngineConfig`, this table gives the command line its flags."""

import math
from dataclasses import dataclass

from yoke.config import setting
from yoke.errors import StartError


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = setting("127.0.0.1", "the address to listen on; 0.0.0.0 is every IPv4 address")
    port: int = setting(8000, "the port to listen on; 0 picks a free one")
    served_model_name: tuple[str, ...] = setting((), "the model's names in the API (default: MODEL as given)")
    api_key: tuple[str, ...] = setting(
        (), "bearer tokens, needed everywhere but /health (default: $YOKE_API_KEY or $VLLM_API_KEY)"
    )
    shutdown_timeout: float = setting(25.0, "seconds that open requests get to finish after SIGTERM")

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise StartError(f"--port must be from 0 to 65535, not {self.port}.")
        if not all(key.strip() for key in self.api_key):
            raise StartError("--api-key cannot be empty.")
        if not 0 <= self.shutdown_timeout < math.inf:
            raise StartError(f"--shutdown-timeout must be 0 or more seconds, not {self.shutdown_timeout}.")
