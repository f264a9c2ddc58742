"""Runs of the encoder, each on a thread of its own, so that a long one holds up only its own call."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing import system
from fleetwing.backends.step import NO_ADAPTER, ModelRunner, OverlayRows, Step
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.media import MediaLayout, join_overlays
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
from fleetwing.ir.ops import Linear
from fleetwing.ir.program import Graph
from fleetwing.models.media import MediaSpan, PictureMemory
from fleetwing.threads import WorkerPool

# A step waits so long for a run. Taking turns gets more out of the cores than sharing them does.
_PATIENCE_SECONDS = 0.25

EncoderOutput = NDArray[np.float32]


class EncoderCacheKey(NamedTuple):
    """All that decides an output of the encoder, and who may share it."""

    digest: bytes
    adapter: bytes | None
    salt: str


class _Run(NamedTuple):
    future: Future[tuple[EncoderOutput, float]]  # with the seconds that it took
    group: SequenceGroup
    adapter: AdapterHandle | None  # held, so that its slot is not given to another meanwhile
    is_large: bool


class EncoderRunner:
    """The runs whose outputs have not been taken yet. One large piece and one small can be under way at once.

    A piece is large if it needs memory beyond the back end's scratch. Only the engine's thread calls this.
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

    def has_room_for(self, piece: MediaSpan) -> bool:
        is_large = self._is_large(piece)
        return all(run.is_large != is_large for run in self._under_way())

    def start(
        self, key: EncoderCacheKey, group: SequenceGroup, piece: MediaSpan, adapter: AdapterHandle | None
    ) -> None:
        """Returns when the run is over, or has taken long enough that others should go on."""
        if adapter:
            self._adapters.acquire(adapter)
        slot = adapter.slot if adapter else NO_ADAPTER
        if self._runner.encodes_concurrently:
            wait([future := self._workers.submit(self._encode, piece, slot)], _PATIENCE_SECONDS)
        else:
            future = Future()
            try:
                future.set_result(self._encode(piece, slot))
            except RequestFailure as failure:
                future.set_exception(failure)
        self._runs[key] = _Run(future, group, adapter, self._is_large(piece))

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

    def close(self) -> None:
        wait(self.pending())

    def _under_way(self) -> list[_Run]:
        return [run for run in self._runs.values() if not run.future.done()]

    def _is_large(self, piece: MediaSpan) -> bool:
        return self._runner.encoding_bytes(piece.length) > 0

    def _encode(self, piece: MediaSpan, adapter: int) -> tuple[EncoderOutput, float]:
        started = self._clock()
        # An encoder touches no block, so whatever goes wrong in it leaves the other requests sound.
        output = guarded(self._runner.encode, guarded(piece.load), adapter)
        if len(output) != piece.length:
            raise RequestFailure(f"The encoder gave {len(output)} rows for {piece.length} tokens")
        return output, self._clock() - started


# MERGED: Runs the encoder for the media that a step's rows reach, and keeps its outputs by content.


# After this long a step starts no further run of the encoder, since streams and cancellations wait for it.
_TURN_SECONDS = 0.05
_IDLE_SECONDS = 0.01  # how long a new request may lie unseen while all others wait for a picture or a run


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


class _Prefetches:
    """The pictures that are being decoded on other threads, or whose tiles are being encoded.

    They fit in so many bytes, but there is always room for two, so one request never shuts out another.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: dict[Sequence, tuple[MediaSpan, Future[Any]]] = {}

    def keep_only(self, is_wanted: Callable[[Sequence], bool]) -> None:
        if self._held:
            self._held = {sequence: held for sequence, held in self._held.items() if is_wanted(sequence)}

    def is_ready(self, sequence: Sequence, piece: MediaSpan) -> bool:
        """Starts on the piece, if there is room. The newest sequence gives way, so the oldest advances."""
        if piece.prefetch is None:
            return True
        if not self._fits(piece, self._older_than(sequence)):
            self._held.pop(sequence, None)
            return False
        others = sorted(self._held.keys() - {sequence}, key=attrgetter("rank"))
        while not self._fits(piece, others):
            del self._held[others.pop()]
        future = guarded(piece.prefetch)
        self._held[sequence] = piece, future
        return future.done()

    def holds_up(self, sequence: Sequence, piece: MediaSpan) -> bool:
        """Whether the piece is being decoded, or has no room for that."""
        if held := self._held.get(sequence):
            return not held[1].done()
        return piece.prefetch is not None and not self._fits(piece, self._older_than(sequence))

    def pending(self) -> list[Future[Any]]:
        return [future for _, future in self._held.values() if not future.done()]

    def _older_than(self, sequence: Sequence) -> list[Sequence]:
        return [other for other in self._held if other.rank < sequence.rank]

    def _fits(self, piece: MediaSpan, beside: list[Sequence]) -> bool:
        taken = sum(self._held[sequence][0].resized_bytes for sequence in beside)
        return len(beside) < 2 or taken + piece.resized_bytes <= self._capacity


class EncoderScheduler:
    """Each step schedules around `stalled_calls`, calls `supply` on what it chose, and then `attach`."""

    def __init__(
        self,
        graph: Graph,
        runner: ModelRunner,
        queues: RequestQueues,
        cache: KVCacheCoordinator,
        plan: MemoryPlan,
        runs: EncoderRunner,
    ) -> None:
        self._layers = {layer for op in graph.ops if isinstance(op, Linear) for layer in op.layers}
        self._runner = runner
        self._queues = queues
        self._cache = cache
        self._runs = runs
        self._outputs = EncoderCache(plan.encoded_bytes)
        self._spare_bytes = plan.spare_bytes
        self._prefetches = _Prefetches(PictureMemory.of(plan.picture_bytes).resized)
        # By sequence and then by a piece's start: what this step needs, or the next of a piece cut in two.
        self._in_use: dict[int, dict[int, EncoderOutput]] = {}
        self._last_served: set[CallId] = set()  # the calls for which the last step ran the encoder
        self._wanted: dict[Sequence, MediaSpan] = {}  # the piece before which each was last cut short

    def stalled_calls(self) -> set[CallId]:
        """Those with a sequence that waits for a picture to be decoded, or for a run to end."""
        return {
            sequence.group.call
            for sequence, piece in self._wanted.items()
            if sequence.id in self._cache.live
            and (self._prefetches.holds_up(sequence, piece) or not self._runs.has_room_for(piece))
        }

    def supply(self, output: SchedulerOutput, profile: Profile) -> None:
        """Cuts each sequence short before the first piece that must wait for a later step.

        While another call's prompt is in the batch, no call has the encoder in two steps running.
        A call whose run outlasts a step sits out until it is over, as that run is its share of the cores.
        A request whose piece cannot be encoded ends here, so no row ever runs without its values.
        """
        live, batch = self._cache.live, output.sequences
        for key in self._runs.abandoned():  # A client that gave up may well try again.
            with suppress(RequestFailure):
                if done := self._runs.take(key):
                    self._outputs.put(key, done[0])
        self._in_use = {id: outputs for id, outputs in self._in_use.items() if id in live}
        self._wanted = {s: piece for s, piece in self._wanted.items() if s.id in live and _is_needy(s)}
        self._prefetches.keep_only(lambda s: s.id in live and _is_needy(s))
        needy = list(filter(_is_needy, batch))
        last_served, self._last_served = self._last_served, set()
        if not needy and not self._runs.pending():
            return
        prompts = {s.group.call for s in batch if s.group.first_token_at is None}
        resting = last_served if prompts - last_served else set()
        spent = 0.0
        for sequence in sorted(needy, key=attrgetter("rank")):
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
        self._runs.close()

    def attach(self, step: Step, batch: list[Sequence]) -> None:
        """Gives the step its overlay, shifts and source lengths."""
        parts = []
        for sequence, first_row in zip(batch, step.query_offsets, strict=False):
            layout, start, end = sequence.group.layout, sequence.blocks.computed, sequence.blocks.length
            if layout is None:
                continue
            if layout.has_grids:
                if step.shifts is None:
                    step.shifts = np.zeros((len(step.token_ids), 3), np.int32)
                step.shifts[first_row : first_row + end - start] = layout.shifts(start, end)
            outputs = self._in_use.pop(sequence.id, {})
            for rows, values in layout.overlay(start, end, outputs):
                parts.append(OverlayRows(rows + np.int32(first_row), values))
            for piece in layout.within(end - 1, end):
                if end < piece.end:
                    self._in_use[sequence.id] = {piece.start: outputs[piece.start]}
        step.overlay = join_overlays(parts)
        if batch[0].group.request.source_length:
            step.source_lengths = [sequence.group.request.source_length for sequence in batch]

    def _supply(self, sequence: Sequence, layout: MediaLayout, may_encode: bool, profile: Profile) -> float:
        """Encodes one piece at most, and gives the seconds that took."""
        blocks, group, seconds = sequence.blocks, sequence.group, 0.0
        adapter = group.request.adapter
        if adapter and self._layers.isdisjoint(adapter.layers):
            adapter = None
        outputs = self._in_use.setdefault(sequence.id, {})
        self._wanted.pop(sequence, None)
        for piece in layout.within(blocks.computed, blocks.length):
            key = EncoderCacheKey(
                piece.digest, adapter.digest if adapter else None, group.request.salt_at(piece.start)
            )
            output = outputs[piece.start] if piece.start in outputs else self._outputs.get(key)
            if output is None:
                may_start = (
                    key not in self._runs and self._prefetches.is_ready(sequence, piece) and may_encode
                )
                if may_start and self._runs.has_room_for(piece):
                    self._require_memory(piece, is_source=bool(group.request.source_length))
                    self._runs.start(key, group, piece, adapter)
                if not (done := self._runs.take(key)):
                    self._wanted[sequence] = piece
                    self._cache.roll_back(sequence.id, blocks.length - max(piece.start, blocks.computed))
                    break
                (output, seconds), may_encode = done, False
                self._outputs.put(key, output)
                self._last_served.add(group.call)
                _record(profile, group, piece, seconds)
            outputs[piece.start] = output
        return seconds

    def _require_memory(self, piece: MediaSpan, *, is_source: bool) -> None:
        """Pages are taken as they are written, so the system would answer a lack of them with a kill."""
        if not (needed := self._runner.encoding_bytes(piece.length)):
            return
        room = min(self._spare_bytes, system.available_memory() or self._spare_bytes)
        if needed <= room:
            return
        most = bisect_right(range(1, piece.length), room, key=self._runner.encoding_bytes)
        what, advice = ("an input", "Shorten it") if is_source else ("an image", "Set max_image_tokens")
        holder = "the memory budget" if room == self._spare_bytes else "the machine"
        raise RequestFailure(
            f"Encoding {what} of {piece.length} tokens needs {format_size(needed)}, but {holder} has "
            f"{format_size(room)} to spare. {advice} to {most} or fewer"
        )


def _is_needy(sequence: Sequence) -> bool:
    layout = sequence.group.layout
    return layout is not None and sequence.blocks.computed < layout.end


def _record(profile: Profile, group: SequenceGroup, piece: MediaSpan, seconds: float) -> None:
    if group.request.source_length:
        profile.add_source(seconds)
    else:
        profile.add_image(seconds, piece.length, opens_image=piece.opens_image, opens_run=not group.encoded)
    group.encoded = True
