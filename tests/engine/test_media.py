"""Media in the engine, on a model whose every answer depends on each overlaid value and each shift."""

import threading
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from engine.history_runner import PATIENCE, Collector, HistoryRunner, ask, right_answer, start_engine

from fleetwing.backends.step import NO_ADAPTER
from fleetwing.config import EngineConfig
from fleetwing.errors import RequestError
from fleetwing.ir.ops import Linear, Value
from fleetwing.ir.program import Graph
from fleetwing.models.media import EncoderInput, MediaSpan
from fleetwing.sources.adapters import Adapter, LoRAFactors

PLACEHOLDER = 7
TOWER = Graph((Linear(Value(1, 1), Value(0, 1), (), modules=("tower",)),), taps=(Value(1, 1),))


def mixed(token, value, shift):
    return 2000 + hash((token, int(value), *map(int, shift))) % 10**6


class SeeingRunner(HistoryRunner):
    """An encoder's run takes a second on its clock, and a step a millisecond."""

    encodes_concurrently = False

    def __init__(self):
        super().__init__()
        self.now, self.events = 0.0, []

    def clock(self):
        return self.now

    def encode(self, input, adapter=NO_ADAPTER):
        self.now += 1
        self.events.append("encode")
        return input.features + self.adapters.get(adapter, 0)

    def step(self, step):
        self.now += 0.001
        self.events.append("step")
        values = np.zeros(len(step.token_ids))
        if step.overlay:
            values[step.overlay.rows] = step.overlay.values[:, 0]
        shifts = np.zeros((len(values), 3)) if step.shifts is None else step.shifts
        return super().step(replace(step, token_ids=list(map(mixed, step.token_ids, values, shifts))))


class SlowSeeingRunner(SeeingRunner):
    """Pieces of more than 40 tokens are large, and their runs last until `release` is set."""

    encodes_concurrently = True

    def __init__(self):
        super().__init__()
        self.entered, self.release = threading.Semaphore(0), threading.Event()

    def encoding_bytes(self, tokens):
        return int(tokens > 40)

    def encode(self, input, adapter=NO_ADAPTER):
        if input.rows > 40:
            self.entered.release()
            assert self.release.wait(PATIENCE)
        return super().encode(input, adapter)

    def close(self):
        self.events.append("close")


def media_span(start, content, grid=(5, 8)):
    length = grid[0] * grid[1]
    features = (100 * content + np.arange(length, dtype=np.float32))[:, None]
    load = lambda: EncoderInput(features=features)  # noqa: E731
    return MediaSpan(
        start=start, length=length, digest=b"%16d" % content, load=load, grid=grid, opens_image=True
    )


def about(*contents, grid=(5, 8), question=(4, 5, 6), max_tokens=4, **fields):
    prompt, media = [1, 2], []
    for content in contents:
        media.append(media_span(len(prompt), content, grid))
        prompt += [PLACEHOLDER] * media[-1].length + [3]
    return ask([*prompt, *question], max_tokens, media=media, **fields)


def expected(runner, request, offset=0):
    """One token at a time, with positions counted out as Qwen2-VL defines them."""
    values, places, position = [0] * len(request.prompt), [], 0
    starts = {each.start: each for each in request.media}
    while len(places) < len(request.prompt) + request.max_tokens:
        if each := starts.get(len(places)):
            values[each.start : each.end] = each.load().features[:, 0] + offset
            places += [(position, position + y, position + x) for y, x in np.ndindex(each.grid)]
        else:
            places.append((position,) * 3)
        position = max(places[-1]) + 1
    shifts = np.array(places) - np.arange(len(places))[:, None]
    seen, answer = list(map(mixed, request.prompt, values, shifts)), []
    while len(answer) < request.max_tokens:
        answer += right_answer(runner, replace(request, prompt=seen, max_tokens=1))
        seen.append(mixed(answer[-1], 0, shifts[len(seen)]))
    return answer


def run(engine, *requests):
    collectors = [Collector() for _ in requests]
    engine.submit(list(zip(requests, collectors, strict=True)))
    assert all(collector.outcome for collector in collectors)
    return collectors


def check(engine, runner, *requests, offset=0):
    collectors = run(engine, *requests)
    assert [each.tokens for each in collectors] == [expected(runner, each, offset) for each in requests]
    return [each.outcome.num_cached_tokens for each in collectors]


@pytest.fixture
def start():
    with ExitStack() as cleanup:

        def start(model=SeeingRunner, **options):
            runner = model()
            engine = start_engine(runner, EngineConfig(**options), 1024, runner.clock, encoder=TOWER)
            cleanup.callback(engine.close)
            return engine, runner

        yield start


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("step_tokens", [1, 13, 512])
def test_any_chunking_gives_the_answer_and_encodes_each_span_once(start, step_tokens, caching):
    engine, runner = start(max_step_tokens=step_tokens, prefix_caching=caching)
    check(engine, runner, about(1, 2), about(), about(3, 4, 5, grid=(2, 1)), about(6))
    assert runner.events.count("encode") == 6
    check(engine, runner, about(6))
    assert runner.events.count("encode") == 7 - caching


def test_preempted_sequences_resume_with_their_images(start):
    engine, runner = start(kv_cache_tokens=256, prefix_caching=False)
    check(engine, runner, *(about(content, 9, max_tokens=60) for content in (1, 2, 3)))
    assert engine.cache_stats().preemptions


def test_blocks_and_outputs_are_shared_by_content_alone(start):
    engine, runner = start()
    check(engine, runner, about(1, 2))
    assert check(engine, runner, about(1, 2, question=[9, 9])) == [84]
    assert check(engine, runner, about(2, 1)) == [2]
    assert check(engine, runner, about(1, 2, grid=(8, 5))) == [2]
    assert runner.events.count("encode") == 2
    assert check(engine, runner, about(1, cache_salt="other")) == [0]
    assert runner.events.count("encode") == 3


def test_only_an_adapter_of_the_encoder_has_outputs_of_its_own(start):
    engine, runner = start()
    factors = LoRAFactors(np.zeros((1, 1)), np.zeros((1, 1)))
    check(engine, runner, about(1))
    check(engine, runner, about(1, adapter=engine.load_adapter(Adapter({"decoder": factors}, b"5"))))
    assert runner.events.count("encode") == 1
    check(engine, runner, about(1, adapter=engine.load_adapter(Adapter({"tower": factors}, b"6"))), offset=6)


def test_streams_go_on_between_tiles_whose_time_is_kept_apart(start):
    engine, runner = start()
    check(engine, runner, about(max_tokens=20), about(1, 2, 3), about(4, 5))
    assert runner.events[:10] == ["encode", "step"] * 5
    assert engine.status().predictor_error < 1
    profile = engine.profile()
    assert profile["prefill"]["average_time_per_run_ms"] < 10
    assert profile["multimodal"] == {
        "total_runs": 2,
        "total_images": 5,
        "total_image_tokens": 200,
        "average_time_per_token_ms": pytest.approx(25),
    }
    assert profile["stages"][-1]["stage_id"] == "multimodal_processing"


def test_a_span_that_fails_to_load_ends_only_its_request_and_leaves_no_block(start):
    def load():
        raise RequestError("The image is cut short")

    engine, runner = start()
    good = about(1, 2)
    bad, other = run(
        engine, replace(good, media=[good.media[0], replace(good.media[1], load=load)]), about(3)
    )
    assert (bad.outcome.error, bad.tokens) == ("The image is cut short", [])
    assert other.tokens == expected(runner, about(3))
    assert engine.cache_stats().held_blocks == 0
    assert check(engine, runner, good) == [43]


def test_a_pin_holds_an_image(start):
    engine, runner = start()
    request = about(1, 2)
    with engine.pin(request.prompt[:84], None, media=tuple(request.media)).result(PATIENCE):
        assert check(engine, runner, request) == [84]


def test_the_oldest_outputs_make_way(start, monkeypatch):
    monkeypatch.setattr("fleetwing.engine.memory._ENCODED_ROWS", 80)
    engine, runner = start()
    for contents, encoded in ((1, 2), 2), ((2, 3), 3), ((3, 2), 3), ((3, 1), 4):
        check(engine, runner, about(*contents))
        assert runner.events.count("encode") == encoded


def test_others_go_on_while_images_are_decoded_and_only_two_huge_ones_are_held(start):
    engine, runner = start(max_step_tokens=32)
    futures = {}

    def slow(content):
        request = about(content)
        prefetch = lambda: futures.setdefault(content, Future())  # noqa: E731
        return replace(request, media=[replace(request.media[0], prefetch=prefetch, resized_bytes=1 << 40)])

    requests, collectors = list(map(slow, range(3))), [Collector() for _ in range(3)]
    for each in zip(requests, collectors, strict=True):
        engine.submit([each])
    check(engine, runner, about(max_tokens=20))
    check(engine, runner, about(question=range(200)))  # longer than theirs, so it would not pass as short
    assert "encode" not in runner.events
    assert futures.keys() == {0, 1}
    for content in (1, 2, 0):
        futures.setdefault(content, Future()).set_result(None)
        assert collectors[content].outcome
        assert collectors[content].tokens == expected(runner, requests[content])


def begin(engine, request):
    [id] = engine.submit([(request, collector := Collector())])
    return id, collector


@pytest.mark.parametrize("step_tokens", [13, 512])
@pytest.mark.parametrize("caching", [True, False])
def test_text_and_small_images_are_answered_while_a_large_one_is_encoded(start, step_tokens, caching):
    engine, runner = start(SlowSeeingRunner, max_step_tokens=step_tokens, prefix_caching=caching)
    requests = [about(1, 2, grid=(10, 10)), about(3, grid=(10, 10))]
    collectors = [begin(engine, each)[1] for each in requests]
    assert runner.entered.acquire(timeout=PATIENCE)
    check(engine, runner, about(max_tokens=20))
    check(engine, runner, about(4))
    assert not runner.entered.acquire(blocking=False)  # The budget has room for one large run.
    runner.release.set()
    assert all(each.outcome for each in collectors)
    assert [each.tokens for each in collectors] == [expected(runner, each) for each in requests]
    assert runner.events.count("encode") == 4


def test_a_run_outlives_its_request_with_its_adapter_and_serves_the_next_try(start):
    engine, runner = start(SlowSeeingRunner)
    factors = {"tower": LoRAFactors(np.zeros((1, 1)), np.zeros((1, 1)))}
    first = engine.load_adapter(Adapter(factors, b"6"))
    id, collector = begin(engine, about(1, grid=(10, 10), adapter=first))
    assert runner.entered.acquire(timeout=PATIENCE)
    engine.cancel(id)
    assert collector.outcome.finish_reason == "cancelled"
    engine.unload_adapter(first)
    assert engine.load_adapter(Adapter(factors, b"7")).slot != first.slot
    runner.release.set()
    again = engine.load_adapter(Adapter(factors, b"6"))
    check(engine, runner, about(1, grid=(10, 10), adapter=again), offset=6)
    assert runner.events.count("encode") == 1
    assert first.slot not in runner.adapters


def test_the_runner_is_closed_only_after_a_run(start):
    engine, runner = start(SlowSeeingRunner)
    _, collector = begin(engine, about(1, grid=(10, 10)))
    assert runner.entered.acquire(timeout=PATIENCE)
    (closing := threading.Thread(target=engine.close)).start()
    assert collector.outcome.finish_reason == "cancelled"
    runner.release.set()
    closing.join()
    assert runner.events[-2:] == ["encode", "close"]


@pytest.mark.parametrize("own", [(), (4,)], ids=["text", "image"])
def test_a_longer_prompt_passes_those_that_wait_for_the_encoder(start, own):
    engine, runner = start(SlowSeeingRunner, max_step_tokens=64)
    collectors = [begin(engine, about(1, grid=(10, 10)))[1]]
    assert runner.entered.acquire(timeout=PATIENCE)
    collectors.append(begin(engine, about(2, grid=(8, 8)))[1])
    check(engine, runner, about(*own, question=range(200)))
    runner.release.set()
    assert [each.outcome.error for each in collectors] == [None, None]


def test_a_prompt_does_not_wait_for_text_that_it_shares_with_a_call_that_sits_out(start):
    engine, runner = start(SlowSeeingRunner)
    text, large = about(question=range(40)), about(1, grid=(10, 10))
    engine.submit([(large, Collector()), (text, sibling := Collector())])
    assert runner.entered.acquire(timeout=PATIENCE)
    check(engine, runner, text)
    runner.release.set()
    assert sibling.outcome.error is None
