"""Runs the encoder for the media that a step's tokens reach.

After the scheduler has chosen a step, each span of media in it needs the encoder's output. That comes from a
cache, by content, or from a run on another thread, so that a long run holds up only its own call. A sequence
whose span is not ready is cut short before it, and goes on in a later step.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from fleetwing import system
from fleetwing.backends.base import ModelRunner
from fleetwing.backends.step import NO_ADAPTER, Step
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.media import EncoderOutput, MediaLayout
from fleetwing.engine.memory import MemoryPlan
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.request import AdapterHandle
from fleetwing.engine.sequence import (
    CallId,
    RequestFailure,
    SchedulerOutput,
    Sequence,
    SequenceGroup,
    guarded,
)
from fleetwing.engine.stats import Profile
from fleetwing.errors import format_size
from fleetwing.ir.program import Graph
from fleetwing.models.media import ImageMemory, MediaSpan
from fleetwing.threads import WorkerPool

# A step waits so long for a run. Taking turns gets more out of the cores than sharing them does.
_PATIENCE_SECONDS = 0.25
# After this long a step starts no further run, since streams and cancellations wait for it.
_TURN_SECONDS = 0.05
_IDLE_SECONDS = 0.01  # how long a new request may lie unseen while all others wait for an image or a run
_TOO_LARGE = {"image": ("an image", "Set max_image_tokens"), "text": ("an input", "Shorten it")}


class EncoderCacheKey(NamedTuple):
    """All that decides an output of the encoder, and who may share it."""

    digest: bytes
    adapter: bytes | None
    salt: str


class EncoderCache:
    """The most recently used outputs that fit in so many bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._entries: OrderedDict[EncoderCacheKey, EncoderOutput] = OrderedDict()

    def get(self, key: EncoderCacheKey) -> EncoderOutput | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: EncoderCacheKey, output: EncoderOutput) -> None:
        if output.nbytes <= self._capacity:
            self._entries[key] = output
            self._size += output.nbytes
            while self._size > self._capacity:
                self._size -= self._entries.popitem(last=False)[1].nbytes


class _Run(NamedTuple):
    """One run of the encoder."""

    future: Future[tuple[EncoderOutput, float]]  # with the seconds that it took
    group: SequenceGroup
    adapter: AdapterHandle | None  # held, so that its slot is not given to another meanwhile
    is_large: bool


class EncoderRuns:
    """The runs whose outputs have not been taken yet. One large span and one small can be under way at once.

    A span is large if it needs memory beyond the runner's scratch. Only the engine's thread calls this.
    """

    def __init__(self, runner: ModelRunner, adapters: AdapterSlots, clock: Callable[[], float]) -> None:
        self._runner = runner
        self._adapters = adapters
        self._clock = clock
        self._runs: dict[EncoderCacheKey, _Run] = {}
        self._workers = WorkerPool(2, "fleetwing-encoder")

    def __contains__(self, key: EncoderCacheKey) -> bool:
        return key in self._runs

    def pending(self) -> list[Future[tuple[EncoderOutput, float]]]:
        return [run.future for run in self._under_way()]

    def waiting_calls(self) -> set[CallId]:
        return {run.group.call for run in self._under_way() if run.group.sequences}

    def has_room_for(self, span: MediaSpan) -> bool:
        is_large = self._is_large(span)
        return all(run.is_large != is_large for run in self._under_way())

    def start(
        self, key: EncoderCacheKey, group: SequenceGroup, span: MediaSpan, adapter: AdapterHandle | None
    ) -> None:
        """Returns when the run is over, or has taken long enough that others should go on."""
        if adapter:
            self._adapters.acquire(adapter)
        slot = adapter.slot if adapter else NO_ADAPTER
        if self._runner.encodes_concurrently:
            wait([future := self._workers.submit(self._encode, span, slot)], _PATIENCE_SECONDS)
        else:
            future = Future()
            try:
                future.set_result(self._encode(span, slot))
            except RequestFailure as failure:
                future.set_exception(failure)
        self._runs[key] = _Run(future, group, adapter, self._is_large(span))

    def take(self, key: EncoderCacheKey) -> tuple[EncoderOutput, float] | None:
        """A run's output and its seconds, if it is over. Raises `RequestFailure` if it failed."""
        if key not in self._runs or not self._runs[key].future.done():
            return None
        run = self._runs.pop(key)
        if run.adapter:
            self._adapters.release(run.adapter)
        return run.future.result()

    def abandoned(self) -> list[EncoderCacheKey]:
        """The keys of those whose requests have ended."""
        return [key for key, run in self._runs.items() if not run.group.sequences]

    def _under_way(self) -> list[_Run]:
        return [run for run in self._runs.values() if not run.future.done()]

    def _is_large(self, span: MediaSpan) -> bool:
        return self._runner.encoding_bytes(span.run_tokens or span.length) > 0

    def _encode(self, span: MediaSpan, adapter: int) -> tuple[EncoderOutput, float]:
        started = self._clock()
        # An encoder touches no block, so whatever goes wrong in it leaves the other requests sound.
        output = guarded(self._runner.encode, guarded(span.load), adapter)
        if len(output) != span.length:
            raise RequestFailure(f"The encoder gave {len(output)} rows for {span.length} tokens")
        return output, self._clock() - started


class _Prefetches:
    """The images that are being decoded on other threads, or whose tiles are being encoded.

    They fit in so many bytes, but there is always room for two, so one request never shuts out another.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: dict[Sequence, tuple[MediaSpan, Future[Any]]] = {}

    def keep_only(self, is_wanted: Callable[[Sequence], bool]) -> None:
        if self._held:
            self._held = {sequence: held for sequence, held in self._held.items() if is_wanted(sequence)}

    def is_ready(self, sequence: Sequence, span: MediaSpan) -> bool:
        """Starts on the span, if there is room. The newest sequence gives way, so the oldest advances."""
        if span.prefetch is None:
            return True
        if not self._fits(span, self._older_than(sequence)):
            self._held.pop(sequence, None)
            return False
        others = sorted(self._held.keys() - {sequence}, key=attrgetter("rank"))
        while not self._fits(span, others):
            del self._held[others.pop()]
        future = guarded(span.prefetch)
        self._held[sequence] = span, future
        return future.done()

    def holds_up(self, sequence: Sequence, span: MediaSpan) -> bool:
        """Whether the span is being decoded, or has no room for that."""
        if held := self._held.get(sequence):
            return not held[1].done()
        return span.prefetch is not None and not self._fits(span, self._older_than(sequence))

    def pending(self) -> list[Future[Any]]:
        return [future for _, future in self._held.values() if not future.done()]

    def _older_than(self, sequence: Sequence) -> list[Sequence]:
        return [other for other in self._held if other.rank < sequence.rank]

    def _fits(self, span: MediaSpan, beside: list[Sequence]) -> bool:
        taken = sum(self._held[sequence][0].resized_bytes for sequence in beside)
        return len(beside) < 2 or taken + span.resized_bytes <= self._capacity


class EncoderScheduler:
    """Decides when each span is encoded, so that calls share the encoder fairly.

    The core schedules around `stalled_calls`, calls `supply` on what was chosen, and then `attach`.
    """

    def __init__(
        self,
        graph: Graph,
        runner: ModelRunner,
        queues: RequestQueues,
        cache: KVCacheCoordinator,
        plan: MemoryPlan,
        runs: EncoderRuns,
    ) -> None:
        self._layers = {module for matrix in graph.tensors("matrix") for module in matrix.modules}
        self._runner = runner
        self._queues = queues
        self._cache = cache
        self._runs = runs
        self._outputs = EncoderCache(plan.encoded_bytes)
        self._spare_bytes = plan.spare_bytes
        self._prefetches = _Prefetches(ImageMemory.of(plan.image_bytes).resized)
        # By sequence and then by a span's start: what this step needs, or the next of a span cut in two.
        self._in_use: dict[int, dict[int, EncoderOutput]] = {}
        self._last_served: set[CallId] = set()  # the calls for which the last step ran the encoder
        self._wanted: dict[Sequence, MediaSpan] = {}  # the span before which each was last cut short

    def stalled_calls(self) -> set[CallId]:
        """Those with a sequence that waits for an image to be decoded, or for a run to end."""
        return {
            sequence.group.call
            for sequence, span in self._wanted.items()
            if sequence.id in self._cache.live
            and (self._prefetches.holds_up(sequence, span) or not self._runs.has_room_for(span))
        }

    def supply(self, output: SchedulerOutput, profile: Profile) -> None:
        """Cuts each sequence short before the first span that must wait for a later step.

        While another call's prompt is in the batch, no call has the encoder in two steps running.
        A call whose run outlasts a step sits out until it is over, as that run is its share of the cores.
        A request whose span cannot be encoded ends here, so no row ever runs without its values.
        """
        live, batch = self._cache.live, output.sequences
        for key in self._runs.abandoned():  # A client that gave up may well try again.
            with suppress(RequestFailure):
                if done := self._runs.take(key):
                    self._outputs.put(key, done[0])
        self._in_use = {id: outputs for id, outputs in self._in_use.items() if id in live}
        self._wanted = {s: span for s, span in self._wanted.items() if s.id in live and _has_media_left(s)}
        self._prefetches.keep_only(lambda s: s.id in live and _has_media_left(s))
        with_media = list(filter(_has_media_left, batch))
        last_served, self._last_served = self._last_served, set()
        if not with_media and not self._runs.pending():
            return
        prompts = {s.group.call for s in batch if s.group.first_token_at is None}
        resting = last_served if prompts - last_served else set()
        spent = 0.0
        for sequence in sorted(with_media, key=attrgetter("rank")):
            group = sequence.group
            may_encode = spent < _TURN_SECONDS and group.call not in resting
            try:
                if group.layout and group.sequences:  # It may have failed for another of its sequences.
                    spent += self._supply(sequence, group.layout, may_encode, profile)
            except RequestFailure as failure:
                self._queues.fail(group, str(failure))
        waiting = self._runs.waiting_calls()
        for sequence in batch:
            if sequence.id in live and sequence.group.call in waiting:
                self._cache.roll_back(sequence.id, sequence.blocks.length - sequence.blocks.computed)
        output.trim()
        if not output and (pending := [*self._prefetches.pending(), *self._runs.pending()]):
            wait(pending, _IDLE_SECONDS, FIRST_COMPLETED)

    def close(self) -> None:
        wait(self._runs.pending())

    def attach(self, step: Step, batch: list[Sequence]) -> None:
        """Gives the step its overlay, shifts and lookahead."""
        for sequence, row in zip(batch, step.query_offsets, strict=False):
            if layout := sequence.group.layout:
                end, outputs = sequence.blocks.length, self._in_use.pop(sequence.id, {})
                layout.attach(step, row, sequence.blocks.computed, end, outputs)
                for span in layout.within(end - 1, end):
                    if end < span.end:
                        self._in_use[sequence.id] = {span.start: outputs[span.start]}

    def _supply(self, sequence: Sequence, layout: MediaLayout, may_encode: bool, profile: Profile) -> float:
        """Encodes one span at most, and gives the seconds that took."""
        blocks, group, seconds = sequence.blocks, sequence.group, 0.0
        adapter = group.request.adapter
        if adapter and self._layers.isdisjoint(adapter.layers):
            adapter = None
        outputs = self._in_use.setdefault(sequence.id, {})
        self._wanted.pop(sequence, None)
        for span in layout.within(blocks.computed, blocks.length):
            key = EncoderCacheKey(
                span.digest, adapter.digest if adapter else None, group.request.salt_at(span.start)
            )
            output = outputs[span.start] if span.start in outputs else self._outputs.get(key)
            if output is None:
                may_start = key not in self._runs and self._prefetches.is_ready(sequence, span) and may_encode
                if may_start and self._runs.has_room_for(span):
                    self._require_memory(span)
                    self._runs.start(key, group, span, adapter)
                if not (done := self._runs.take(key)):
                    self._wanted[sequence] = span
                    self._cache.roll_back(sequence.id, blocks.length - max(span.start, blocks.computed))
                    break
                (output, seconds), may_encode = done, False
                self._outputs.put(key, output)
                self._last_served.add(group.call)
                _record(profile, group, span, seconds)
            outputs[span.start] = output
        return seconds

    def _require_memory(self, span: MediaSpan) -> None:
        """Fails a request whose span is too large to encode, as the system would kill the process."""
        if not (needed := self._runner.encoding_bytes(span.run_tokens or span.length)):
            return
        room = min(self._spare_bytes, system.available_memory() or self._spare_bytes)
        if needed <= room:
            return
        most = bisect_right(range(1, span.length), room, key=self._runner.encoding_bytes)
        what, shrink = _TOO_LARGE[span.modality]
        advice = f"{shrink} to {most} or fewer" if span.can_shrink else "Give it more memory"
        holder = "the memory budget" if room == self._spare_bytes else "the machine"
        raise RequestFailure(
            f"Encoding {what} of {span.length} tokens needs {format_size(needed)}, but {holder} has "
            f"{format_size(room)} to spare. {advice}"
        )


def _has_media_left(sequence: Sequence) -> bool:
    layout = sequence.group.layout
    return layout is not None and sequence.blocks.computed < layout.end


def _record(profile: Profile, group: SequenceGroup, span: MediaSpan, seconds: float) -> None:
    if span.modality == "text":
        profile.add_text_encoding(seconds)
    else:
        profile.add_image(seconds, span.length, opens_image=span.opens_image, opens_run=not group.encoded)
    group.encoded = True
