"""The prompts of one body have one share of a replica, whatever its role."""

import threading

import pytest
from cluster.local_replicas import start, wait_until

from fleetwing import SamplingParams

LONG = SamplingParams(max_tokens=400, ignore_eos=True)


@pytest.mark.parametrize(
    "settings", [{"replicas": 2}, {"prefill_replicas": 1, "decode_replicas": 1}], ids=["whole", "hand-off"]
)
def test_a_short_request_does_not_wait_for_any_prompt_of_a_large_body(open_cluster, settings):
    cluster = open_cluster(settings, max_batch_size=4, kv_cache_tokens=2048, speculation="off")
    body = [cluster.driver.prepare([100 + index] * 100, LONG) for index in range(32)]
    ended = threading.Event()
    decoders = [name for name in cluster.handles if not name.startswith("prefill")]
    for name in decoders:  # Their steps are slow enough for the body to last.
        runner = cluster.engine(name).runner
        runner.step = lambda step, run=runner.step: (ended.wait(0.02), run(step))[1]
    cluster.driver.submit(body)
    wait_until(lambda: all(cluster.engine(name).status().running == 4 for name in decoders))
    short = start(cluster.driver, [7] * 40, SamplingParams(max_tokens=3, ignore_eos=True))
    wait_until(lambda: short.future.done() or any(processor.future.done() for processor in body))
    assert not any(processor.future.done() for processor in body)
    assert len(short.future.result().outputs[0].token_ids) == 3
    ended.set()
    cluster.driver.cancel(body)
    cluster.wait_until_nothing_is_held()
