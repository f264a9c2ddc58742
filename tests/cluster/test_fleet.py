"""Adapters, restarts and failures, as the driver of a cluster meets them."""

from dataclasses import replace

import pytest
from cluster.local_replicas import answer_of, start, wait_until
from cluster.requests_of_every_kind import SAMPLED, STORY

from fleetwing.cluster import client, dispatcher
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.errors import ConfigError, ModelError

PIRATE = replace(SAMPLED, adapter="pirate")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.01)


def adapters_at(cluster, name):
    return len(cluster.engine(name).runner._adapter_slots)


def test_a_restarted_replica_gets_the_adapters_and_counters_keep_rising(
    open_cluster, one_engine, adapter_dir
):
    cluster, expected = (
        open_cluster({"replicas": 1}, adapters=None),
        answer_of(start(one_engine, STORY, PIRATE)),
    )
    handle = cluster.handles["replica-0"]
    cluster.driver.adapters.load("pirate", adapter_dir / "pirate")
    handle.events_left = 3
    processor = start(cluster.driver, STORY, PIRATE)
    wait_until(lambda: cluster.driver.engine.status().failure)
    queried = cluster.driver.engine.cache_stats().queried_tokens
    # The name moves to other weights while the request waits, and the request keeps its own.
    cluster.driver.adapters.load("pirate", adapter_dir / "poet")
    handle.restart()
    assert answer_of(processor) == expected != answer_of(start(cluster.driver, STORY, PIRATE))
    assert cluster.driver.engine.cache_stats().queried_tokens == 3 * queried > 0
    wait_until(lambda: adapters_at(cluster, "replica-0") == 1)
    cluster.driver.adapters.unload("pirate")
    wait_until(lambda: adapters_at(cluster, "replica-0") == 0)


def test_an_adapter_that_one_replica_refuses_stays_on_none(open_cluster, adapter_dir):
    cluster = open_cluster({"replicas": 2}, adapters=None)

    def refuse(adapter):
        raise MemoryError

    cluster.engine("replica-1").runner.load_adapter = refuse
    with pytest.raises(ModelError, match="replica-1 refused the adapter: out of memory"):
        cluster.driver.adapters.load("poet", adapter_dir / "poet")
    assert cluster.driver.adapters.names() == []
    wait_until(lambda: adapters_at(cluster, "replica-0") == 0)


def test_the_errors_of_a_failed_engine_reach_no_client(open_cluster, one_engine):
    cluster = open_cluster({"replicas": 2})

    def fail(step):
        raise OSError("the device is gone")

    cluster.engine("replica-0").runner.step = fail
    assert answer_of(start(cluster.driver, STORY, SAMPLED)) == answer_of(start(one_engine, STORY, SAMPLED))
    assert cluster.stats.resumed == 1 and cluster.driver.engine.status().failure is None


def test_a_request_that_brings_replicas_down_is_given_up(open_cluster):
    cluster = open_cluster({"replicas": 4})
    for handle in cluster.handles.values():
        handle.events_left = 2
    result = start(cluster.driver, STORY, SAMPLED).future.result(60)
    assert result.error == "3 replicas were lost while they ran this request"
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (6, "error")


def test_waiting_for_a_restart_has_an_end(open_cluster, monkeypatch):
    monkeypatch.setattr(dispatcher, "RESTART_SECONDS", 0.05)
    cluster = open_cluster({"replicas": 1})
    cluster.handles["replica-0"].events_left = 1
    assert "No replica came back" in start(cluster.driver, STORY, SAMPLED).future.result(60).error


def test_a_request_resumes_on_the_same_arithmetic_if_it_can(open_cluster, one_engine):
    cluster = open_cluster({"replicas": 3}, differences={"replica-1": {"kv_dtype": "int8"}})
    cluster.handles["replica-0"].events_left = 3
    assert answer_of(start(cluster.driver, STORY, SAMPLED)) == answer_of(start(one_engine, STORY, SAMPLED))
    assert (cluster.stats.resumed, cluster.stats.mixed) == (1, 0)


def test_a_replica_that_cannot_load_says_why(open_cluster):
    with pytest.raises(ConfigError, match=r"replica-0 could not start: .* needs .* of KV cache"):
        open_cluster({"replicas": 1}, memory="1MiB")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prefill_replicas": 1}, "needs --decode-replicas"),
        ({"decode_replicas": 1, "replicas": 1}, "needs --prefill-replicas"),
        ({"ray_address": "head:6379"}, "--ray-address needs --replicas"),
        ({"router": "prefix"}, "--router needs --replicas"),
        ({"replicas": 2, "router": "random"}, "prefix or round-robin"),
    ],
)
def test_flags_that_cannot_work_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        ClusterSettings(**fields)
