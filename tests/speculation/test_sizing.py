"""What `auto` decides, on a machine and a drafter that are simulated, so that no real clock is read."""

import random

import pytest
from cache.harness import attention_work

from fleetwing.backends.step import SampleResult
from fleetwing.engine.cost_model import CostModel
from fleetwing.ir.cache_spec import FullAttentionSpec
from fleetwing.speculation import speculator as speculator_module
from fleetwing.speculation.drafters.base import (
    ROOT,
    DraftBudget,
    DraftState,
    DraftTree,
    TreeShape,
    VerifiedDraft,
)
from fleetwing.speculation.drafters.lookup import LookupDrafter
from fleetwing.speculation.sizing import AdaptiveSizer, FixedSizer
from fleetwing.speculation.speculator import Speculator


class ChainDrafter:
    """Offers a chain in which it claims each link holds with some chance. A round costs it `seconds`."""

    prefill_seconds = now = spent = 0.0
    drift = 1.0

    def __init__(self, claimed, seconds=0.0):
        self.claimed, self.seconds = claimed, seconds

    def propose(self, drafts, budget):
        self.now += self.seconds * self.drift
        self.spent += self.seconds
        for draft in drafts:
            for depth in range(min(budget.shape.nodes, 12)):
                draft.tree.add(0, depth - 1, self.claimed ** (depth + 1), self)

    def runner_ups(self, budget):
        return 0

    def learn(self, verified):
        pass


@pytest.fixture
def simulate(monkeypatch):
    def simulate(drafter, true_chance, step_seconds, streams=1, sizer=None, tpot_target=None, **prior):
        """The speed-up, and the nodes of each step. The machine is noisy, and its speed drifts by 2x."""
        monkeypatch.setattr(speculator_module.time, "perf_counter", lambda: drafter.now)
        model = CostModel(attention_work(FullAttentionSpec()), **prior)
        speculator, rng = Speculator([drafter], sizer or AdaptiveSizer(model, tpot_target)), random.Random(0)
        drafts = [DraftState([], [], None, None, True) for _ in range(streams)]
        tokens, seconds, sizes = 0, 0.0, []
        for step in range(3000):
            drafter.drift = drift = 1 + abs(step % 600 - 300) / 300
            for draft in drafts:
                draft.tree = DraftTree()
            last = sizes[-1] if sizes else 0
            predicted = model.overhead + model.span(0, streams + last, samples=streams + last)
            assert speculator.propose(drafts, streams, model.without_drafts(predicted, streams, last), 500)
            sizes.append(sum(len(draft.tree) for draft in drafts))
            for draft in drafts:
                path = []
                while len(path) < len(draft.tree) and rng.random() < true_chance:
                    path.append(len(path))
                speculator.learn(VerifiedDraft(draft, [], path))
                tokens += 1 + len(path)
            seconds += step_seconds(streams + sizes[-1])
            measured = step_seconds(streams + sizes[-1]) * drift * rng.uniform(0.95, 1.05)
            model.observe([(0, streams + sizes[-1], None)], streams + sizes[-1], measured)
            speculator.end_round(measured)
        return tokens / streams * step_seconds(streams) / (seconds + drafter.spent), sizes

    return simulate


def knee_at(rows):
    return lambda count: 0.01 * max(1, count / rows)


@pytest.mark.parametrize("knee", [2, 4, 10])
@pytest.mark.parametrize("chance", [0.5, 0.8])
def test_it_comes_close_to_the_best_fixed_size(simulate, knee, chance):
    cost = knee_at(knee)
    best = max(sum(chance**d for d in range(nodes + 1)) * cost(1) / cost(nodes + 1) for nodes in range(13))
    assert simulate(ChainDrafter(chance), chance, cost)[0] > 0.93 * best


def test_rows_that_the_kernels_make_cheap_are_used_from_the_start(simulate):
    usual, told = (simulate(ChainDrafter(0.7), 0.7, knee_at(32), cheap_rows=rows)[1] for rows in (6, 32))
    assert sum(told[:20]) > 1.5 * sum(usual[:20])


def test_a_busy_machine_verifies_next_to_nothing(simulate):
    speedup, sizes = simulate(ChainDrafter(0.6), 0.6, knee_at(4), streams=16)
    assert speedup > 0.99
    assert sum(sizes) < 0.2 * len(sizes)


@pytest.mark.parametrize(("drafter", "chance"), [(ChainDrafter(0.9), 0.0), (ChainDrafter(0.5, 0.02), 0.5)])
def test_a_boastful_or_slow_drafter_is_stopped(simulate, drafter, chance):
    assert simulate(drafter, chance, knee_at(2))[0] > 0.97


def test_one_stall_does_not_stop_a_good_drafter(simulate):
    class Stalling(ChainDrafter):
        rounds = 0

        def learn(self, verified):
            self.rounds += 1
            self.now += 5 * (self.rounds == 20)

    assert sum(nodes == 0 for nodes in simulate(Stalling(0.7, 1e-4), 0.7, knee_at(4))[1]) < 10


def test_a_step_stays_within_the_latency_target(simulate):
    free, bounded = (
        simulate(ChainDrafter(0.99), 0.99, lambda rows: 0.01 + 0.002 * rows, tpot_target=target)[1][100:]
        for target in (None, 0.03)
    )
    assert min(free) >= 10
    assert sum(nodes <= 9 for nodes in bounded) > 0.95 * len(bounded)


def test_a_fixed_tree_is_obeyed_at_any_cost(simulate):
    _, sizes = simulate(ChainDrafter(0.1, 1.0), 0.0, knee_at(1), sizer=FixedSizer(TreeShape(1, 12, 7)))
    assert set(sizes) == {7}


def test_lookup_recalls_runner_ups_within_a_salt_and_never_across():
    drafter, budget = LookupDrafter(), DraftBudget(TreeShape(4, 1, 4))

    def drafted(tokens, salt):
        draft = DraftState(tokens, [], salt, None, True, room=9)
        drafter.propose([draft], budget)
        return draft

    drafter.learn(
        VerifiedDraft(drafted([5, 6, 7], "a"), [SampleResult(1, 0, [], [(1, -0.5, 0), (2, -1.5, 0)])], [])
    )
    assert drafted([9, 7], "a").tree.tokens == [1, 2]
    assert drafted([5, 6, 7], "b").tree.tokens == drafted([5, 6, 7], None).tree.tokens == []


def test_lookup_continues_the_longest_match():
    draft = DraftState([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3], [], None, None, True, room=3)
    LookupDrafter().propose([draft], DraftBudget(TreeShape(4, 8, 8)))
    assert (draft.tree.tokens, draft.tree.parents) == ([4, 5, 6], [ROOT, 0, 1])


def test_a_known_round_trip_gives_trees_the_best_size_from_the_start(simulate):
    def cost(rows):
        return 0.05 + 0.0025 * rows

    best = max(range(13), key=lambda nodes: sum(0.7**depth for depth in range(nodes + 1)) / cost(nodes + 1))
    told, untold = (
        simulate(ChainDrafter(0.7), 0.7, cost, round_trip=round_trip)[1][:20]
        for round_trip in (lambda: 0.05, None)
    )
    assert round(sum(untold) / 20) < round(sum(told) / 20) == best


def test_where_rows_are_dear_a_drafter_that_overrates_itself_loses_little_from_the_start(simulate):
    def with_experts(rows):
        return 0.01 * (0.25 + 3 * (1 - 0.75**rows))

    _, sizes = simulate(
        ChainDrafter(0.9), 0.1, with_experts, reading_factor=lambda rows: 100 * with_experts(rows)
    )
    assert sum(with_experts(1 + nodes) for nodes in sizes[:100]) < 1.1 * 100 * with_experts(1)
    assert simulate(ChainDrafter(0.95), 0.95, with_experts)[0] > 2.7
