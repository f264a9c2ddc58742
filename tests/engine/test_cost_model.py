"""One cost model predicts both a plain step, for the policies, and what draft tokens add, for sizing."""

import random

import pytest
from cache.harness import attention_work

from fleetwing.engine.cost_model import CostModel
from fleetwing.ir.cache_spec import attention_spec


def tiled(rows):
    """Rows come in tiles of four, so three draft tokens are free and the fourth is not."""
    return 0.005 + 0.004 * -(-rows // 4)


def cost_model(**options):
    return CostModel(lambda start, end, hashes: (0, 0), **options)


def test_draft_tokens_teach_their_own_cost_and_do_not_inflate_a_plain_step():
    model, rng = cost_model(), random.Random(0)
    for drafts in [*(rng.randrange(8) for _ in range(600)), *[5] * 20]:
        model.observe([(100, 101 + drafts, None)], 1 + drafts, tiled(1 + drafts))
        model.observe_round(1 + drafts, tiled(1 + drafts))
    plain = model.without_drafts(model.overhead + model.span(100, 106, samples=6), 1, 5)
    assert plain == pytest.approx(tiled(1), rel=0.02)
    assert model.draft_factors(1, plain, 7) == pytest.approx(
        [tiled(1 + drafts) / tiled(1) for drafts in range(8)], rel=0.05
    )


def test_the_trees_of_a_lone_stream_teach_what_a_second_stream_would_add():
    model, rng = cost_model(), random.Random(0)
    for rows in (rng.randrange(1, 9) for _ in range(300)):
        model.draft_factors(1, 0.01, 7)
        model.observe([(100, 100 + rows, None)], rows, 0.01 + 0.004 * rows)
    assert (model.overhead, model.span(100, 101)) == pytest.approx((0.01, 0.004), rel=0.05)
    assert model.error < 0.02


def test_a_round_trip_is_not_taken_for_work_whether_or_not_a_wait_hides_it():
    model = cost_model(round_trip=lambda: 0.05)
    for _ in range(100):
        model.observe([(0, 1, None)], 1, 0.05 + 0.011)
        model.observe([(0, 40, None)], 0, 0.05, queued=0.061)
    assert model.overhead + model.span(0, 1) == pytest.approx(0.061, rel=0.02)
    assert model.overhead + model.span(0, 40, samples=0) == pytest.approx(0.1, rel=0.02)


def test_a_draft_token_that_brings_in_more_experts_costs_more_from_the_start():
    dense, sparse = cost_model(), cost_model(reading_factor=lambda rows: 0.25 + 0.75 * rows)
    assert dense.draft_factors(1, 0.01, 1)[1] < 1.1
    assert sparse.draft_factors(1, 0.01, 1)[1] == pytest.approx(1.75, abs=0.03)


@pytest.mark.parametrize("window", [None, 64])
def test_the_quick_bound_on_decodes_is_never_below_the_prediction(window):
    model, lengths = CostModel(attention_work(attention_spec(window, 0))), [1, 40, 5000]
    predicted = model.overhead + sum(model.span(length - 1, length) for length in lengths)
    bound = model.most_for_decodes(len(lengths), sum(lengths))
    assert predicted <= bound and (window or bound == pytest.approx(predicted, rel=1e-3))
