import asyncio
from contextlib import aclosing

import pytest

from fleetwing import AsyncLLM, EngineError, RequestError, SamplingParams
from fleetwing.backends.cpu.runner import CPURunner

SAMPLED = SamplingParams(max_tokens=6, temperature=1.0, seed=1)
ENDLESS = SamplingParams(ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def run(tiny_folder):
    """Runs a coroutine function on a fresh AsyncLLM."""

    async def main(scenario, options):
        async with AsyncLLM(tiny_folder, threads=1, **options) as llm, asyncio.timeout(60):
            return await scenario(llm)

    return lambda scenario, **options: asyncio.run(main(scenario, options))


async def finish_reason(processor):
    return (await asyncio.wrap_future(processor.future)).outputs[0].finish_reason


def test_answers_equal_those_of_llm(run, llm):
    async def scenario(llm):
        [plain, bad], [chat] = await asyncio.gather(llm.generate(["a", ""], SAMPLED), llm.chat(HI, SAMPLED))
        assert "empty" in bad.error
        assert "".join([delta.text async for delta in llm.stream(HI, SAMPLED)]) == chat.outputs[0].text
        assert (await llm.profile())["prefill"]["total_runs"] > 0
        with pytest.raises(RequestError, match="empty"):
            await anext(llm.stream(""))
        return plain.outputs, chat.outputs

    assert run(scenario) == (llm.generate("a", SAMPLED)[0].outputs, llm.chat(HI, SAMPLED)[0].outputs)


def test_cancelling_a_task_cancels_its_requests(run, submitted, brake):
    async def scenario(llm):
        task = asyncio.create_task(llm.generate(["a", "b"], ENDLESS))
        await asyncio.to_thread(brake.reached.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        brake.released.set()
        return [await finish_reason(processor) for processor in submitted]

    assert run(scenario) == ["cancelled", "cancelled"]


def test_closing_a_stream_cancels_it(run, submitted, brake):
    async def scenario(llm):
        async with aclosing(llm.stream("a", ENDLESS)) as stream:
            await anext(stream)
        brake.released.set()
        return await finish_reason(submitted[0])

    assert run(scenario) == "cancelled"


def test_a_pin_that_nobody_waits_for_is_not_held(run, brake):
    async def scenario(llm):
        blocker = asyncio.create_task(llm.generate("a", SAMPLED))
        await asyncio.to_thread(brake.reached.wait, 60)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.pin_prefix([9] * 40), 0.1)
        brake.released.set()
        await blocker
        with await llm.pin_prefix([8] * 20) as pin:
            return pin.num_tokens, (await llm.cache_stats()).held_blocks

    assert run(scenario) == (20, 1)


def test_closing_a_pin_leaves_the_event_loop_free(run, brake):
    async def scenario(llm):
        async with await llm.pin_prefix([8] * 20) as pin:
            blocker = asyncio.create_task(llm.generate("a", SAMPLED))
            await asyncio.to_thread(brake.reached.wait, 60)
            closing = asyncio.ensure_future(pin.close())
            await asyncio.sleep(0)
            assert not closing.done()
            brake.released.set()
        await blocker
        return pin.num_tokens, (await llm.cache_stats()).held_blocks

    assert run(scenario) == (0, 0)


def test_waiting_for_events_ends_when_the_engine_fails(run, monkeypatch):
    async def scenario(llm):
        await llm.cache_events()
        monkeypatch.setattr(CPURunner, "step", lambda *_: 1 / 0)
        [result] = await llm.generate("a")
        return result.error, await llm.cache_events(None)

    error, events = run(scenario, cache_event_capacity=16)
    assert ("ZeroDivisionError" in error, events) == (True, [])


def test_waiting_for_events_ends_with_one_or_with_the_engine(run):
    async def scenario(llm):
        assert [event.kind for event in await llm.cache_events()] == ["created"]
        assert await llm.cache_events(0.01) == []
        events, _ = await asyncio.gather(llm.cache_events(None), llm.generate([5] * 40, SAMPLED))
        assert events[0].kind == "stored"
        await llm.close()
        await llm.cache_events()
        assert await llm.cache_events(None) == []
        with pytest.raises(EngineError, match="closed"):
            await llm.generate("a")

    run(scenario, cache_event_capacity=16)
