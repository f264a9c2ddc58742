"""Requests that end with a vector, on small models traced by hand."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import get_args

import numpy as np
import pytest
from backends.encoded import FREQUENCIES, HEADS, VOCAB, WIDTH, traced_model
from backends.running import assert_same_bits
from engine.history_runner import Collector, ask

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import Step
from fleetwing.config import EngineConfig
from fleetwing.ir.ops import AddEmbedding
from fleetwing.ir.pooling import Pooling
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS
from fleetwing.loader import open_engine
from fleetwing.sources.pooling import PoolingMode

MODES, LONGEST = get_args(PoolingMode), 300


def layers(model, x, *attentions):
    for index, options in enumerate(attentions):
        model.begin_layer(x)
        widths = {f"{index}.{name}": n * HEADS.size for name, n in zip("qkv", (4, 2, 2), strict=True)}
        qkv = model.linear(model.norm(x, f"{index}.norm", 1e-5), widths)
        x = model.linear(
            model.attention(qkv, HEADS, FREQUENCIES, **options), {f"{index}.o": WIDTH}, residual=x
        )
    return model.norm(x, "last", 1e-5)


def encoder(model):
    x = model.embed("tokens", VOCAB, WIDTH)
    for by, rows in (("token_type", 2), ("position", LONGEST)):
        x = model.add(AddEmbedding(model.value(WIDTH), x, model.tensor(f"{by}.weight", rows, WIDTH), by))
    both_ways = {"cache": ENCODER_ONLY_SLOTS, "mask": "all"}
    x = layers(model, x, both_ways, both_ways | {"radius": 9})
    return model.finish_pooled(x, Pooling("embed", MODES, (), len(MODES) * WIDTH), spare=lambda _: False)


def decoder(model, modes=MODES):
    x = layers(model, model.embed("tokens", VOCAB, WIDTH), {}, {})
    pooling = Pooling("embed", modes, (), len(modes) * WIDTH)
    return model.finish(x, "head", VOCAB, tied_to=None, spare=lambda _: False, pooling=pooling)


def last_token_decoder(model):
    return decoder(model, ("lasttoken",))


def start(model, **options):
    options = {"quantization": "none", "max_model_len": LONGEST} | options
    return closing(open_engine("traced", model, EngineConfig(**options), 0)[0])


def texts(count, longest=LONGEST):
    rng = random.Random(0)
    for length in (
        1,
        longest,
        *(rng.choice((rng.randint(2, 9), rng.randint(2, longest))) for _ in range(count)),
    ):
        types = [int(at >= length // 3) for at in range(length)] if rng.random() < 0.5 else ()
        yield ask(
            rng.choices(range(VOCAB), k=length), 0, pool_from=rng.choice((0, length // 2)), token_types=types
        )


def outcomes(engine, requests):
    collectors = [Collector() for _ in requests]
    engine.submit(list(zip(requests, collectors, strict=True)))
    assert [each.outcome.error for each in collectors] == [None] * len(requests)
    return [each.outcome for each in collectors]


def vectors(engine, requests):
    return np.stack([each.pooled for each in outcomes(engine, requests) if each.pooled is not None])


def by_definition(model, request):
    runner, length = ReferenceRunner(model), len(request.prompt)
    runner.store.allocate([10])
    runner.step(
        Step(request.prompt, [0, length], [length], [[range(10)]], token_types=[*request.token_types])
    )
    rows, places = runner.taps(length)[request.pool_from :], np.arange(request.pool_from, length) + 1
    pooled = {
        "cls": rows[0],
        "max": rows.max(axis=0),
        "mean": rows.mean(axis=0),
        "mean_sqrt_len_tokens": rows.sum(axis=0) / len(rows) ** 0.5,
        "weightedmean": np.average(rows, axis=0, weights=places),
        "lasttoken": rows[-1],
    }
    return np.concatenate([pooled[mode] for mode in model.program.pooling.modes])


@pytest.fixture(scope="module", params=[encoder, decoder, last_token_decoder])
def model(request, tmp_path_factory):
    return traced_model(tmp_path_factory.mktemp("pooled"), request.param)


def test_vectors_are_what_each_mode_means(model):
    requests = list(texts(6))
    with start(model, max_step_tokens=50) as engine:
        for actual, request in zip(vectors(engine, requests), requests, strict=True):
            np.testing.assert_allclose(actual, by_definition(model, request), atol=0.02, rtol=0.005)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_no_batch_chunk_cache_or_thread_changes_a_bit(model, quantization):
    requests = list(texts(40))
    with start(model, quantization=quantization, threads=1) as engine:
        alone = np.concatenate([vectors(engine, [each]) for each in requests])
    for options in ({}, {"max_step_tokens": 7, "threads": 3}, {"kv_cache_tokens": 320, "max_batch_size": 5}):
        with start(model, quantization=quantization, **options) as engine:
            assert_same_bits(vectors(engine, requests * 2), np.vstack([alone, alone]))


def test_only_a_model_that_pools_its_last_token_reuses_a_prefix(model):
    request = ask(range(100), 0, pool_from=0)
    with start(model) as engine:
        first, second = (outcomes(engine, [request])[0] for _ in range(2))
    assert second.num_cached_tokens == (99 if model.program.pooling.modes == ("lasttoken",) else 0)
    assert_same_bits(second.pooled, first.pooled)


def test_a_preempted_text_starts_its_totals_over(tmp_path):
    model, text = traced_model(tmp_path, decoder), ask([*range(VOCAB), *range(100)], 0, pool_from=3)
    with start(model) as engine:
        expected = vectors(engine, [text])
    # The answer grows into the blocks that the slowly computed text was admitted with.
    with start(model, kv_cache_tokens=320, max_step_tokens=3, speculation="off") as engine:
        assert_same_bits(vectors(engine, [ask([1], 150), text]), expected)
        assert engine.cache_stats().preemptions


def test_models_that_share_the_threads_all_run_at_once_and_keep_their_bits(model):
    requests = list(texts(20))
    with start(model) as first, start(model) as second, start(model, threads=2) as apart:
        assert first.runner.context is second.runner.context is not apart.runner.context
        expected = vectors(apart, requests)
        with ThreadPoolExecutor(4) as callers:
            for actual in callers.map(lambda engine: vectors(engine, requests), [first, second] * 4):
                assert_same_bits(actual, expected)
