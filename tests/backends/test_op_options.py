"""Models traced by hand that use every option of experts and attention, and the small ops beside them."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from backends.encoded import VOCAB, WIDTH, traced_model
from backends.running import assert_same_bits, chunks, feed, fill, random_ids, scattered_table, step_for

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import SampleRequest, Step
from fleetwing.ir import ops
from fleetwing.ir.cache_spec import SlidingWindowSpec
from fleetwing.ir.ops import HeadNorms, Heads, QueryGrowth
from fleetwing.models.layers.moe import MoE

TOKENS, IMAGE = 32, range(19, 28)
SOFT_CAP = 2.0


def rotary(pairs):
    return tuple(100 ** (-pair / pairs) for pair in range(pairs))


def attend(model, x, layer, heads, frequencies=(), *, parts="qkv", biased=False, **fields):
    widths = {f"{layer}.{part}": heads.size * (heads.query if part == "q" else heads.kv) for part in parts}
    qkv = model.linear(model.norm(x, f"{layer}.norm", 1e-5), widths, bias=biased)
    return model.linear(model.attention(qkv, heads, frequencies, **fields), {f"{layer}.o": WIDTH}, residual=x)


def norms(model, layer, size, parts="qk", **fields):
    query, key = (model.tensor(f"{layer}.{part}_norm", size) if part in parts else None for part in "qk")
    return HeadNorms(query, key, 1e-6, **fields)


def finish(model, x, **options):
    last = model.norm(x, "last", 1e-5)
    return model.finish(last, "head", VOCAB, tied_to=None, spare=lambda _: False, **options)


def partly_rotated(model):
    """The window has sinks, which a second rotation of the query scores."""
    cache = model.kv_slots()._replace(spec=SlidingWindowSpec(16, 2))
    fields = {"rotary_gain": 1.4, "query_growth": QueryGrowth(0.4, 7), "looks_ahead": True, "cache": cache}
    fields |= {"sink_logits": model.tensor("sinks", 4), "norms": norms(model, "0", 24, values=True)}
    return finish(
        model, attend(model, model.embed("embed", VOCAB, WIDTH), "0", Heads(4, 2, 24), rotary(5), **fields)
    )


def large_heads(model):
    """The first layer's tiles have more lanes than one program of a GPU takes with the second's heads."""
    x, heads = attend(model, model.embed("embed", VOCAB, WIDTH), "0", Heads(1, 1, 16)), Heads(3, 1, 512)
    both = norms(model, "1", heads.size, values=True)
    return finish(model, attend(model, x, "1", heads, rotary(64), parts="qk", norms=both))


def shared_slots(model):
    """The keys have a bias, which an integer cache leaves out and each reader must add back."""
    heads, cache = Heads(2, 1, 32), model.kv_slots(24)
    x = attend(model, model.embed("embed", VOCAB, WIDTH), "0", heads, rotary(16), biased=True, cache=cache)
    x = attend(model, x, "1", heads, rotary(16), parts="q", cache=cache, looks_ahead=True)
    queries = norms(model, "2", heads.size, "q")
    return finish(model, attend(model, x, "2", heads, rotary(16), parts="q", cache=cache, norms=queries))


def small_ops(model):
    """They run once on every row, and once on the sampled rows alone."""

    def gated(x, name, table, start):
        part = model.add(ops.Slice(model.value(19), table, start))
        h = model.add(ops.Gate(model.value(19), part, model.linear(x, {f"{name}.gate": 19}), "gelu_tanh"))
        h = model.add(ops.Clamp(model.value(19), h, -0.2, 0.3))
        return model.linear(h, {f"{name}.up": WIDTH}, residual=x)

    x = model.norm(model.embed("embed", VOCAB, WIDTH), "first", 1e-5)
    table = model.embed("by_layer", VOCAB, 38, scale=4.0)
    x = attend(model, gated(x, "before", table, 0), "0", Heads(1, 1, 16))
    return finish(model, gated(x, "after", table, 19), soft_cap=SOFT_CAP)


def experts(model):
    """The first router's scores are clamped, so that many are equal. The second sees only sampled rows."""
    x = model.norm(model.embed("embed", VOCAB, WIDTH), "first", 1e-5)
    scores = model.add(ops.Clamp(model.value(5), model.linear(x, {"0.gate": 5}), -0.3, 0.5))
    first = MoE(model, 5, 2, 24, "quick_gelu", renormalizes=False, limit=1.2, bias=True)
    x = first.experts("0", x, scores, residual=x, gains=model.tensor("gains", 5))
    return finish(model, MoE(model, 3, 3, 40, "silu")("1", attend(model, x, "0", Heads(1, 1, 16))))


def long_window(model):
    cache = model.kv_slots()._replace(spec=SlidingWindowSpec(256, 1))
    x = model.linear(model.embed("embed", VOCAB, 8, scale=3.0), {"qkv": 48})
    return finish(model, model.attention(x, Heads(1, 1, 16), cache=cache, looks_ahead=True))


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return functools.cache(lambda forward: traced_model(tmp_path_factory.mktemp("traced"), forward))


def logits_with_an_image(runner, model, sizes):
    ids, table, logits = random_ids(model, TOKENS), scattered_table(TOKENS), []
    lookahead = [IMAGE[-1] - row if row in IMAGE else 0 for row in range(TOKENS)]
    runner.store.allocate([len(table)] * len(runner.store.groups))
    for chunk, end in chunks(ids, sizes):
        step = step_for(runner, chunk, end, table)
        logits.append(runner.logits(replace(step, lookahead=lookahead[end - len(chunk) : end])))
    return np.concatenate(logits)


@pytest.mark.parametrize("forward", [partly_rotated, large_heads, shared_slots, small_ops, experts])
def test_it_matches_the_reference_with_the_same_bits_in_any_chunks(target, traced, forward):
    model = traced(forward)
    runner = target.open(model, kv_dtype="fp16")
    whole = logits_with_an_image(runner, model, [TOKENS])
    np.testing.assert_allclose(
        whole, logits_with_an_image(ReferenceRunner(model), model, [TOKENS]), atol=0.01
    )
    assert_same_bits(logits_with_an_image(runner, model, [17, 1, 14]), whole)


@pytest.mark.parametrize("forward", [partly_rotated, large_heads, shared_slots])
def test_an_integer_cache_stays_close(target, traced, forward):
    model = traced(forward)
    runners = target.open(model, kv_dtype="int8"), ReferenceRunner(model)
    np.testing.assert_allclose(*(logits_with_an_image(each, model, [TOKENS]) for each in runners), atol=0.1)


def test_a_reduced_head_has_the_soft_cap(target, traced):
    model, vocab_map = traced(small_ops), tuple(range(3, VOCAB, 2))
    step = Step([5, 9], [0, 2], [2], [[[0]]], [SampleRequest(1, logprobs=3)])
    runners = target.open(model, vocab_map=vocab_map), ReferenceRunner(replace(model, vocab_map=vocab_map))
    for runner in runners:
        runner.store.allocate([1])
    [ours], [expected] = (runner.step(step).result() for runner in runners)
    assert ours.token == expected.token and ours.logprob == pytest.approx(expected.logprob, abs=0.005)


def test_a_lookahead_may_reach_a_span_beyond_the_window(target, traced):
    """The first row sees its sink and three spans, where a window of this size alone never sees over two."""
    model, results = traced(long_window), []
    ids, table = random_ids(model, 514), scattered_table(514)
    for runner in target.open(model), ReferenceRunner(model):
        runner.store.allocate([len(table)])
        fill(runner, ids[:509], table)
        step = replace(step_for(runner, ids[509:], 514, table), lookahead=[4, 3, 2, 1, 0])
        results.append(runner.logits(step))
    np.testing.assert_allclose(*results, atol=0.003)
    assert np.abs(feed(runner, ids, table, start=509) - results[1]).max() > 0.01


@pytest.mark.parametrize(
    "fault",
    [
        {"lookahead": [0, 0]},
        {"lookahead": [-1, 0, 0, 0]},
        {"lookahead": [0, 0, 1, 0]},  # into the next sequence
        {"lookahead": [2, 0, 0, 0]},  # further than the next row
        {"lookahead": [0, 1, 0, 0], "trees": [[-1], []]},
    ],
)
def test_a_malformed_lookahead_is_refused(target, traced, fault):
    runner = target.open(traced(long_window))
    runner.store.allocate([2])
    with pytest.raises(ValueError, match="lookahead"):
        runner.step(Step([1, 2, 3, 4], [0, 3, 4], [3, 1], [[[0], [1]]], **fault)).result()
