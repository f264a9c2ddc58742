"""A forked child gets a copy of an LLM without its threads. That must be an error, and never a hang."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fork")

PROGRAM = """
import asyncio, gc, os, signal, sys, warnings
from fleetwing import LLM, AsyncLLM, EngineError, SamplingParams

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
folder, blocks = sys.argv[1:]
SHORT = SamplingParams(max_tokens=4, temperature=0)
OPTIONS = {"threads": 2, "quantization": "none", "cache_event_capacity": 8}
CHAT = [{"role": "user", "content": "a"}]
llm, later = LLM(folder, kv_cache_dir=blocks, **OPTIONS), AsyncLLM(folder, **OPTIONS)
expected = llm.generate("a", SHORT)[0].outputs
pin, async_pin = llm.pin_prefix("a b c"), asyncio.run(later.pin_prefix("a b c"))
stream = llm.stream("a", SamplingParams(max_tokens=50, ignore_eos=True))
next(stream)


def calls(model):
    yield lambda: model.generate("a", SHORT)
    yield lambda: model.chat(CHAT, SHORT)
    yield lambda: next(model.stream("a")) if model is llm else anext(model.stream("a"))
    yield lambda: model.pin_prefix("a")
    yield lambda: model.load_adapter("name", "path")
    yield lambda: model.unload_adapter("name")
    yield lambda: model.cache_events(None)
    yield model.profile
    yield model.cache_stats


async def use_the_parents():
    for call in (*calls(llm), *calls(later), lambda: next(stream)):
        try:
            await call()
        except EngineError as error:
            assert "fork" in str(error)
        else:
            raise AssertionError("It was answered")


async def close_the_parents():
    for each in (stream, pin, llm):
        each.close()
    await async_pin.close()
    await later.close()


def drop_the_parents():
    global llm, later, stream, pin, async_pin
    del llm, later, stream, pin, async_pin
    gc.collect()


def use_a_new_one():
    with LLM(folder, **OPTIONS) as own:
        assert own.generate("a", SHORT)[0].outputs == expected


for work in (use_the_parents, close_the_parents, drop_the_parents, use_a_new_one):
    if not (child := os.fork()):
        signal.alarm(30)
        if coroutine := work():
            asyncio.run(coroutine)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, f"{work.__name__} failed or hung"

assert list(stream)[-1].finish_reason == "length" and pin.num_tokens
assert llm.generate("a", SHORT)[0].outputs == expected
"""


def test_a_forked_child_gets_an_error_and_leaves_the_parent_unharmed(tiny_folder, tmp_path):
    command = [sys.executable, "-c", PROGRAM, tiny_folder, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
