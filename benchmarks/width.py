"""Each feature through each interface, on a small input and a large one. The large is ten times the usual.

python benchmarks/width.py [part of a case's name ...]

A cell is the tokens that were read and written, a second. `run-batch` is timed without its start.
Images and speculation have benchmarks of their own.
"""

import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from servers import YOKE, post, server

from yoke import LLM, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = re.findall(r"\w+", "the of and to in is that for it as was with be by on not he this are or his from")
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "friends": {"type": "array", "items": {"type": "string"}}},
    "required": ["name", "friends"],
}
TOOLS = [{"type": "function", "function": {"name": f"tool{n}", "parameters": PERSON}} for n in range(2)]
# SmolLM2's width and depth. A token's two experts are as large as SmolLM2's MLP.
MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
}

Body = dict[str, Any]


def text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def plain(words: int = 24, **fields: Any) -> Body:
    return {"prompt": text(words), "max_tokens": 24, "ignore_eos": True, "temperature": 0.8} | fields


def many(**fields: Any) -> Callable[[bool], list[Body]]:
    return lambda large: [plain(**fields) for _ in range(80 if large else 1)]


def with_prefix(large: bool) -> list[Body]:
    prefix = text(512)
    return [plain(prompt=f"{prefix} {text(8)}") for _ in range(80 if large else 2)]


def with_tools(large: bool) -> list[Body]:
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 24, "temperature": 0.8}
    return [{"messages": [{"role": "user", "content": text(8)}]} | fields for _ in range(80 if large else 1)]


@dataclass
class Engine:
    settings: dict[str, Any]
    cases: dict[str, Callable[[bool], list[Body]]]
    shape: dict[str, Any] = field(default_factory=dict)  # for dummy weights, in place of SmolLM2


ENGINES = [
    Engine(
        {},
        {
            "plain": many(),
            "long context": lambda large: [plain(8000 if large else 200)],
            "prefix hits": with_prefix,
            "logprobs": many(logprobs=20),
            "prompt logprobs": many(prompt_logprobs=5),
            "n": lambda large: [plain(n=80 if large else 2)],
            "penalties": many(repetition_penalty=1.2, frequency_penalty=0.5, top_k=50, top_p=0.9),
            "stops": many(stop=[f"never {n}" for n in range(64)]),
            "grammar": many(structured_outputs={"json": PERSON}, ignore_eos=False),
            "tools": with_tools,
        },
    ),
    Engine({"quantization": "int8"}, {"int8": many()}),
    Engine({"quantization": "fp8"}, {"fp8": many()}),
    Engine({"quantization": "awq", "load_format": "dummy"}, {"int4": many()}),
    Engine({"tensor_parallel_size": 2}, {"tp 2": many()}),
    Engine({"pipeline_parallel_size": 2}, {"pp 2": many()}),
    Engine({"load_format": "dummy", "tokenizer": SMOL}, {"2 of 4 experts": many()}, MOE | {"num_experts": 4}),
    Engine(
        {"load_format": "dummy", "tokenizer": SMOL}, {"2 of 32 experts": many()}, MOE | {"num_experts": 32}
    ),
]


def path_of(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def total_tokens(replies: str) -> int:
    return sum(map(int, re.findall(r'"total_tokens": ?(\d+)', replies)))


def by_http(settings: dict[str, Any], loads: list[list[Body]]) -> Iterator[float]:
    async def send(bodies: list[Body]) -> float:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        began = time.perf_counter()
        replies = await asyncio.gather(*(post(port, path_of(body), body | streamed) for body in bodies))
        return 1 / (time.perf_counter() - began) * total_tokens(b"".join(replies).decode())

    with server(*flags(settings)) as (port, _):
        yield from (asyncio.run(send(bodies)) for bodies in loads)


def by_llm(settings: dict[str, Any], loads: list[list[Body]]) -> Iterator[float | None]:
    with LLM(**settings) as llm:
        for bodies in loads:
            if "tool_choice" in bodies[0]:  # `LLM` shows tools to the model, and does not parse calls
                yield None
                continue
            params = SamplingParams(**{name: value for name, value in bodies[0].items() if name != "prompt"})
            began = time.perf_counter()
            outputs = llm.generate([body["prompt"] for body in bodies], params, use_tqdm=False)
            written = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
            yield (written + sum(len(output.prompt_token_ids) for output in outputs)) / (
                time.perf_counter() - began
            )


def by_batch(settings: dict[str, Any], loads: list[list[Body]]) -> Iterator[float | None]:
    for bodies in loads:
        if len(bodies) < 10:  # a start would be nearly all of it
            yield None
            continue
        lines = [{"custom_id": n, "url": path_of(body), "body": body} for n, body in enumerate(bodies)]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in").write_text("\n".join(map(json.dumps, lines)))
            command = [*YOKE, "run-batch", *flags(settings), "-i", "in", "-o", "out"]
            with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
                next(line for line in process.stderr if "KV cache holds" in line)
                began = time.perf_counter()
                process.stderr.read()
            yield total_tokens(Path(folder, "out").read_text()) / (time.perf_counter() - began)


def measure(engine: Engine, names: list[str], folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(engine.shape))
    settings = {"model": str(folder) if engine.shape else SMOL, "speculation": False} | engine.settings
    loads = [[plain()], *(engine.cases[name](large) for name in names for large in (False, True))]
    columns = [list(interface(settings, loads))[1:] for interface in (by_http, by_llm, by_batch)]
    for index, name in enumerate(names):
        cells = [
            f"{rate:.0f}" if (rate := column[2 * index + large]) else ""
            for large in (0, 1)
            for column in columns
        ]
        del cells[2]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    print("| | Small: HTTP | `LLM` | Large: HTTP | `LLM` | `run-batch` |\n|-|-|-|-|-|-|")
    with tempfile.TemporaryDirectory() as folder:
        for engine in ENGINES:
            if names := [name for name in engine.cases if any(part in name for part in sys.argv[1:] or [""])]:
                measure(engine, names, Path(folder))
