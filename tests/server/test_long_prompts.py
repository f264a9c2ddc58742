"""A prompt costs no more than the context allows, and nothing once its client has left."""

import asyncio
import threading
from contextlib import ExitStack, closing

import pytest

from fleetwing import AsyncLLM, SamplingParams
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.server import handler
from fleetwing.sources.huggingface import HuggingFaceSource

TEXT = "/v1/completions"
CONTEXT = 131_072
HUGE = "Many words make a prompt. " * 290_000  # 7.5 MB
PATIENCE = 60


class Spy:
    """Counts the characters that are tokenized, and can hold the thread that does it."""

    def __init__(self, monkeypatch):
        self.chars, self.holds = 0, False
        self.reached, self.released = threading.Event(), threading.Event()
        encode = Tokenizer.encode

        def counted(tokenizer, text, **options):
            self.chars += len(text)
            if self.holds:
                self.reached.set()
                self.released.wait(PATIENCE)
            return encode(tokenizer, text, **options)

        monkeypatch.setattr(Tokenizer, "encode", counted)


@pytest.fixture
def spy(monkeypatch):
    spy = Spy(monkeypatch)
    yield spy
    spy.released.set()


@pytest.fixture(scope="module")
def wide(serve, tmp_path_factory, smol_folder):
    from support.random_models import save_random_llama

    folder = tmp_path_factory.mktemp("wide")
    save_random_llama(folder, tokenizer_from=smol_folder, vocab_size=49152, max_position_embeddings=CONTEXT)
    with serve(folder=folder, max_model_len=CONTEXT, quantization="none") as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["Hi", HUGE[:3_700_000], HUGE[:3_700_000]]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": HUGE[:7500]}] * 1000}),
        ("/tokenize", {"prompt": HUGE}),
    ],
    ids=["prompts", "messages", "tokenize"],
)
def test_work_stops_at_the_length_of_the_context(wide, spy, path, body):
    response = wide.call("POST", path, body)
    assert spy.chars < 6 * CONTEXT
    assert response.status == 400 and "at least" in response.body["error"]["message"]


def test_so_does_work_on_text_that_makes_few_tokens(wide, spy):
    error = wide.call("POST", "/tokenize", {"prompt": " " * len(HUGE)}).body["error"]
    assert error["code"] == "context_length_exceeded" and "7540000 characters" in error["message"]
    assert spy.chars <= 12 * CONTEXT


def test_a_prompt_that_just_fits_is_tokenized_whole(wide, smol_folder):
    text = HUGE[: 26 * 21_845]
    ids = Tokenizer(HuggingFaceSource(smol_folder)).encode(text)
    assert CONTEXT - 10 < len(ids) < CONTEXT
    assert wide.runtime.renderer.validate(text).ids == ids


def test_tokenize_counts_past_a_small_context(server):
    text = HUGE[: 26 * 4000]
    for body in ({"prompt": text}, {"messages": [{"role": "user", "content": text}]}):
        assert server.call("POST", "/tokenize", body).body["count"] > 6 * 4000


@pytest.mark.parametrize(
    ("path", "prompt"), [("/v1/completions", [HUGE[:20_000]] * 50), ("/tokenize", HUGE)], ids=["many", "one"]
)
def test_work_stops_when_the_client_leaves(wide, spy, path, prompt):
    spy.holds = True
    with closing(wide.send("POST", path, {"prompt": prompt})):
        assert spy.reached.wait(PATIENCE)
        begun = spy.chars
    assert begun < 100_000
    wide.wait_until(lambda: not wide.uvicorn.server_state.tasks)
    spy.released.set()
    # Every worker is idle once all of them can meet.
    for workers in (wide.service._workers, wide.service._large_worker):
        meeting = threading.Barrier(workers._max_workers)
        list(workers.map(meeting.wait, [PATIENCE] * meeting.parties))
    assert spy.chars == begun


def test_work_stops_when_a_task_is_cancelled(tiny_folder, spy):
    async def cancel():
        async with AsyncLLM(tiny_folder, threads=1, quantization="none") as llm:
            spy.chars, spy.holds = 0, True
            task = asyncio.create_task(llm.generate(["Hello"] * 50, SamplingParams(max_tokens=1)))
            await asyncio.to_thread(spy.reached.wait, PATIENCE)
            task.cancel()
            await asyncio.wait([task])
            spy.released.set()

    asyncio.run(cancel())  # This waits for the loop's worker threads.
    assert spy.chars == len("Hello")


def test_large_bodies_take_turns_and_a_small_one_waits_for_none(start, monkeypatch):
    server, entered, released = start(), threading.Semaphore(0), threading.Event()
    prepare = handler.prepare

    def held(runtime, request):
        if len(request.prompts[0]) > 100:
            entered.release()
            released.wait(PATIENCE)
        return prepare(runtime, request)

    monkeypatch.setattr(handler, "prepare", held)
    with ExitStack() as stack:
        stack.callback(released.set)
        large = [
            stack.enter_context(closing(server.send("POST", TEXT, {"prompt": HUGE[:300_000]})))
            for _ in range(5)
        ]
        assert entered.acquire(timeout=PATIENCE)
        server.wait_until(lambda: len(server.service._preparing) == 5)
        with closing(server.send("POST", TEXT, {"prompt": "Once", "max_tokens": 1})) as small:
            assert small.getresponse().status == 200
        assert not entered.acquire(blocking=False)
        released.set()
        assert [each.getresponse().status for each in large] == [400] * 5


def test_a_prompt_has_no_more_characters_than_the_memory_pays_for(start):
    server = start(max_model_len=1 << 20, attention_window=64, memory="600MiB")
    with closing(server.send("POST", TEXT, {"prompt": " " * 1_100_000})) as refused:
        assert "the server's memory allows 1000000" in refused.getresponse().read().decode()
