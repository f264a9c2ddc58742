"""One cost model predicts both a plain step, for the policies, and what draft tokens add, for sizing."""

import random

import pytest

from fleetwing.engine.cost_model import CostModel

STREAM = [(100, 101, None)]


def tiled(rows):
    """Rows come in tiles of four, so three draft tokens are free and the fourth is not."""
    return 0.005 + 0.004 * -(-rows // 4)


def test_draft_tokens_teach_their_own_cost_and_do_not_inflate_a_plain_step():
    model, rng = CostModel(lambda start, end, hashes: (0, 0)), random.Random(0)
    for _ in range(600):
        factors, drafts = model.draft_factors(1, model.overhead + model.span(100, 101), 7), rng.randrange(8)
        model.observe(STREAM, 1, tiled(1 + drafts), drafts)
        model.observe_round(1 + drafts, tiled(1 + drafts))
    assert model.overhead + model.span(100, 101) == pytest.approx(tiled(1), rel=0.02)
    assert factors == pytest.approx([tiled(1 + drafts) / tiled(1) for drafts in range(8)], rel=0.05)
    assert model.error < 0.02


def test_the_rows_of_a_fixed_tree_count_as_any_others():
    with_tree, with_rows = (CostModel(lambda start, end, hashes: (0, 0)) for _ in range(2))
    with_tree.observe(STREAM, 1, 0.02, drafts=59)
    with_rows.observe([(100, 160, None)], 60, 0.02)
    assert (with_tree.overhead, with_tree.span(0, 9)) == (with_rows.overhead, with_rows.span(0, 9))
