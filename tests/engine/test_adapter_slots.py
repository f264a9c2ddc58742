"""An adapter's slot outlives everything that uses it, and cached blocks follow its content."""

import numpy as np
import pytest
from engine.history_runner import PATIENCE, Collector, answer, ask, right_answer

from fleetwing.errors import EngineError
from fleetwing.sources.adapters import Adapter, LoRAFactors

ONE, TWO = Adapter({}, b"1"), Adapter({}, b"2")


def test_adapters_share_a_step_and_their_blocks_follow_content(start):
    engine, runner = start()
    one, two = engine.load_adapter(ONE), engine.load_adapter(TWO)
    answer(engine, runner, *(ask(range(40), adapter=adapter) for adapter in (None, one, two)))
    assert runner.steps[0] == [40, 40, 40]
    engine.unload_adapter(one)
    for adapter, cached in ((Adapter({}, b"3"), 0), (ONE, 39)):
        [reply] = answer(engine, runner, ask(range(40), adapter=engine.load_adapter(adapter)))
        assert reply.outcome.num_cached_tokens == cached


def test_unloading_waits_for_running_and_queued_requests(start):
    engine, runner = start(max_batch_size=1)
    one = engine.load_adapter(ONE)
    runner.before_step = lambda: engine.unload_adapter(one)
    answer(engine, runner, ask([1], adapter=one), ask([2], adapter=one))
    assert runner.adapters == {}


def test_unloading_waits_for_a_pin(start):
    engine, runner = start()
    one = engine.load_adapter(ONE)
    with engine.pin(list(range(40)), None, one).result(PATIENCE):
        engine.unload_adapter(one)
        [reply] = answer(engine, runner, ask(range(50), adapter=one))
        assert (reply.outcome.num_cached_tokens, len(runner.adapters)) == (40, 1)
    assert runner.adapters == {}


def test_a_request_that_comes_too_late_never_gets_the_slots_next_adapter(start):
    engine, runner = start()
    one = engine.load_adapter(ONE)
    engine.unload_adapter(one)
    two = engine.load_adapter(TWO)
    assert two.slot == one.slot
    late, current = Collector(), Collector()
    engine.submit([(ask([1], adapter=one), late), (ask([1], adapter=two), current)])
    assert "unloaded" in late.outcome.error and late.tokens == []
    assert current.outcome.error is None and current.tokens == right_answer(runner, ask([1], adapter=two))
    assert engine.pin([1], None, one).result(PATIENCE).num_tokens == 0


def test_a_refused_adapter_raises_in_the_caller_only(start):
    engine, runner = start()
    with pytest.raises(ValueError, match="invalid literal"):
        engine.load_adapter(Adapter({}, b"not a number"))
    answer(engine, runner, ask([1]))
    engine.close()
    with pytest.raises(EngineError, match="closed"):
        engine.load_adapter(ONE)


@pytest.mark.parametrize(("kv_cache_tokens", "warnings"), [(None, 1), (1024, 0)])
def test_adapters_beyond_the_budget_are_reported_once(start, caplog, kv_cache_tokens, warnings):
    engine, _ = start(memory=272 << 20, kv_cache_tokens=kv_cache_tokens)
    factor = np.zeros((16, 4096), np.float32)
    for digest in (b"1", b"2"):
        engine.load_adapter(Adapter({"layer": LoRAFactors(factor, factor.T)}, digest))
    assert caplog.text.count("Adapters take") == warnings
