"""The engine's settings. This one table gives the command line its flags and `LLM` its keywords."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from decimal import Decimal
from numbers import Integral, Real
from types import NoneType
from typing import Any, get_args, get_origin

from yoke.errors import StartError

MAX_DEVICES = 1024
MAX_SEQUENCES = 65536
_KINDS = {
    bool: (bool, "true or false"),
    int: (Integral, "a 64-bit integer"),
    float: (Real, "a number"),
    str: (str, "a string"),
    dict: (Mapping, "a JSON object"),
}


def setting(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    minimum: int | None = None,
    short: str = "",
    size: bool = False,
) -> Any:
    """A default of `dict` is an empty one. A `size` may also be written as 32k or 32K."""
    rules = {"help": help, "choices": choices, "minimum": minimum, "short": short, "size": size}
    if default is dict:
        return field(default_factory=dict, hash=False, metadata=rules)
    return field(default=default, metadata=rules)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Names and meanings follow vLLM."""

    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "a Hugging Face model id, or a folder")
    revision: str | None = setting(None, "the branch, tag or commit of a hub model")
    tokenizer: str | None = setting(None, "a hub id or a folder with another tokenizer than the model's")
    hf_overrides: dict[str, Any] = setting(dict, "values that replace those of the model's config.json")
    download_dir: str | None = setting(None, "where hub models are kept (default: the Hugging Face cache)")
    load_format: str = setting(
        "auto", "dummy makes up the weights, for benchmarks", choices=("auto", "safetensors", "dummy")
    )
    device: str = setting("auto", "auto is cuda where a GPU is visible", choices=("auto", "cpu", "cuda"))
    dtype: str = setting(
        "auto",
        "auto runs the tuned 16-bit kernels; float16 is for GPUs; float32 runs the plain PyTorch reference",
        choices=("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    quantization: str | None = setting(
        None,
        "int8 or fp8 quantizes a plain checkpoint as it loads (default: the checkpoint's format)",
        short="-q",
    )
    enforce_eager: bool = setting(False, "run a GPU without CUDA graphs")
    max_model_len: int | None = setting(
        None,
        "most tokens in a prompt and its reply (default, auto or -1: the model's, reduced to fit memory)",
        minimum=2,
        size=True,
    )
    allow_long_max_model_len: bool = setting(False, "let --max-model-len pass the positions of a RoPE model")
    max_num_seqs: int = setting(256, "most sequences that run at once", minimum=1)
    max_num_batched_tokens: int = setting(
        0,
        "most tokens in a step; longer prompts are chunked. 0 is 512 on the CPU and 8192 on a GPU",
        minimum=0,
        size=True,
    )
    max_num_queued_reqs: int = setting(
        4096, "most unfinished sequences; the server answers 503 above it", minimum=1
    )
    block_size: int = setting(64, "tokens in a block of the KV cache, a multiple of 16", minimum=16)
    kv_cache_memory_bytes: int | None = setting(
        None, "exact size of the KV cache on each device", minimum=1, size=True
    )
    num_gpu_blocks_override: int | None = setting(None, "exact number of blocks in the KV cache", minimum=1)
    gpu_memory_utilization: float = setting(
        0.9, "how full a GPU may get; on the CPU, the most of the free memory to use"
    )
    enable_prefix_caching: bool = setting(True, "reuse the KV of prompts that start alike")
    speculation: bool = setting(True, "draft tokens from the request's own text; it changes no reply")
    num_speculative_tokens: int = setting(8, "most tokens in a draft", minimum=1)
    seed: int | None = setting(None, "makes the requests that bring no seed repeatable, given their order")
    max_logprobs: int = setting(20, "most alternatives that a request may ask for at a position", minimum=0)
    generation_config: str = setting(
        "auto", "source of sampling defaults: auto (the checkpoint), vllm (neutral values) or a folder"
    )
    override_generation_config: dict[str, Any] = setting(dict, "sampling defaults that replace the source's")
    chat_template: str | None = setting(None, "a Jinja chat template, or its file (default: the model's)")
    default_chat_template_kwargs: dict[str, Any] = setting(
        dict, "variables for the chat template, such as enable_thinking; a request's own come first"
    )
    tool_call_parser: str | None = setting(None, "the format of tool calls (default: the chat template's)")
    reasoning_parser: str | None = setting(None, "the format of reasoning (default: the chat template's)")
    limit_mm_per_prompt: dict[str, Any] = setting(dict, 'most images in a prompt, such as {"image": 4}')
    mm_processor_kwargs: dict[str, Any] = setting(
        dict, 'bounds on a resized image, such as {"max_pixels": 1003520}'
    )
    language_model_only: bool = setting(False, "leave out the vision encoder, and refuse images")
    allow_private_media: bool = setting(False, "fetch image URLs on private and loopback addresses too")

    tensor_parallel_size: int = setting(
        1, "devices that share each layer: any number", minimum=1, short="-tp"
    )
    pipeline_parallel_size: int = setting(1, "stages that the layers are cut into", minimum=1, short="-pp")
    tensor_split: str | None = setting(
        None, "each device's share of a layer, such as 3,1 (default: by free memory)"
    )
    distributed_executor_backend: str | None = setting(
        None,
        "who starts the workers (default: ray if this host has too few devices and a cluster runs, else mp)",
        choices=("mp", "uni", "ray"),
    )
    nnodes: int = setting(1, "hosts that serve together, without Ray", minimum=1, short="-n")
    node_rank: int = setting(0, "this host's number; 0 is the head", minimum=0, short="-r")
    node_devices: int | None = setting(
        None, "devices on this host (default: a share of them, by its cores)", minimum=1
    )
    master_addr: str = setting("127.0.0.1", "the head's address, as the other nodes reach it")
    master_port: int = setting(29501, "the port that nodes join on", minimum=1)
    join_timeout: int = setting(600, "seconds that nodes wait for one another", minimum=1)
    rejoin_timeout: int = setting(30, "seconds to wait for a lost node before going on without it", minimum=0)
    worker_timeout: int = setting(15, "seconds without progress after which workers count as hung", minimum=3)
    max_restarts: int = setting(5, "most restarts of the workers in a row without progress", minimum=0)

    @property
    def devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def float32(self) -> bool:
        return self.dtype in ("float32", "float")

    @property
    def shares(self) -> list[float] | None:
        """`tensor_split` as numbers."""
        if self.tensor_split is None:
            return None
        try:
            shares = [float(share) for share in self.tensor_split.split(",")]
        except ValueError:
            shares = []
        if len(shares) != self.tensor_parallel_size or not all(1e-9 < share < math.inf for share in shares):
            raise StartError(
                f"--tensor-split needs one positive number for each of -tp {self.tensor_parallel_size} "
                f"devices, in a string such as 3,1. It is {self.tensor_split!r}."
            )
        return [share / max(shares) for share in shares]

    def __post_init__(self) -> None:
        for entry in fields(self):
            object.__setattr__(self, entry.name, _checked(entry, getattr(self, entry.name)))
        if self.max_num_seqs > MAX_SEQUENCES:
            raise StartError(f"--max-num-seqs is {self.max_num_seqs}, and the limit is {MAX_SEQUENCES}.")
        if self.block_size % 16:
            raise StartError(f"--block-size must be a multiple of 16, not {self.block_size}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        if not all(type(limit) is int and limit >= 0 for limit in self.limit_mm_per_prompt.values()):
            raise StartError(
                f'--limit-mm-per-prompt takes counts, such as {{"image": 4}}, not {self.limit_mm_per_prompt}.'
            )
        self._check_layout()

    def _check_layout(self) -> None:
        _ = self.shares
        if self.devices > MAX_DEVICES:
            raise StartError(f"-tp times -pp is {self.devices}, and the limit is {MAX_DEVICES} devices.")
        if self.node_rank >= self.nnodes:
            raise StartError(f"--node-rank {self.node_rank} needs --nnodes of at least {self.node_rank + 1}.")
        if self.nnodes > 1 and self.distributed_executor_backend == "ray":
            raise StartError("Ray chooses the nodes itself: leave out --nnodes, or leave out Ray.")
        if self.node_rank == 0 and self.devices < self.nnodes:
            raise StartError(f"Each of the {self.nnodes} nodes needs a device: raise -tp or -pp.")
        if self.master_port > 65535:
            raise StartError(f"--master-port must be at most 65535, not {self.master_port}.")


def _checked(entry: Field[Any], value: Any) -> Any:
    """The value as the plain type that the setting declares, since it will cross to the workers."""
    name, rules, kind = flag(entry.name), entry.metadata, kind_of(entry)
    if value is None and NoneType in get_args(entry.type):
        return None
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if rules["size"] and isinstance(value, str):
        value = _size(name, value)
    family, description = _KINDS[kind]
    fits = isinstance(value, family) and isinstance(value, bool) == (family is bool)
    if not fits or (family is Integral and abs(int(value)) >= 2**63):
        raise StartError(f"{name} must be {description}, not {value!r}.")
    if rules["choices"] and value not in rules["choices"]:
        raise StartError(f"{name} must be one of {', '.join(rules['choices'])}, not {value!r}.")
    if rules["minimum"] is not None and value < rules["minimum"]:
        raise StartError(f"{name} must be an integer of at least {rules['minimum']}, not {value!r}.")
    return _plain_json(name, dict(value)) if kind is dict else kind(value)


def _size(name: str, text: str) -> int:
    if match := re.fullmatch(r"(\d[\d_]{0,30}(?:\.\d{1,18})?)([kmgtKMGT]?)", text.strip()):
        number, unit = match.groups()
        scale = (1024 if unit.isupper() else 1000) ** ("kmgt".index(unit.lower()) + 1 if unit else 0)
        if (size := Decimal(number) * scale) == int(size):
            return int(size)
    raise StartError(
        f"{name} must be a whole number, such as 8192, 32k (32000) or 32K (32768), not {text!r}."
    )


def _plain_json(name: str, value: dict[str, Any]) -> Any:
    def integer(digits: str) -> int:
        if abs(int(digits)) >= 2**63:
            raise ValueError(f"{digits} is not a 64-bit integer")
        return int(digits)

    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode(), parse_int=integer)
    except (TypeError, ValueError, RecursionError) as error:
        raise StartError(f"{name} must hold only what JSON can: {error}.") from None


def kind_of(entry: Field[Any]) -> Any:
    """The type of a setting's value, or of each of its values if it takes several."""
    return dict if get_origin(entry.type) is dict else (get_args(entry.type) or (entry.type,))[0]


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")
