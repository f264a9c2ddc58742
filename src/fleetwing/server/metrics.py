"""What `/metrics` reports. With several models, each one's metrics have a `model` label."""

import threading
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from fleetwing.engine.request import EngineClient, FinishedRequest
from fleetwing.results import Result

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAPS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 10)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_STATES, _TIERS = ("held", "cached", "blank"), ("primary", "secondary", "disk")
_GAUGES = {
    "model_loaded": "1 while the model is loaded.",
    "engine_up": "0 while the engine has failed.",
    "requests_waiting": "Requests in the queue, preempted ones included.",
    "requests_running": "Requests in the batch.",
    "predictor_error_ratio": "Mean relative error of predicted step times.",
}
_TOTALS = {  # with their fields of `CacheStats`
    "cache_queried_tokens": ("Prompt tokens looked up in the cache.", "queried_tokens"),
    "cache_reused_tokens": ("Prompt tokens found there.", "reused_tokens"),
    "cache_evictions": ("Blocks evicted.", "evictions"),
    "preemptions": ("Times that a running request gave up its blocks.", "preemptions"),
}


class _Reading(NamedTuple):
    """One model's figures at a scrape."""

    gauges: Tally[str]
    totals: Tally[str]  # over all its engines so far, like `batch_sizes`
    batch_sizes: Tally[int]


class ServerMetrics(Collector):
    """The Prometheus registry of one server. Safe on any thread."""

    def __init__(self, *, has_model_label: bool) -> None:
        self.registry = registry = CollectorRegistry()
        self._labels = labels = ["model"] if has_model_label else []
        self._models: dict[str, ModelMetrics] = {}
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *others: str) -> Counter:
            return Counter(f"fleetwing_{name}", meaning, [*labels, *others], registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...] = _WAITS) -> Histogram:
            return Histogram(f"fleetwing_{name}_seconds", meaning, labels, buckets=buckets, registry=registry)

        meaning = "HTTP requests answered."
        self.requests = Counter("fleetwing_http_requests", meaning, ["route", "status"], registry=registry)
        meaning = "Bytes of the responses that are kept for previous_response_id."
        self.stored_bytes = Gauge("fleetwing_stored_response_bytes", meaning, registry=registry)
        self.outputs = counter("outputs", "Outputs ended.", "finish_reason")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of ended requests, cached or not.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated for ended requests.")
        self.loads = counter("model_loads", "Times that the model was loaded.")
        self.load_failures = counter("model_load_failures", "Times that it failed to load.")
        meaning = "Requests that wait for the model to load."
        self.waiting = Gauge("fleetwing_model_waiting", meaning, labels, registry=registry)
        self.wait = seconds("model_wait", "Time that a request waited for the model to load.")
        self.between_tokens = seconds("between_tokens", "Time between the tokens of a stream.", _GAPS)
        self.queue = seconds("queue", "Time from submission to a request's first step.")
        self.first_token = seconds("first_token", "Time from submission to the first token.")
        self.decode = seconds("decode", "Time from the first token to the last.")

    def of(self, model: str) -> "ModelMetrics":
        if model not in self._models:
            self._models[model] = ModelMetrics(self, [model] if self._labels else [])
        return self._models[model]

    def collect(self) -> Iterator[Metric]:
        """Reads the engines' own counters when scraped, so that a step pays nothing for them."""
        readings = [(each.labels, each.read()) for each in list(self._models.values())]

        def family(kind: type[Any], name: str, meaning: str, *others: str) -> Any:
            return kind(f"fleetwing_{name}", meaning, labels=[*self._labels, *others])

        gauges = {name: family(GaugeMetricFamily, name, meaning) for name, meaning in _GAUGES.items()}
        totals = {key: family(CounterMetricFamily, name, meaning) for name, (meaning, key) in _TOTALS.items()}
        blocks = family(GaugeMetricFamily, "cache_blocks", "Blocks of the KV cache.", "state")
        hits = family(CounterMetricFamily, "cache_hits", "Blocks found in the cache.", "tier")
        sizes = family(HistogramMetricFamily, "batch_size", "Sequences in a step.")
        for labels, reading in readings:
            for name, gauge in gauges.items():
                gauge.add_metric(labels, reading.gauges[name])
            for key, total in totals.items():
                total.add_metric(labels, reading.totals[key])
            for state in _STATES:
                blocks.add_metric([*labels, state], reading.gauges[state])
            for tier in _TIERS:
                hits.add_metric([*labels, tier], reading.totals[f"{tier}_hits"])
            sizes.add_metric(labels, *_histogram(reading.batch_sizes))
        yield from (*gauges.values(), *totals.values(), blocks, hits, sizes)


class ModelMetrics:
    """One model's part of the metrics. Its counters go on from each of its engines to the next."""

    def __init__(self, server: ServerMetrics, labels: list[str]) -> None:
        def own(metric: Any) -> Any:
            return metric.labels(*labels) if labels else metric

        self.labels, self._outputs = labels, server.outputs
        self.between_tokens: Histogram = own(server.between_tokens)
        self.wait: Histogram = own(server.wait)
        self.waiting: Gauge = own(server.waiting)
        self.load_failures: Counter = own(server.load_failures)
        self._loads, self._queue = own(server.loads), own(server.queue)
        self._prompt_tokens, self._generated_tokens = own(server.prompt_tokens), own(server.generated_tokens)
        self._first_token, self._decode = own(server.first_token), own(server.decode)
        self._engine: EngineClient | None = None
        self._earlier = _Reading(Tally(engine_up=1), Tally(), Tally())
        self._lock = threading.RLock()

    def add_result(self, prompt_tokens: int, result: Result | FinishedRequest) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        if not isinstance(result, Result):
            return
        generated = sum(len(output.token_ids) for output in result.outputs)
        for output in result.outputs:
            self._outputs.labels(*self.labels, output.finish_reason).inc()
        self._generated_tokens.inc(generated)
        if generated:
            self._queue.observe(result.metrics.queue_seconds)
            self._first_token.observe(result.metrics.first_token_seconds)
            self._decode.observe(result.metrics.decode_seconds)

    def attach(self, engine: EngineClient) -> None:
        self._loads.inc()
        self._engine = engine

    def detach(self) -> None:
        with self._lock:
            self._earlier, self._engine = self.read()._replace(gauges=self._earlier.gauges), None

    def read(self) -> _Reading:
        with self._lock:
            engine, earlier = self._engine, self._earlier
            if engine is None:
                return earlier
            status, cache = engine.status(), engine.cache_stats()
        gauges: dict[str, Any] = {state: getattr(cache, f"{state}_blocks") for state in _STATES}
        values = 1, status.failure is None, status.waiting, status.running, status.predictor_error
        gauges |= zip(_GAUGES, map(float, values), strict=True)
        keys = [key for _, key in _TOTALS.values()] + [f"{tier}_hits" for tier in _TIERS]
        totals = Tally({key: getattr(cache, key) for key in keys})
        return _Reading(
            Tally(gauges), earlier.totals + totals, earlier.batch_sizes + Tally(status.batch_sizes)
        )


def _histogram(steps_of_size: Mapping[int, int]) -> tuple[list[tuple[str, int]], int]:
    """Its buckets and its sum."""
    buckets = [
        (str(bound), sum(steps for size, steps in steps_of_size.items() if size <= bound))
        for bound in _BATCH_SIZES
    ]
    total = sum(size * steps for size, steps in steps_of_size.items())
    return [*buckets, ("+Inf", sum(steps_of_size.values()))], total
