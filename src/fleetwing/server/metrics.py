"""What `/metrics` reports."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from fleetwing.engine.request import EngineClient
from fleetwing.results import Result

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAPS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 10)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class ServerMetrics:
    """The Prometheus registry of one server. Safe on any thread."""

    def __init__(self, engine: EngineClient) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fleetwing_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"fleetwing_{name}_seconds", meaning, buckets=buckets, registry=registry)

        self.requests = counter("http_requests", "HTTP requests answered.", "route", "status")
        self.between_tokens = seconds("between_tokens", "Time between the tokens of a stream.", _GAPS)
        self._outputs = counter("outputs", "Outputs ended.", "finish_reason")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of ended requests, cached or not.")
        self._generated_tokens = counter("generated_tokens", "Tokens generated for ended requests.")
        self._queue = seconds("queue", "Time from submission to a request's first step.", _WAITS)
        self._first_token = seconds("first_token", "Time from submission to the first token.", _WAITS)
        self._decode = seconds("decode", "Time from the first token to the last.", _WAITS)

    def add_result(self, result: Result) -> None:
        generated = sum(len(output.token_ids) for output in result.outputs)
        for output in result.outputs:
            self._outputs.labels(output.finish_reason).inc()
        self._prompt_tokens.inc(len(result.prompt_token_ids))
        self._generated_tokens.inc(generated)
        if generated:
            self._queue.observe(result.metrics.queue_seconds)
            self._first_token.observe(result.metrics.first_token_seconds)
            self._decode.observe(result.metrics.decode_seconds)


class _EngineCollector(Collector):
    """Reads the engine's own counters when scraped, so that a step pays nothing for them."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        status, cache = self._engine.status(), self._engine.cache_stats()
        for name, meaning, value in (
            ("engine_up", "0 once the engine has failed.", int(status.failure is None)),
            ("requests_waiting", "Requests in the queue, preempted ones included.", status.waiting),
            ("requests_running", "Requests in the batch.", status.running),
            ("predictor_error_ratio", "Mean relative error of predicted step times.", status.predictor_error),
        ):
            yield GaugeMetricFamily(f"fleetwing_{name}", meaning, value)
        for name, meaning, value in (
            ("cache_queried_tokens", "Prompt tokens looked up in the cache.", cache.queried_tokens),
            ("cache_reused_tokens", "Prompt tokens found there.", cache.reused_tokens),
            ("cache_evictions", "Blocks evicted.", cache.evictions),
            ("preemptions", "Times that a running request gave up its blocks.", cache.preemptions),
        ):
            yield CounterMetricFamily(f"fleetwing_{name}", meaning, value)

        blocks = GaugeMetricFamily("fleetwing_cache_blocks", "Blocks of the KV cache.", labels=["state"])
        for state in ("held", "cached", "blank"):
            blocks.add_metric([state], getattr(cache, f"{state}_blocks"))
        yield blocks
        hits = CounterMetricFamily("fleetwing_cache_hits", "Blocks found in the cache.", labels=["tier"])
        for tier in ("primary", "secondary", "disk"):
            hits.add_metric([tier], getattr(cache, f"{tier}_hits"))
        yield hits
        yield _batch_sizes(status.batch_sizes)


def _batch_sizes(steps_of_size: Mapping[int, int]) -> Metric:
    buckets = [
        (str(bound), sum(steps for size, steps in steps_of_size.items() if size <= bound))
        for bound in _BATCH_SIZES
    ]
    return HistogramMetricFamily(
        "fleetwing_batch_size",
        "Sequences in a step.",
        buckets=[*buckets, ("+Inf", sum(steps_of_size.values()))],
        sum_value=sum(size * steps for size, steps in steps_of_size.items()),
    )
