"""`yoke bench serve`: streamed requests to any OpenAI-compatible server."""

from random import Random
from time import perf_counter
from typing import Any

import aiohttp
import msgspec
import uvloop

from yoke.bench.load import Run, Timing, arrival_times, run_waves
from yoke.bench.settings import Load, Prompts
from yoke.errors import YokeError

# Each is one token in the common vocabularies, so prompts have their length without a tokenizer here.
_WORDS = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but have an "
    "they you were their one all we can her has there been if more when will would who so no time people "
    "year way day man world life hand part child eye place work week case point number group problem fact "
    "good new first last long great little own other old right big high small large next early young"
)


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    def has_output(self) -> bool:
        """Many servers open a chat with a chunk that only names the role, before any token is made."""
        return self.delta is None or any(value for name, value in self.delta.items() if name != "role")


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Refusal(Exception):
    """The server answered, but not with a whole reply."""


_FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, _Refusal)
_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def measure_server(plan: Load, prompts: Prompts) -> Run:
    return uvloop.run(_measure(plan, prompts))


async def _measure(plan: Load, prompts: Prompts) -> Run:
    root = plan.base_url.rstrip("/").removesuffix("/v1")
    random, words = Random(plan.seed), _WORDS.split()
    body = {
        "max_tokens": prompts.output_len,
        "temperature": prompts.temperature,
        "top_p": prompts.top_p,
        "stream": True,
        "stream_options": {"include_usage": True},
    } | ({"ignore_eos": True} if plan.ignore_eos else {})

    async def send(timing: Timing) -> None:
        text = " ".join(random.choices(words, k=prompts.input_len))
        prompt = (
            {"messages": [{"role": "user", "content": text}]} if "chat" in plan.endpoint else {"prompt": text}
        )
        timing.input_tokens = prompts.input_len
        try:
            async with session.post(root + plan.endpoint, json=body | prompt | {"model": model}) as response:
                await _read_stream(response, timing)
        except _FAILURES as error:
            timing.error = str(error) or type(error).__name__

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=plan.timeout, sock_read=plan.timeout),
        headers={"Authorization": f"Bearer {plan.api_key}"} if plan.api_key else None,
    ) as session:
        model = plan.model or await _first_model(session, f"{root}/v1/models")
        await send(trial := Timing())  # warms the server, and shows a wrong setting once, not many times
        if trial.error:
            raise YokeError(f"A trial request to {root}{plan.endpoint} failed: {trial.error}")
        arrivals = arrival_times(plan.num_prompts, plan.request_rate, random)
        return await run_waves(send, [arrivals], plan.max_concurrency or plan.num_prompts)


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(url) as response:
            await _check_status(response)
            return msgspec.json.decode(await response.read(), type=_Models).data[0].id
    except (*_FAILURES, IndexError) as error:
        raise YokeError(f"Cannot get a model's name from {url}: {error}") from None


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise _Refusal(f"HTTP {response.status}: {await response.text(errors='replace'):.300}")


async def _read_stream(response: aiohttp.ClientResponse, timing: Timing) -> None:
    await _check_status(response)
    usage, finished = None, False
    async for line in response.content:
        if not line.startswith(b"data:") or (payload := line[5:].strip()) == b"[DONE]":
            continue
        chunk = _decode_chunk(payload)
        if chunk.error:
            raise _Refusal(f"error event: {chunk.error!s:.300}")
        usage = chunk.usage or usage
        for choice in chunk.choices:
            if choice.has_output() or (choice.finish_reason and not timing.arrivals):
                timing.arrivals.append(perf_counter())
            finished = finished or choice.finish_reason is not None
    if not finished:
        raise _Refusal("the stream ended with no finish_reason")
    # A server that reports no usage is taken to send a token in each chunk.
    timing.output_tokens = usage.completion_tokens if usage else len(timing.arrivals)
    timing.input_tokens = usage.prompt_tokens if usage else timing.input_tokens
