"""The engine's settings. This one table gives the command line its flags and `LLM` its keywords."""

from dataclasses import dataclass, field, fields
from typing import Any

from yoke.errors import StartError


def setting(
    default: Any, help: str, *, choices: tuple[str, ...] = (), minimum: int | None = None, short: str = ""
) -> Any:
    return field(
        default=default, metadata={"help": help, "choices": choices, "minimum": minimum, "short": short}
    )


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Names and meanings follow vLLM."""

    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "a Hugging Face model id, or a folder")
    revision: str | None = setting(None, "the branch, tag or commit of a hub model")
    download_dir: str | None = setting(None, "where hub models are kept (default: the Hugging Face cache)")
    dtype: str = setting(
        "auto",
        "auto and bfloat16 run the tuned 16-bit kernels; float32 runs the plain PyTorch reference",
        choices=("auto", "bfloat16", "float32", "float"),
    )
    max_model_len: int | None = setting(
        None, "most tokens in a prompt and its reply (default: the model's, reduced to fit memory)", minimum=2
    )
    max_num_seqs: int = setting(256, "most sequences that run at once", minimum=1)
    max_num_batched_tokens: int = setting(512, "most tokens in a step; longer prompts are chunked", minimum=1)
    max_num_queued_reqs: int = setting(
        4096, "most unfinished sequences; the server answers 503 above it", minimum=1
    )
    block_size: int = setting(64, "tokens in a block of the KV cache, a multiple of 16", minimum=16)
    kv_cache_memory_bytes: int | None = setting(None, "exact size of the KV cache on each device", minimum=1)
    num_gpu_blocks_override: int | None = setting(None, "exact number of blocks in the KV cache", minimum=1)
    gpu_memory_utilization: float = setting(0.9, "largest share of a device's free memory that may be used")
    enable_prefix_caching: bool = setting(True, "reuse the KV of prompts that start alike")
    seed: int | None = setting(None, "makes the requests that bring no seed repeatable, given their order")
    max_logprobs: int = setting(20, "most alternatives that a request may ask for at a position", minimum=0)
    generation_config: str = setting(
        "auto", "source of sampling defaults: auto (the checkpoint), vllm (neutral values) or a folder"
    )
    chat_template: str | None = setting(None, "a Jinja chat template, or its file (default: the model's)")

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, rules = getattr(self, entry.name), entry.metadata
            if rules["choices"] and value not in rules["choices"]:
                raise StartError(
                    f"{flag(entry.name)} must be one of {', '.join(rules['choices'])}, not {value!r}."
                )
            if rules["minimum"] is None or value is None:
                continue
            if not isinstance(value, int) or value < rules["minimum"]:
                raise StartError(
                    f"{flag(entry.name)} must be an integer of at least {rules['minimum']}, not {value!r}."
                )
        if self.block_size % 16:
            raise StartError(f"--block-size must be a multiple of 16, not {self.block_size}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")
