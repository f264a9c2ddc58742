"""Books each step: to its requests' metrics, to the cost model, and to a profile in Edge-LLM's layout."""

import math
import threading
from collections import defaultdict
from typing import Any

from fleetwing import system
from fleetwing.backends.step import StepHandle
from fleetwing.engine.cost_model import CostModel
from fleetwing.engine.sequence import ScheduledSequence, SchedulerOutput

_BINS_PER_E = 200  # Percentiles come from a histogram of logarithms: within 0.25%, in bounded memory.
# The cost model sees at most one step in this time, so that learning stays under 1% of the shortest steps.
_OBSERVATION_SECONDS = 0.003


class _Timings:
    """The distribution of one stage's times, in milliseconds."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self._squares = 0.0
        self._least = math.inf
        self._most = 0.0
        self._bins: defaultdict[int, int] = defaultdict(int)

    def add(self, ms: float) -> None:
        self.count += 1
        self.total += ms
        self._squares += ms * ms
        if ms < self._least:
            self._least = ms
        if ms > self._most:
            self._most = ms
        self._bins[round(math.log(ms + 1e-9) * _BINS_PER_E)] += 1

    def counts(self) -> list[Any]:
        return [self.count, self.total, self._squares, self._least, self._most, list(self._bins.items())]

    def add_counts(self, counts: list[Any]) -> None:
        count, total, squares, least, most, bins = counts
        self.count += count
        self.total += total
        self._squares += squares
        self._least, self._most = min(self._least, least), max(self._most, most)
        for index, number in bins:
            self._bins[index] += number

    def stage(self, stage_id: str) -> dict[str, Any]:
        mean = self.total / self.count
        return {
            "stage_id": stage_id,
            "total_runs": self.count,
            "total_gpu_time_ms": self.total,
            "average_time_per_run_ms": mean,
            "gpu_time_stats": {
                "count": self.count,
                "min_ms": self._least,
                "max_ms": self._most,
                "mean_ms": mean,
                "median_ms": self._percentile(50),
                "p95_ms": self._percentile(95),
                "p99_ms": self._percentile(99),
                "stddev_ms": math.sqrt(max(self._squares / self.count - mean * mean, 0.0)),
            },
        }

    def _percentile(self, percent: int) -> float:
        remaining = self.count * percent / 100
        for index in sorted(self._bins):
            remaining -= self._bins[index]
            if remaining <= 0:
                break
        return min(max(math.exp(index / _BINS_PER_E), self._least), self._most)


def _rates(tokens: int, runs: int, ms: float) -> dict[str, float]:
    return {
        "average_tokens_per_run": tokens / runs,
        "tokens_per_second": 1000 * tokens / ms if ms else 0.0,
        "average_time_per_token_ms": ms / tokens if tokens else 0.0,
    }


class Profile:
    """Where the time went. The engine's thread adds to it, and any thread may read it.

    A run of a section is a request. A run of a stage is a step, or a tile through a vision tower.
    """

    def __init__(self, has_draft: bool = False) -> None:
        self.prefill_runs = self.reused_tokens = 0
        self.generation_runs = self.peak_gpu_bytes = 0
        self.gpu_has_own_memory = False
        # A sequence's round gives one token, and any accepted draft tokens.
        self.rounds = self.accepted_tokens = self._draft_tokens = 0
        self._has_draft = has_draft
        self._draft_prefill = _Timings()
        self._drafting = _Timings()
        self._computed_tokens = 0
        self._prefill = _Timings()
        self._generation = _Timings()
        self._encoding_ms = 0.0  # of encoders, for the step to come
        self._images = _Timings()
        self._image_runs = self._image_count = self._image_tokens = 0
        self._lock = threading.Lock()

    def add_step(self, seconds: float, rows: int, decode_rows: int, drafts: int = 0) -> None:
        """Adds a step, whose time is split by rows. Neither count of them includes the draft tokens."""
        ms_per_row = 1000 * seconds / (rows + drafts)
        with self._lock:
            if decode_rows:
                self.rounds += decode_rows
                self._draft_tokens += drafts
                self._generation.add(ms_per_row * (decode_rows + drafts))
            if rows > decode_rows:
                self._prefill.add(ms_per_row * (rows - decode_rows) + self._encoding_ms)
                self._encoding_ms = 0.0
                self._computed_tokens += rows - decode_rows

    def add_text_encoding(self, seconds: float) -> None:
        """One run of an encoder over text, which counts as part of the next prefill."""
        self._encoding_ms += 1000 * seconds

    def add_image(self, seconds: float, tokens: int, *, opens_image: bool, opens_run: bool) -> None:
        """One run of a vision tower, over an image or a tile."""
        with self._lock:
            self._images.add(1000 * seconds)
            self._image_runs += opens_run
            self._image_count += opens_image
            self._image_tokens += tokens

    def add_drafting(self, seconds: float, prefill_seconds: float) -> None:
        with self._lock:
            self._drafting.add(1000 * max(seconds - prefill_seconds, 0))
            if prefill_seconds:
                self._draft_prefill.add(1000 * prefill_seconds)

    def counts(self) -> dict[str, Any]:
        """The profile as plain data, which unlike a report's percentiles can be added to another's."""
        with self._lock:
            held = {name: value for name, value in vars(self).items() if value is not self._lock}
            return {
                name: each.counts() if isinstance(each, _Timings) else each for name, each in held.items()
            }

    def add_counts(self, counts: dict[str, Any]) -> None:
        with self._lock:
            for name, value in counts.items():
                if isinstance(own := getattr(self, name), _Timings):
                    own.add_counts(value)
                elif isinstance(own, bool):
                    setattr(self, name, own or value)
                else:
                    setattr(self, name, own + value)

    def add_batch(self, counts: dict[str, Any]) -> None:
        """Adds the `counts` of one batch as one run, which is how Edge-LLM counts.

        The stages of a round of speculation still have a run for each step.
        """
        self._has_draft, self.gpu_has_own_memory = counts["_has_draft"], counts["gpu_has_own_memory"]
        counts = counts | {"peak_gpu_bytes": max(counts["peak_gpu_bytes"] - self.peak_gpu_bytes, 0)}
        for name in ("prefill_runs", "generation_runs", "_image_runs"):
            counts[name] = min(counts[name], 1)
        for name in ("_prefill", "_images", "_draft_prefill", *([] if self._has_draft else ["_generation"])):
            (steps, total, *_), whole = counts[name], _Timings()
            if steps:
                whole.add(total)
            counts[name] = whole.counts()
        self.add_counts(counts)

    def report(self, peak_memory: int | None = None) -> dict[str, Any]:
        """The profile in Edge-LLM's layout. `peak_memory` is that of this process, unless it is given."""
        report: dict[str, Any] = {}
        stages = []
        with self._lock:
            # After a reset, a request that was already under way still counts as a run.
            if self._prefill.count:
                runs, ms = max(self.prefill_runs, 1), self._prefill.total
                report["prefill"] = {
                    "total_runs": runs,
                    "reused_tokens": self.reused_tokens,
                    "computed_tokens": self._computed_tokens,
                    "average_time_per_run_ms": ms / runs,
                    # The format counts reused tokens in these rates.
                    **_rates(self.reused_tokens + self._computed_tokens, runs, ms),
                }
                stages.append(self._prefill.stage("llm_prefill"))
            if self._generation.count:
                stages += self._report_generation(report)
            if self._images.count:
                report["multimodal"] = {
                    "total_runs": max(self._image_runs, 1),
                    "total_images": self._image_count,
                    "total_image_tokens": self._image_tokens,
                    "average_time_per_token_ms": self._images.total / self._image_tokens,
                }
                stages.append(self._images.stage("multimodal_processing"))
        if stages:
            report["stages"] = stages
        peaks = {
            "cpu": system.peak_memory() if peak_memory is None else peak_memory,
            "gpu": self.peak_gpu_bytes,
        }
        if not self.gpu_has_own_memory:  # Edge-LLM gives a Jetson's resident memory under this name.
            peaks["unified"] = peaks["cpu"]
        for device, peak in peaks.items():
            report[f"peak_{device}_memory_bytes"] = peak
            report[f"peak_{device}_memory_mb"] = peak / (1 << 20)
        return report

    def _report_generation(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Adds its section, and returns its stages."""
        runs, tokens = max(self.generation_runs, 1), self.rounds + self.accepted_tokens
        stages = {
            "eagle_draft_prefill": self._draft_prefill,
            "eagle_construct_draft_tree": self._drafting,
            "eagle_base_verification": self._generation,
        }
        rates = _rates(tokens, runs, sum(timings.total for timings in stages.values()))
        if not self._has_draft:
            report["generation"] = {"total_runs": runs, "generated_tokens": tokens, **rates}
            return [self._generation.stage("llm_generation")]
        report["eagle_generation"] = {
            "total_runs": runs,
            "total_iterations": self.rounds,
            "total_generated_tokens": tokens,
            "average_tokens_per_run": rates["average_tokens_per_run"],
            "average_acceptance_rate": tokens / max(self.rounds, 1),
            "average_accept_length": tokens / max(self.rounds, 1),  # Edge-LLM's later name for that
            "acceptance_rate": self.accepted_tokens / max(self._draft_tokens, 1),
            "overall_tokens_per_second_excluding_base_prefill": rates["tokens_per_second"],
        }
        return [timings.stage(name) for name, timings in stages.items() if timings.count]


class StepRecorder:
    """Keeps the books of the engine's steps."""

    def __init__(self, profile: Profile, cost_model: CostModel, now: float) -> None:
        self.profile = profile
        self.batch_sizes: defaultdict[int, int] = defaultdict(int)  # how many steps had each
        self._cost_model = cost_model
        self._observe_at = self._ended_at = now

    def record(
        self,
        output: SchedulerOutput,
        current: list[ScheduledSequence],
        handle: StepHandle,
        started: float,
        now: float,
    ) -> None:
        """Books a step whose results have just come. Only its `current` parts count as work."""
        seconds = now - max(started, self._ended_at)  # A step launched early began when the last one ended.
        self._ended_at = now
        profile, batch_size = self.profile, len(output.scheduled)
        self.batch_sizes[batch_size] += 1
        rows = decode_rows = drafts = 0
        for scheduled in current:
            group = scheduled.sequence.group
            rows += scheduled.end - scheduled.start
            drafts += scheduled.num_drafts
            if not group.steps:
                profile.prefill_runs += 1
                profile.reused_tokens += scheduled.blocks.reused
            elif group.first_token_at is not None and scheduled.end == len(scheduled.sequence.tokens):
                if not group.decode_rows:
                    profile.generation_runs += 1
                group.decode_rows += 1
                decode_rows += 1
            group.steps += 1
            group.batch_sizes += batch_size
        if rows:  # A GPU times its own steps. The cost model wants a request's wait, with the host's part.
            profile.add_step(handle.device_seconds or seconds, rows, decode_rows, drafts)
        if now >= self._observe_at and seconds > 0:
            self._observe_at = now + _OBSERVATION_SECONDS
            spans = [(s.start, s.end + s.num_drafts, s.sequence.hashes) for s in output.scheduled]
            samples = output.scheduled[-1].samples.stop
            self._cost_model.observe(spans, samples, seconds, queued=now - started - seconds)
