"""Capacity arithmetic: scenarios K31 to K40.

Within a window the figures are the scenarios' own. Beyond it they allow for dropping blocks, not wrapping.
"""

import pytest
from cache.harness import Driver, SlotStore, group

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.managers.sliding_window import WindowGeometry, largest_window


@pytest.mark.parametrize(
    ("reuse", "beams", "drafts"), [(True, 1, 0), *((False, k, 0) for k in (1, 2, 3, 4)), (True, 1, 5)]
)
def test_k31_estimates_equal_usage(reuse, beams, drafts):
    for prompt in range(1, 65):
        d = Driver(group(80, window=46), block=8, reuse=reuse)
        geometry = d.cache.managers[0].geometry(TokenHashes([], 8))
        new_tokens = max(min(20, 46 - prompt), 0)
        first = d.admit(range(prompt))
        assert d.held == geometry.beam_blocks(prompt, prompt)
        peak = d.held
        ids = [first, *(d.fork(first) for _ in range(beams - 1))]
        for length in range(prompt, prompt + new_tokens, drafts + 1):
            count = min(drafts + 1, prompt + new_tokens - length)
            for id in ids:
                estimate, before = d.cache.managers[0].blocks_to_allocate(d.seq(id), length + count), d.held
                d.seq(id).hashes.tokens += [id] * count
                d.allocate_slots(id, count)
                assert d.held - before == estimate
            peak = d.held
        assert peak == geometry.request_blocks(prompt, new_tokens, prompt, beams)
        assert d.cache.managers[0].outlook(d.seq(first))[0] == 0


def test_k31_samples():
    geometry = WindowGeometry(8, 46)
    assert [geometry.request_blocks(prompt, 20, 64, 4) for prompt in (9, 16)] == [13, 14]
    assert geometry.request_blocks(4, 20, 64) == 3
    assert geometry.request_blocks(64, 0, 64, 4) == 8  # A prompt beyond the window does not grow here.


@pytest.mark.parametrize("beams", [1, 2, 4])
def test_k31_estimates_cover_beams_that_outgrow_the_window(beams):
    for prompt in range(27, 65):
        d = Driver(group(80, window=46), block=8, reuse=False)
        first = d.admit(range(prompt))
        peak = d.held
        ids = [first, *(d.fork(first) for _ in range(beams - 1))]
        for _ in range(20):
            for id in ids:
                d.cache.commit(id, d.seq(id).length)
            for id in ids:
                d.gen(id, id)
            peak = max(peak, d.held)
        assert peak <= WindowGeometry(8, 46).request_blocks(prompt, 20, prompt, beams) <= peak + 1


@pytest.mark.parametrize("sinks", [0, 3, 4, 5])
@pytest.mark.parametrize("step", [1, 2, 4, 7])
def test_estimates_beyond_the_window_are_reached_but_never_passed(sinks, step):
    for window in range(sinks + 1, sinks + 14):
        peak = 0
        for offset in range(1, step + 1):
            d = Driver(group(16, 0, window, sinks), step=step, reuse=False)
            id = d.admit(range(64), budget=offset)
            seq = d.seq(id)
            while seq.length < 64:
                d.cache.commit(id, seq.length)
                d.cache.allocate_slots(id, min(step, 64 - seq.length))
                peak = max(peak, d.held)
        assert peak == WindowGeometry(4, window, sinks).beam_blocks(64, step)


@pytest.mark.parametrize(("sinks", "blocks"), [(0, [8, 9, 5, 5]), (64, [8, 9, 5, 5]), (65, [8, 9, 6, 6])])
def test_k32_most_blocks_per_beam(sinks, blocks):
    cases = [(512, 1024), (513, 1024), (512, 256), (512, 257)]
    assert [WindowGeometry(64, window, sinks).beam_blocks(length) for length, window in cases] == blocks


@pytest.mark.parametrize(
    ("window", "beams", "blocks"), [(2048, 1, 8), (128, 4, 12), (412, 4, 20)], ids=["k33", "k34", "k35"]
)
def test_k33_to_k35_most_blocks_per_request(window, beams, blocks):
    assert WindowGeometry(64, window).request_blocks(257, 255, 1, beams) == blocks


@pytest.mark.parametrize(
    ("new_tokens", "capacity", "window"), [(255, 12, 129), (1024, 256, 2048), (255, 3, 0)]
)
def test_k36_k37_largest_window(new_tokens, capacity, window):
    assert largest_window(64, 0, capacity, 1024, new_tokens, 1, beams=4) == window


@pytest.mark.parametrize(("block", "window", "blocks"), [(1, 4096, 1152), (64, 4096, 18), (64, 128, 16)])
def test_k38_to_completion(block, window, blocks):
    assert WindowGeometry(block, window).request_blocks(1024, 128, 16384) == blocks


FILLS = [
    (1, 4096, False, 128, 128, 256),
    (64, 4096, False, 256, 128, 6),
    (64, 4096, False, 500, 100, 10),
    (64, 128, False, 500, 100, 8),
    (64, 4096, False, 5250, 500, 83),
    (64, 2048, False, 5000, 500, 79),
    (64, 2048, True, 5000, 500, 79),
    (64, 2048, True, 500, 5000, 33),
    *((64, 2048, True, prompt, 2048, 33) for prompt in (2047, 2048, 2049)),
    *(
        (64, 2048, True, prompt, new, 32)
        for prompt, new in ((1024, 1024), (1025, 1023), (1023, 1025), (1988, 32))
    ),
    *((64, 2048, True, prompt, 32, 33) for prompt in (2047, 2049)),
]


@pytest.mark.parametrize("together", [False, True], ids=["k39", "k40"])
@pytest.mark.parametrize(("block", "window", "reuse", "prompt", "new_tokens", "estimate"), FILLS)
def test_k39_k40_filling_the_cache(block, window, reuse, prompt, new_tokens, estimate, together):
    # The scenarios' pools of 65,536 blocks and more would only repeat the same for minutes.
    size = 512 if reuse else 4096
    store = SlotStore(block, [(window, 0)])
    cache = KVCacheCoordinator(
        [group(size, window=window)], store, block_tokens=block, step_tokens=16384, reuse=reuse
    )
    assert (
        cache.managers[0].geometry(TokenHashes([], block)).request_blocks(prompt, new_tokens, 16384)
        == estimate
    )

    def admit(id):
        cache.admit(id, TokenHashes([id] * prompt, block), limit=prompt + new_tokens)
        cache.allocate_slots(id, prompt - cache.live[id].length)

    def generate(id):
        seq = cache.live[id]
        cache.commit(id, seq.length)
        seq.hashes.tokens.append(id)
        cache.allocate_slots(id, 1)

    ids = range(size // estimate)
    for id in ids:
        admit(id)
    with pytest.raises(OutOfBlocks):
        admit(len(ids))
    for batch in [ids] if together else [[id] for id in ids]:
        for _ in range(new_tokens):
            for id in batch:
                generate(id)
        for id in batch:
            cache.release(id)
    assert cache.free_blocks == size
