"""What each benchmark can be told. These tables give the command line its flags."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

from yoke.config import flag, setting
from yoke.errors import StartError


@dataclass(frozen=True, kw_only=True)
class _Checked:
    def __post_init__(self) -> None:
        for entry in fields(self):
            value, minimum = getattr(self, entry.name), entry.metadata["minimum"]
            if (choices := entry.metadata["choices"]) and value not in choices:
                raise StartError(f"{flag(entry.name)} must be one of {', '.join(choices)}, not {value!r}.")
            if value is not None and minimum is not None and value < minimum:
                raise StartError(f"{flag(entry.name)} must be at least {minimum}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Prompts(_Checked):
    input_len: int = setting(256, "tokens in each random prompt", minimum=1)
    output_len: int = setting(128, "tokens in each reply", minimum=1)
    temperature: float = setting(0.0, "0 is greedy")
    top_p: float = setting(1.0, "the share of probability that is sampled from")


@dataclass(frozen=True, kw_only=True)
class Latency(_Checked):
    batch_size: int = setting(1, "requests that run together", minimum=1)
    num_iters: int = setting(5, "batches to time", minimum=1)


@dataclass(frozen=True, kw_only=True)
class Throughput(_Checked):
    num_prompts: int = setting(64, "requests in all", minimum=1)


@dataclass(frozen=True, kw_only=True)
class Load(_Checked):
    base_url: str = setting("http://127.0.0.1:8000", "the server, with or without /v1")
    endpoint: str = setting(
        "/v1/completions", "the route", choices=("/v1/completions", "/v1/chat/completions")
    )
    model: str | None = setting(None, "the model's name in the API (default: the server's first)")
    api_key: str | None = setting(None, "the server's key")
    num_prompts: int = setting(64, "requests in all", minimum=1)
    max_concurrency: int | None = setting(None, "most requests open at once (default: no limit)", minimum=1)
    request_rate: float = setting(math.inf, "mean arrivals a second, at random (Poisson) times")
    ignore_eos: bool = setting(True, "ask for replies of exactly --output-len; not every server takes this")
    timeout: float = setting(600.0, "seconds of silence after which a request has failed")
    seed: int | None = setting(
        None, "repeats the prompts and arrivals (default: fresh ones, which no cache has)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.request_rate > 0:
            raise StartError(f"--request-rate must be above 0, not {self.request_rate}.")
        if not 0 < self.timeout < math.inf:
            raise StartError(f"--timeout must be above 0 and finite, not {self.timeout}.")
        if not self.base_url.startswith(("http://", "https://")):
            raise StartError(f"--base-url must start with http:// or https://, not {self.base_url!r}.")


@dataclass(frozen=True, kw_only=True)
class Output:
    json: bool = setting(False, "print JSON in place of the table")
    output_json: str | None = setting(None, "also write the JSON to this file")

    def __post_init__(self) -> None:
        if self.output_json and not (folder := Path(self.output_json).parent).is_dir():
            raise StartError(f"--output-json: there is no folder {folder}.")
