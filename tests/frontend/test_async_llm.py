import asyncio

import pytest
import scripted
from dialects import TOOLS
from folders import SMOL

from yoke import (
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineError,
    OverloadedError,
    RequestError,
    RequestOutputKind,
    SamplingParams,
)

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, n=2)


@pytest.fixture(scope="module")
def llm():
    with AsyncLLM(SMOL, max_num_queued_reqs=2) as llm:
        yield llm


async def collect(outputs):
    return [output async for output in outputs]


def test_the_three_output_kinds_agree(llm):
    def run(kind):  # each on a new event loop
        params = SamplingParams(seed=1, n=2, max_tokens=6, ignore_eos=True, logprobs=0, output_kind=kind)
        return asyncio.run(collect(llm.chat([{"role": "user", "content": "Tell a story."}], params)))

    cumulative, deltas, [final] = map(run, RequestOutputKind)
    assert [output.finished for output in cumulative] == [False] * (len(cumulative) - 1) + [True]
    assert len(deltas) > 1
    for whole, grown in zip(final.outputs, cumulative[-1].outputs, strict=True):
        parts = [part for output in deltas for part in output.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == grown.text == whole.text
        assert [token for part in parts for token in part.token_ids] == grown.token_ids == whole.token_ids
        assert len(grown.logprobs) == 6
        assert parts[-1].cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=0.01)


def test_the_queue_is_bounded_and_every_way_of_leaving_frees_it(llm):
    async def main():
        closed = llm.generate("Hi", ENDLESS, "a")
        await anext(closed)
        with pytest.raises(OverloadedError):
            await anext(llm.generate("Hi"))
        with pytest.raises(RequestError, match="in use"):
            await anext(llm.generate("Hi", request_id="a"))
        await closed.aclose()

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(collect(llm.generate("Hi", ENDLESS, "a")), 0.2)

        for delay in (0, 0.2):  # while it is tokenized, and while it runs
            reading = asyncio.create_task(collect(llm.generate("Hi", ENDLESS, "a")))
            await asyncio.sleep(delay)
            await llm.abort("a")
            last = (await reading)[-1]
            assert last.finished and [choice.finish_reason for choice in last.outputs] == ["abort"] * 2

    asyncio.run(main())


def test_an_engine_made_as_in_vllm_calls_tools_and_its_shutdown_fails_open_and_later_requests(tmp_path):
    arguments = AsyncEngineArgs(model=str(scripted.save(tmp_path)), chat_template=scripted.MISTRAL)

    async def main():
        with AsyncLLMEngine.from_engine_args(arguments) as llm:
            await llm.check_health()
            *_, last = await collect(llm.chat([{"role": "user", "content": "@mistral"}], tools=TOOLS))
            assert "[TOOL_CALLS]weather[ARGS]{" in last.outputs[0].text  # though they are special tokens
            outputs = llm.generate("Hi", ENDLESS)
            await anext(outputs)
        for call in (collect(outputs), collect(llm.generate("Hi")), llm.check_health()):
            with pytest.raises(EngineError, match="shut down"):
                await call

    asyncio.run(main())
