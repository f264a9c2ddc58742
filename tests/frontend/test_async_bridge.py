"""What `AsyncLLM` gets from the bridge that it shares with the server."""

import asyncio

import pytest

from fleetwing import AsyncLLM, SamplingParams


@pytest.fixture
def llm(tiny_folder):
    llm = AsyncLLM(tiny_folder, threads=1, max_model_len=512)
    yield llm
    asyncio.run(llm.close())


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def test_a_reader_that_falls_far_behind_gets_every_delta_in_order(llm, submitted):
    async def read_late():
        stream = llm.stream("a", SamplingParams(max_tokens=300, n=2, ignore_eos=True, temperature=1, seed=1))
        first = await anext(stream)
        await asyncio.wrap_future(submitted[0].future)
        return [first, *[delta async for delta in stream]]

    deltas = run(read_late())
    for index, output in enumerate(deltas[-1].result.outputs):
        assert [id for delta in deltas if delta.index == index for id in delta.token_ids] == output.token_ids


def test_one_model_serves_one_event_loop_after_another(llm):
    async def answer():
        return [delta.text async for delta in llm.stream("a", SamplingParams(max_tokens=6, seed=1))]

    assert run(answer()) == run(answer())


def test_an_awaited_result_does_not_wait_for_deltas_to_gather(llm, monkeypatch):
    monkeypatch.setattr("fleetwing.frontend.async_bridge._GATHER_SECONDS", 600)
    [result] = run(llm.generate("a", SamplingParams(max_tokens=50, ignore_eos=True)))
    assert result.outputs[0].finish_reason == "length"
