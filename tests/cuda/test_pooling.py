"""Models that embed or rerank on the GPU's back end, against the reference and against themselves."""

from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from backends.encoded import VOCAB, traced_model
from backends.running import assert_same_bits, random_ids

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BLOCK_TOKENS, BODY, Step
from fleetwing.config import EngineConfig
from fleetwing.engine.request import EngineRequest
from fleetwing.ir.ops import AddEmbedding, Heads
from fleetwing.ir.pooling import Pooling
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS
from fleetwing.loader import open_engine

WIDTH, POSITIONS, BLOCKS = 32, 270, 12
HEADS, MEAN = Heads(1, 1, WIDTH), Pooling("embed", ("mean",), (), WIDTH)


def _layer(model, x, name, **fields):
    model.begin_layer(x)
    qkv = model.linear(x, {name + part: WIDTH for part in "qkv"})
    h = model.attention(qkv, HEADS, tuple(0.7**pair for pair in range(WIDTH // 2)), **fields)
    return model.norm(model.linear(h, {f"{name}o": WIDTH}, residual=x), name, 1e-5, kind="layer")


def encoder_only(model):
    x = model.embed("embed", VOCAB, WIDTH)
    for by, height in (("token_type", 2), ("position", POSITIONS)):
        x = model.add(AddEmbedding(model.value(WIDTH), x, model.tensor(by, height, WIDTH), by))
    for name, radius in (("global", None), ("local", 5)):
        x = _layer(model, x, name, cache=ENCODER_ONLY_SLOTS, mask="all", radius=radius)
    return model.finish_pooled(x, MEAN, spare=lambda _: False)


def generates_and_pools(model):
    x = _layer(model, model.embed("embed", VOCAB, WIDTH), "only")
    return model.finish(x, "head", VOCAB, tied_to=None, spare=lambda _: False, pooling=MEAN)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return traced_model(tmp_path_factory.mktemp("encoder"), encoder_only)


def step_of(texts):
    """A token's type is the parity of its id."""
    lengths, blocks = [len(text) for text in texts], iter(range(BLOCKS)[::-1])
    tables = [[next(blocks) for _ in range(0, length, BLOCK_TOKENS)] for length in lengths]
    ids = [token for text in texts for token in text]
    types = [token % 2 for token in ids]
    return Step(ids, [0, *accumulate(lengths)], lengths, [tables], token_types=types)


def states(runner, step):
    runner.step(step)
    return runner.taps(len(step.token_ids))


def allocated(runner):
    runner.store.allocate([BLOCKS])
    return runner


def test_texts_get_the_references_states_and_the_same_bits_in_any_batch(gpu, encoder):
    runner, reference = allocated(gpu.open(encoder)), allocated(ReferenceRunner(encoder))
    texts = [random_ids(encoder, length, length) for length in (9, POSITIONS, 1, 20)]
    together = states(runner, step_of(texts))
    np.testing.assert_allclose(together, states(reference, step_of(texts)), atol=0.01)
    first, _, *others = np.split(together, [*accumulate(map(len, texts))][:-1])
    for text, expected in zip([texts[0], *texts[2:]], [first, *others], strict=True):
        assert_same_bits(states(runner, step_of([text])), expected)

    # This one replays the first text's graph, with other padding and no types.
    untyped = replace(step_of([random_ids(encoder, 12)]), token_types=[])
    np.testing.assert_allclose(states(runner, untyped), states(reference, untyped), atol=0.01)
    assert len(runner._passes[BODY]._recordings) == 1


@pytest.mark.parametrize(
    ("length", "fields", "complaint"),
    [
        (POSITIONS + 1, {}, "a position is out of range"),
        (2, {"token_types": [0, 2]}, "a token type is out of range"),
        (2, {"token_types": [-1, 0]}, "a token type is out of range"),
        (2, {"token_types": [0]}, "each token needs its type"),
        (2, {"context_lengths": [3]}, "must be computed whole"),
    ],
)
def test_a_step_that_would_read_astray_is_refused(gpu, encoder, length, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        allocated(gpu.open(encoder)).step(replace(step_of([[1] * length]), **fields))


def test_the_warm_up_of_a_model_with_no_head_has_only_prefills(gpu, encoder, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.cuda.runner.WARM_BATCHES", (1, 2))
    monkeypatch.setattr("fleetwing.backends.cuda.runner.WARM_PROMPTS", (16,))
    [shape] = allocated(gpu.open(encoder))._passes[BODY]._launched
    assert shape.narrow and shape.wide and not (shape.samples or shape.has_paths)


def finished(model, requests, **options):
    config = EngineConfig.resolve(quantization="none", speculation="off", max_model_len=64, **options)
    futures = [Future() for _ in requests]
    quiet = {"on_token": lambda *_: False, "on_choice_end": lambda *_: None}
    listeners = [SimpleNamespace(**quiet, on_finish=each.set_result) for each in futures]
    with closing(open_engine("traced", model, config, 0)[0]) as engine:
        engine.submit(list(zip(requests, listeners, strict=True)))
        outcomes = [each.result(60) for each in futures]
    assert not any(each.error for each in outcomes)
    return outcomes


def test_chunks_are_pooled_between_overlapped_decodes(gpu, tmp_path):
    model = traced_model(tmp_path, generates_and_pools)
    texts = [random_ids(model, length, length) for length in (19, 5)]
    pooling = [EngineRequest(prompt=text, max_tokens=0, pool_from=0) for text in texts]
    _, *mixed = finished(
        model, [EngineRequest(prompt=[3], max_tokens=5), *pooling], device="cuda", max_step_tokens=8
    )
    reference = allocated(ReferenceRunner(model))
    for text, chunked, whole in zip(texts, mixed, finished(model, pooling, device="cuda"), strict=True):
        assert_same_bits(chunked.pooled, whole.pooled)
        np.testing.assert_allclose(whole.pooled, states(reference, step_of([text])).mean(axis=0), atol=0.01)
