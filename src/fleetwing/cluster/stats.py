"""The replicas' counters added up, as if they were one engine's, and the metrics of the cluster itself."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cache.events import CacheStats
from fleetwing.cluster.messages import Json
from fleetwing.cluster.router import ReplicaInfo
from fleetwing.engine.request import EngineStatus

_FIELDS = [field.name for field in dataclasses.fields(CacheStats)]
_LEVELS = [name for name in _FIELDS if name.endswith("_blocks")]
_COUNTS = [name for name in _FIELDS if name not in (*_LEVELS, "block_tokens")]


class FleetStats(Collector):
    """The counters of a fleet, which never fall, even when a replica restarts.

    The fleet's thread writes them, and any may read.
    """

    def __init__(self, replicas: Sequence[ReplicaInfo]) -> None:
        self.hand_offs = {"pulled": 0, "recomputed": 0}
        self.hand_off_bytes = 0
        self.resumed = 0
        self.mixed = 0
        self._replicas = replicas
        self._latest: dict[str, Json] = {}  # of each replica that is up
        self._counts: Counter[str] = Counter()
        self._batch_sizes: Counter[int] = Counter()

    def update(self, name: str, report: Json) -> None:
        """Adds what a replica has counted since its last report. Its first report is the baseline."""
        before = self._latest.get(name, report)
        for key in _COUNTS:
            self._counts[key] += report["cache"][key] - before["cache"][key]
        sizes = dict(before["status"]["batch_sizes"])
        for size, steps in report["status"]["batch_sizes"]:
            self._batch_sizes[size] += steps - sizes.get(size, 0)
        self._latest[name] = {key: report[key] for key in ("cache", "status", "outage")}

    def forget(self, name: str) -> None:
        self._latest.pop(name, None)

    def status(self, open_requests: int, failure: str | None) -> EngineStatus:
        latest = [report["status"] for report in self._latest.copy().values()]
        running = min(sum(status["running"] for status in latest), open_requests)
        batch_sizes = dict(self._batch_sizes)
        return EngineStatus(
            waiting=open_requests - running,
            running=running,
            failure=failure,
            steps=sum(batch_sizes.values()),
            batch_sizes=batch_sizes,
            predictor_error=sum(status["predictor_error"] for status in latest) / max(len(latest), 1),
        )

    def outage(self) -> str | None:
        """Why requests must wait, if the model is split and no replica can reach its cloud."""
        causes: list[str | None] = [report["outage"] for report in self._latest.copy().values()]
        return causes[0] if causes and all(causes) else None

    def cache_stats(self) -> CacheStats:
        latest = [report["cache"] for report in self._latest.copy().values()]
        levels = {key: sum(cache[key] for cache in latest) for key in _LEVELS}
        return CacheStats(block_tokens=BLOCK_TOKENS, **levels, **{key: self._counts[key] for key in _COUNTS})

    def collect(self) -> Iterator[Metric]:
        labels = ["replica", "role"]
        up = GaugeMetricFamily("fleetwing_replica_up", "1 while a replica serves.", labels=labels)
        load = GaugeMetricFamily("fleetwing_replica_requests", "Requests at a replica.", labels=labels)
        for replica in self._replicas:
            up.add_metric([replica.name, replica.role], replica.is_up)
            load.add_metric([replica.name, replica.role], replica.prefills + replica.decodes)
        hand_offs = CounterMetricFamily("fleetwing_hand_offs", "Prompts handed to a decoder.", labels=["how"])
        for how, number in self.hand_offs.items():
            hand_offs.add_metric([how], number)
        yield from (up, load, hand_offs)
        for name, meaning, value in (
            ("hand_off_bytes", "KV bytes that decoders pulled.", self.hand_off_bytes),
            ("resumed_requests", "Times that a request lost its replica and went on.", self.resumed),
            ("mixed_requests", "Times that a request went on with other arithmetic.", self.mixed),
        ):
            yield CounterMetricFamily(f"fleetwing_{name}", meaning, value)
