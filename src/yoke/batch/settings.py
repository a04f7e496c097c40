"""What `yoke run-batch` can be told, beside the engine's settings."""

from dataclasses import dataclass

from yoke.config import flag, setting
from yoke.errors import StartError


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    input_file: str | None = setting(None, "the requests, one JSON object on each line", short="-i")
    output_file: str | None = setting(None, "the results, in the same order", short="-o")
    served_model_name: tuple[str, ...] = setting(
        (), "the model's names in the requests (default: MODEL as given)"
    )

    def __post_init__(self) -> None:
        for name in ("input_file", "output_file"):
            if not (path := getattr(self, name)):
                raise StartError(f"{flag(name)} (-{name[0]}) is needed.")
            if path.startswith(("http://", "https://")):
                raise StartError(f"{flag(name)} must be a local file, and not a URL.")
