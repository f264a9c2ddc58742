"""Blocks travel through pinned memory on a stream of their own, and yet in the order of the calls."""

import numpy as np
import pytest

from fleetwing.backends.step import SampleRequest, Step

PROMPT = Step([1, 2, 3], [0, 3], [3], [[[0]]])
NEXT = Step([4], [0, 1], [4], [[[0]]], [SampleRequest(0, logprobs=0)])


@pytest.mark.parametrize("hasty", [False, True])
def test_transfers_keep_their_place_among_steps(gpu, small, hasty):
    gpu.properties["hasty_transfers"] = hasty
    runner = gpu.open(small)
    runner.store.allocate([3])
    blank = runner.store.export_blocks(0, [1])
    runner.step(PROMPT).result()
    written, expected = runner.store.export_blocks(0, [0]).copy(), runner.step(NEXT).result()

    runner.store.import_blocks(0, [0], blank)
    runner.step(PROMPT)
    np.testing.assert_array_equal(runner.store.export_blocks(0, [0]), written)
    reading = runner.step(NEXT)
    runner.store.import_blocks(0, [0], blank)
    assert reading.result() == expected
    assert not runner.store.export_blocks(0, [0]).any()

    given = written.copy()
    runner.store.import_blocks(0, [0], given)
    given[:] = 0
    assert runner.step(NEXT).result() == expected

    runner.store.copy_block(0, 0, 2, 3)
    runner.store.import_blocks(0, [0], blank)
    np.testing.assert_array_equal(runner.store.export_blocks(0, [2, 0]), np.concatenate([written, blank]))


def test_an_offload_is_pinned_and_does_not_wait_for_the_step_under_way(stand_in, small):
    runner = stand_in.open(small)
    runner.store.allocate([20])
    running = runner.step(PROMPT)
    data = runner.store.export_blocks(0, [1])
    runner.store.import_blocks(0, [2], data)
    assert runner.device.is_pinned(data.ctypes.data, data.nbytes)
    assert not runner.store.export_blocks(0, range(2, 20)).any() and not running.started.query()


def test_a_pinned_cell_is_reused_only_once_its_copy_is_done(gpu, small):
    runner = gpu.open(small)
    runner.store.allocate([40])
    data = np.random.default_rng(0).integers(0, 256, (40, runner.store.groups[0].block_bytes), np.uint8)
    for block in range(40):
        runner.store.import_blocks(0, [block], data[block : block + 1])
    np.testing.assert_array_equal(runner.store.export_blocks(0, range(40)), data)
    assert len({runner.store.export_blocks(0, [block]).ctypes.data for block in range(40)}) == 1
