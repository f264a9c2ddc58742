"""Feeds one sequence to a back end, in chunks."""

import itertools
from dataclasses import replace

import numpy as np

from fleetwing.backends import open_device
from fleetwing.backends.step import BLOCK_TOKENS, SampleRequest, Step
from fleetwing.config import EngineConfig

# Register tiles are up to 12 rows high, and AMX's 16, so these sizes reach every height and a second tile.
EVERY_HEIGHT = (*range(1, 14), 16, 31)


def open_runner(model, config):
    return open_device(config).open(model, config)


def cpu_runner(model, vocab_map=None, **options):
    config = EngineConfig(**{"device": "cpu", "quantization": "none", "threads": 2} | options)
    return open_runner(replace(model, vocab_map=vocab_map), config)


def random_ids(model, count, seed=0):
    return np.random.default_rng(seed).integers(0, model.vocab_size, count).tolist()


def scattered_table(tokens):
    """A block table out of order, so that nothing can rely on neighbouring blocks."""
    return np.random.default_rng(0).permutation(-(-tokens // BLOCK_TOKENS)).tolist()


def chunks(ids, sizes, start=0):
    """Runs of `ids` from `start` on, with the sizes taken in turn, each with the context it reaches."""
    for size in itertools.cycle(sizes):
        if start >= len(ids):
            return
        chunk = ids[start : start + size]
        start += len(chunk)
        yield chunk, start


def step_for(runner, chunk, context, table):
    samples = [SampleRequest(row, logprobs=0) for row in range(len(chunk))]
    return Step(chunk, [0, len(chunk)], [context], [[table]] * len(runner.store.groups), samples)


def feed(runner, ids, table, sizes=(32,), start=0):
    """The logits of each token from `start` on."""
    return np.concatenate([runner.logits(step_for(runner, *c, table)) for c in chunks(ids, sizes, start)])


def fill(runner, ids, table):
    """Computes the tokens' keys and values, and no logits."""
    for chunk, context in chunks(ids, [512]):
        runner.step(Step(chunk, [0, len(chunk)], [context], [[table]] * len(runner.store.groups))).result()


def logits_of(runner, ids, sizes=(32,)):
    """The logits of each token, from an empty cache."""
    table = scattered_table(len(ids))
    runner.store.allocate([len(table)] * len(runner.store.groups))
    return feed(runner, ids, table, sizes)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
