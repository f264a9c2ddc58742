"""The runner of `llm_inference`, and what its profile has beyond that of `fleetwing run`."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import Any

from fleetwing.batch.items import BatchItem, ChatPrompt, ItemResult, Outcome
from fleetwing.batch.runner import LocalRunner, Outcomes, is_pinning, unshared
from fleetwing.engine.request import EngineRequest
from fleetwing.engine.stats import Profile
from fleetwing.frontend.renderer import TokenPrompt
from fleetwing.frontend.runtime import Runtime
from fleetwing.frontend.text.messages import image_parts
from fleetwing.params import SamplingParams


class DropInRunner(LocalRunner):
    """The runner of `llm_inference`, which reuses prefixes and counts runs as Edge-LLM does.

    An item reuses only a pinned system prompt, unless it, a cache tier or `reuses_context` asks for more.
    With `profiles_batches`, each batch ends before the next begins, and is one run of the profile.
    """

    def __init__(
        self,
        runtime: Runtime,
        model_name: str,
        batch_size: int,
        warmups: int,
        *,
        profiles_batches: bool,
        reuses_context: bool,
    ) -> None:
        super().__init__(runtime, model_name, batch_size)
        self._reuses_all = reuses_context or bool(
            runtime.config.kv_cache_dir or runtime.config.kv_host_memory
        )
        self._cache_counts: Counter[str] = Counter()
        self._seconds = 0.0
        self._warmups = warmups
        self._batches = Profile() if profiles_batches else None

    def answer(self, items: Iterable[tuple[int, BatchItem]]) -> Outcomes:
        engine, entries = self._runtime.engine, list(items)
        # Warm-ups leave nothing that later items could reuse, and no trace in the profile.
        first = sorted(entries, key=itemgetter(0))[: self._concurrency]
        for _ in range(self._warmups):
            list(super().answer((index, replace(item, bypass_cache=True)) for index, item in first))
        engine.reset_profile()
        waiting, started = iter(entries), time.perf_counter()
        if self._batches is None:
            yield from super().answer(waiting)
            return
        while batch := dict(islice(waiting, self._concurrency)):
            with closing(super().answer(batch.items())) as outcomes:
                for index, outcome in outcomes:
                    self._count(batch[index], outcome)
                    yield index, outcome
            self._seconds = time.perf_counter() - started
            self._batches.add_batch(engine.current_profile().counts())
            engine.reset_profile()

    def profile(self) -> dict[str, Any]:
        """With the keys that Edge-LLM's later releases add."""
        if self._batches is None:
            return super().profile()
        report = self._batches.report()
        drafted = report.get("eagle_generation", {})
        tokens = report.get("generation", {}).get(
            "generated_tokens", drafted.get("total_generated_tokens", 0)
        )
        if drafted and self._runtime.config.speculation == "mtp":
            report["mtp_generation"] = drafted
        if images := report.get("multimodal"):
            images["total_multimodal_tokens"] = images["total_image_tokens"]
        if self._reuses_all and self._cache_counts:
            report["context_cache"] = dict(self._cache_counts)
        report["wall_clock"] = {
            "generated_tokens": tokens,
            "total_time_ms": 1000 * self._seconds,
            "tokens_per_second": tokens / self._seconds if tokens else 0.0,
            "ms_per_token": 1000 * self._seconds / tokens if tokens else 0.0,
        }
        return report

    def _count(self, item: BatchItem, outcome: Outcome) -> None:
        if isinstance(outcome, ItemResult):
            reused = outcome.result.num_cached_tokens
            has_images = isinstance(item.prompt, ChatPrompt) and bool(image_parts(item.prompt.messages))
            self._cache_counts.update(
                admitted_sequences=1,
                hit_sequences=int(reused > 0),
                media_aware_sequences=int(has_images),
                lookup_bypass_sequences=int(item.bypass_cache),
                reused_tokens=reused,
            )

    def _pin(self, prefix: TokenPrompt, params: SamplingParams, for_images: bool) -> None:
        super()._pin(prefix, params, for_images)
        if self._batches:  # Edge-LLM leaves this work out. The batch itself has not begun.
            self._runtime.engine.reset_profile()

    def _wants_pinned_length(self, item: BatchItem) -> bool:
        return is_pinning(item) or (bool(self._pinned) and not self._reuses_all)

    def _engine_request(self, item: BatchItem, request: EngineRequest, pinned: int) -> EngineRequest:
        if self._reuses_all or item.asks_for_reuse or item.params.cache_salt or item.params.retention:
            return request
        if pinned:
            return replace(request, max_reuse=pinned)
        # A salt also keeps it from the cached outputs of a vision tower.
        return replace(request, cache_salt=unshared(item.params).cache_salt)
