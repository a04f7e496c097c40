"""Streamed tokens a second through HTTP, with a model that costs next to nothing.

python benchmarks/host_path.py
"""

import asyncio
import json
import resource
import tempfile
import time
from pathlib import Path

import uvloop
from servers import post, server

TOKENS = 400
MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 512,
}
PATHS = {
    "/v1/completions": {"prompt": [1, 2, 3]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


async def measure(port: int, path: str, streams: int) -> None:
    body = PATHS[path] | {"max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    began = time.perf_counter()
    responses = await asyncio.gather(*(post(port, path, body) for _ in range(streams)))
    seconds = time.perf_counter() - began
    assert all(b'"finish_reason":"length"' in response for response in responses)
    events = sum(response.count(b"data: {") for response in responses)
    rate = streams * TOKENS / seconds
    print(f"{path}, {streams} streams: {rate:.0f} tokens/s, in {events / seconds:.0f} events/s")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        flags = ["--load-format", "dummy", "--no-speculation", "--max-num-seqs", 1000]
        with server(folder, *flags, "--chat-template", "{{ messages[0].content }}") as (port, _):
            for path in PATHS:
                for streams in (256, 1000):
                    uvloop.run(measure(port, path, streams))
