"""Several calls at once, with slow images among every other feature. Each gets what it would get alone."""

import random
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from engine.history_runner import PATIENCE, start_engine
from engine.logit_runner import Answers, LogitRunner
from engine.test_decoding import SETTINGS, workload
from engine.test_media import TOWER, SeeingRunner, about, run
from support.deferred import Deferred

from fleetwing.config import EngineConfig
from fleetwing.sources.adapters import Adapter, LoRAFactors

ADAPTER = Adapter({"tower": LoRAFactors(np.zeros((1, 1)), np.zeros((1, 1)))}, b"6")


class Model(SeeingRunner):
    decide = LogitRunner.decide


class SlowModel(Model):
    encodes_concurrently = True

    def encoding_bytes(self, tokens):
        return int(tokens > 12)

    def encode(self, input, adapter):
        time.sleep(input.rows / 5000)
        assert adapter < 0 or adapter in self.adapters
        return super().encode(input, adapter)


class Overlapped(Deferred):
    """The encoder's threads must not run the steps."""

    def encode(self, input, adapter):
        return self.inner.encode(input, adapter)


def slow_to_decode(span, rng):
    future, delay, timers = Future(), rng.random() / 200, []

    def prefetch():
        if not timers:
            timers.append(threading.Timer(delay, future.set_result, [None]))
            timers[0].start()
        return future

    return replace(span, prefetch=prefetch, resized_bytes=rng.choice([1, 1 << 40]))


def with_images(request, rng):
    grid = rng.choice([(2, 3), (4, 5)])
    shown = about(*(10 * grid[0] + rng.randrange(4) for _ in range(rng.randrange(3))), grid=grid)
    return replace(
        request,
        prompt=shown.prompt + request.prompt[-30:],
        media=[slow_to_decode(each, rng) if rng.random() < 0.5 else each for each in shown.media],
        call=rng.choice([None, "a", "b", "c"]),
        cache_user=rng.choice([None, "", "ann"]),
        shared_length=rng.choice([0, 2, 20]),
    )


def heard(listener):
    assert listener.outcome.error is None
    sampled = sorted(listener.sampled.items()), [*listener.outcome.prompt_scores]
    return repr(sampled), listener.reasons  # NaNs are equal only as text.


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_slow_images_change_no_answer_and_leave_nothing_held(monkeypatch, seed):
    monkeypatch.setattr("fleetwing.engine.encoder._PATIENCE_SECONDS", 0.001)
    rng, options = random.Random(seed), [*SETTINGS.values()][seed % len(SETTINGS)]
    runner, mode = SlowModel(), rng.choice(["plain", "overlapped", "pipelined"])
    stepped = runner if mode == "plain" else Overlapped(runner)
    engine = start_engine(
        stepped,
        EngineConfig(**options),
        1024,
        encoder=TOWER,
        round_trip=(lambda: 0.0) if mode == "pipelined" else None,
    )
    alone = start_engine(Model(), EngineConfig(prefix_caching=False), 1024, encoder=TOWER)
    with closing(engine), closing(alone):
        adapter, twin = engine.load_adapter(ADAPTER), alone.load_adapter(ADAPTER)
        requests = [with_images(each, rng) for each in workload(seed, adapter)]
        listeners, ids, cancelled, pins = [Answers() for _ in requests], [], set(), []
        for request, listener in zip(requests, listeners, strict=True):
            ids += engine.submit([(request, listener)])
            time.sleep(rng.random() / 500)
            if rng.random() < 0.2:
                cancelled.add(victim := rng.choice(ids))
                engine.cancel(victim)
            if rng.random() < 0.1:
                pins.append(engine.pin(request.prompt, None, request.adapter, media=request.media))
        engine.unload_adapter(adapter)
        for id, request, listener in zip(ids, requests, listeners, strict=True):
            if listener.outcome.finish_reason != "cancelled" or id not in cancelled:
                alone.submit([(replace(request, adapter=request.adapter and twin), right := Answers())])
                assert heard(listener) == heard(right)
        for pin in pins:
            pin.result(PATIENCE).close()
        assert engine.cache_stats().held_blocks == 0
        engine._core.close()  # waits for the runs of cancelled requests, which the next step lets go of
        run(engine, about())
        assert not runner.adapters
