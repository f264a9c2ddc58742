"""The scheduler knows sequences, budgets and blocks. A feature reaches it as a property or a policy."""

import inspect
import re

import pytest
from engine.history_runner import Collector, ask

from fleetwing.engine import fairness, scheduler
from fleetwing.engine.sequence import SequenceStatus

FEATURES = re.compile(
    r"(?<![a-z])(edge|cloud|pipelin|media|image|encoder|layout|source|pin(s|ned)?(?![a-z])|beam|choice|guide"
    r"|grammar|specul|draft|adapter|(un)?score|logprob)",
    re.IGNORECASE,
)


@pytest.mark.parametrize("module", [scheduler, fairness])
def test_the_scheduler_names_no_feature(module):
    assert [line for line in inspect.getsource(module).splitlines() if FEATURES.search(line)] == []


def test_a_sequence_has_blocks_exactly_when_its_status_says_so(start):
    engine, runner = start(kv_cache_tokens=128)
    queues, sequences, seen = engine._queues, set(), set()

    def check():
        sequences.update(each for group in queues.groups.values() for each in group.sequences.values())
        seen.update(each.status for each in sequences)
        assert {each.id for each in sequences if each.has_blocks} == engine._cache.live.keys()
        assert sum(each.status is SequenceStatus.WAITING for each in sequences) == queues.waiting.size

    runner.before_step = check
    collectors = [Collector() for _ in range(4)]
    engine.submit([(ask([index] * 20, 60), each) for index, each in enumerate(collectors)])
    assert [each.outcome.error for each in collectors] == [None] * 4
    assert engine.cache_stats().preemptions
    assert seen == {SequenceStatus.WAITING, SequenceStatus.RUNNING, SequenceStatus.FINISHED}
    assert all(each.is_finished for each in sequences)
