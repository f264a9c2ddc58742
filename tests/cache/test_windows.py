"""Growth, rewind, windows and sinks: scenarios K17 to K23.

The scenarios count for a ring whose beams get private blocks at admission. Here old blocks are dropped and
a fork copies when it first writes, so some counts differ; none by more than a block for each beam.
"""

import pytest
from cache.harness import Driver, group, span

from fleetwing.backends.step import NO_BLOCK


def driver(blocks, window, sinks=0):
    return Driver(group(blocks, 0, window, sinks), block=64, reuse=False)


def grow_beams(d, length, width, times):
    """Gives the beams, and the free count after admission and after each growth."""
    first = d.admit(range(length))
    d.cache.commit(first, length)
    ids = [first, *(d.fork(first) for _ in range(width - 1))]
    free = [d.free]
    for _ in range(times):
        for id in ids:
            d.gen(id, id)
        free.append(d.free)
    return ids, free


def sharing(d, ids):
    """For each column of the beams' tables, how many different blocks it names."""
    columns = zip(*(d.seq(id).tables[0].block_ids for id in ids), strict=True)
    return [len(set(column) - {NO_BLOCK}) for column in columns]


def test_k17_beams_grow():
    d = driver(128, 640)
    ids, free = grow_beams(d, 575, 4, 2)
    assert free == [119, 116, 112]
    assert sharing(d, ids) == [1] * 8 + [4, 4]
    for _ in range(7):
        grow_beams(d, 575, 4, 2)
    assert d.free == 0


def test_k18_rewind():
    d = driver(80, 640)
    [id], free = grow_beams(d, 575, 1, 5)
    assert free == [71, 71, 70, 70, 70, 70]
    d.cache.roll_back(id, 4)
    assert d.free == 71
    d.release(id)
    for before in range(80, 8, -9):
        [id], free = grow_beams(d, 575, 1, 2)
        d.cache.roll_back(id, 2)
        assert [*free, d.free] == [before - 9, before - 9, before - 10, before - 9]


def test_k19_a_full_window_costs_at_most_one_more_block():
    d = driver(80, 575)
    [id], free = grow_beams(d, 575, 1, 200)
    assert free[:3] == [71, 71, 70] and min(free) == 70
    d.release(id)
    for _ in range(8):
        grow_beams(d, 575, 1, 1)
    assert d.free == 8


def test_k20_beams_with_sinks():
    d = driver(296, 515, sinks=4)
    ids, free = grow_beams(d, 579, 4, 2)
    assert free == [286, 283, 283]
    assert sharing(d, ids) == [1] * 9 + [4]
    for _ in range(7):
        grow_beams(d, 579, 4, 1)
    assert d.free == 192
    for id in ids:
        d.gen(id, *range(64))
    assert sharing(d, ids) == [1, 0] + [1] * 7 + [4, 4]


def test_k21_eight_requests_of_four_beams_fill_the_pool():
    d = driver(280, 2048)
    for _ in range(8):
        ids, _ = grow_beams(d, 2046, 4, 1)
        assert sharing(d, ids) == [1] * 31 + [4]
    assert d.free == 0


def test_k22_window_with_reuse():
    d = Driver(group(16, window=16))
    assert d.run(span(1000, 1015), 1016, 1017) == (0, 5)
    assert d.run(span(1000, 1006), 1007, 1008) == (6, 3)
    assert d.run(span(1000, 1009)) == (9, 3)
    assert d.run(span(1000, 1014), 1015, 1016) == (14, 5)
    assert d.run(span(1000, 1019)) == (17, 5)  # The driver checks that the first block is intact.


def test_k23_two_windows():
    d = Driver(group(6, window=8), group(10, window=16))

    def held(id):
        return tuple(len(table.blocks) for table in d.seq(id).tables)

    id = d.admit(span(1000, 1006))
    assert (d.reused(id), held(id)) == (0, (2, 2))
    d.gen(id, 1016, 1017)
    assert (held(id), d.free) == ((3, 3), 10)
    d.release(id)
    id = d.admit([*span(1000, 1006), 0, 0])
    d.gen(id, 1007, 1008)
    assert (d.reused(id), held(id)) == (7, (3, 3))
    d.release(id)
    for _ in range(2):
        assert d.run(span(1000, 1003)) == (3, 2)


@pytest.mark.parametrize(
    "groups",
    [
        [group(7, window=16), group(64)],
        [group(7, window=16), group(11, window=32)],
        [group(7, window=16, sink_tokens=2)],
    ],
)
def test_a_long_chat_reuses_all_of_its_previous_turn_in_pools_that_barely_hold_a_window(groups):
    d = Driver(*groups, step=6)
    chat = []
    for turn in range(12):
        computed = max(len(chat) - 1, 0)
        chat += [turn] * 5
        assert d.run(chat, *span(50, 58))[0] == computed
        chat += span(50, 58)


def test_a_window_that_was_given_back_cannot_be_rewound_into():
    d = Driver(group(8, window=8))
    id = d.admit(span(0, 19))
    d.cache.commit(id, 20)
    with pytest.raises(ValueError, match="window"):
        d.cache.roll_back(id, 2)
    d.cache.roll_back(id, 1)
    d.verify(id, 19)
