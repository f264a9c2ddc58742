"""The edge's side, which to the engine is a whole back end.

`step` runs the first layers and sends their output. `result` waits for the cloud, and runs the last layers.
Any other call reaches each slice after the steps made before it, and only `export_blocks` and `taps` wait.
"""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.split.connection import CloudConnection, PendingReply
from fleetwing.backends.split.side import Side, linears_of
from fleetwing.backends.split.slicing import Slices, by_tap
from fleetwing.backends.stage import Stage
from fleetwing.backends.step import NO_ADAPTER, KVGroup, SampleResult, Step, split_sources
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter, LoRAFactors

_TYPICAL_ROWS = 32  # Beyond this, a step's time on the wire is not a round trip's.


@dataclass(frozen=True)
class CloudFacts:
    fingerprint: str
    block_bytes: list[int]  # for each of its own groups
    room: int | None  # for its cache, in bytes, if its system tells


@dataclass(slots=True)
class _Trip:
    """A step that is at the cloud."""

    ticket: PendingReply
    sources: Step | None  # this and the next are for the last layers
    answers: Step | None
    finish_through: Callable[["_Trip"], None]
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    sampled: list[SampleResult] | None = None

    def result(self) -> list[SampleResult]:
        self.finish_through(self)
        return self.sampled or []


class SplitRunner:
    overlaps = True

    def __init__(
        self,
        model: Model,
        slices: Slices,
        edge: Side,
        stages: Sequence[Stage],
        cloud: CloudConnection,
        facts: CloudFacts,
    ) -> None:
        self._model, self._slices, self._cloud = model, slices, cloud
        self._first, self._last = stages
        self._trips: deque[_Trip] = deque()
        self._latest: _Trip | None = None
        self._middle_taps = np.empty((0, 0), np.float32)
        self._cloud_layers = {layer for op in linears_of([slices.middle]) for layer in op.layers}
        self._adapters: dict[int, dict[str, LoRAFactors]] = {}  # the cloud's parts, in case it restarts
        self._slots: set[int] = set()  # also those that a step under way still needs
        self.machine = edge.machine  # A draft shares this, or the card.
        self.device = self.device_memory = edge.device
        self.encodes_concurrently = edge.device is None

        first_bytes, last_bytes = ([group.block_bytes for group in stage.kv_groups] for stage in stages)
        sizes = [
            dict(zip(each.groups, size, strict=True))
            for each, size in zip(slices, (first_bytes, facts.block_bytes, last_bytes), strict=True)
        ]
        # For each group, the bytes of a block in each slice. An exported block is those end to end.
        self._sizes = [[size.get(group, 0) for size in sizes] for group in sorted(set().union(*sizes))]
        self.kv_groups: Sequence[KVGroup] = [
            KVGroup(ops[0].window, ops[0].sink_tokens, len(ops), sum(parts), parts[1], facts.room)
            for ops, parts in zip(model.program.attention_groups, self._sizes, strict=True)
        ]
        self.weight_bytes = edge.weight_bytes
        self.scratch_bytes = sum(stage.scratch_bytes for stage in stages)
        self.fingerprint = xxhash.xxh3_128_hexdigest(f"{edge.fingerprint}{facts.fingerprint}".encode())
        self.settings = dict(edge.settings)

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        while self._trips:
            for action in self._trips.popleft().afterwards:
                action()
        first, middle, last = ([blocks[group] for group in each.groups] for each in self._slices)
        self._first.allocate_kv(first)
        self._last.allocate_kv(last)
        self._cloud.reset()
        self._cloud.post("reset", middle)
        for slot, layers in self._adapters.items():
            self._cloud.post("add_adapter", slot, layers)

    def step(self, step: Step) -> _Trip:
        self._cloud.require_cloud()
        if self._latest and min(step.token_ids) < 0:
            sampled = self._latest.result()
            step = replace(
                step, token_ids=[t if t >= 0 else max(sampled[-1 - t].token, 0) for t in step.token_ids]
            )
        first, middle, last = self._slices
        sources, answers = split_sources(step)
        self._first.run(first.narrow_sources(sources), answers and first.narrow(answers, None))
        outgoing = closing = None
        if answers:
            stream = self._first.taps(len(answers.token_ids))[:, : first.graph.taps[0].width]
            outgoing = middle.narrow(answers, stream)
        ticket = self._cloud.send("step", middle.narrow_sources(sources), outgoing)
        if answers:
            closing = last.narrow(answers, None)
            closing.samples = [
                copy.deepcopy(sample) if sample.edits else sample for sample in answers.samples
            ]
        self._latest = _Trip(ticket, last.narrow_sources(sources), closing, self._finish_through)
        self._trips.append(self._latest)
        return self._latest

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        return self._first.encode(input, adapter)

    def encoding_bytes(self, tokens: int) -> int:
        return self._first.encoding_bytes(tokens)

    def taps(self, rows: int) -> NDArray[np.float32]:
        self._finish_through(None)
        first, middle, last = (each.graph.taps for each in self._slices)
        found = by_tap(first, self._first.taps(rows)) | by_tap(middle, self._middle_taps[:rows])
        if last:
            found |= by_tap(last, self._last.taps(rows))
        return np.concatenate([found[tap] for tap in self._model.program.taps], axis=1)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._in_each_slice("copy_block", group, [(source, target, tokens)] * 3)

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._in_each_slice("move_slots", group, [(list(table), list(moves))] * 3)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        parts = np.split(data.copy(), np.cumsum(self._sizes[group][:2]), axis=1)
        self._in_each_slice("import_blocks", group, [(list(blocks), part) for part in parts])

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        self._cloud.require_cloud()
        first, middle, last = self._own_numbers(group)
        ticket = None if middle is None else self._cloud.send("export_blocks", middle, list(blocks))
        self._finish_through(None)
        parts = [
            None if first is None else self._first.export_blocks(first, blocks),
            self._cloud.receive(ticket) if ticket else None,
            None if last is None else self._last.export_blocks(last, blocks),
        ]
        return np.concatenate([part for part in parts if part is not None], axis=1)

    def load_adapter(self, adapter: Adapter) -> int:
        """The slot is one that no step under way names, so both stages can take it, or refuse it, now."""
        slot = min(set(range(len(self._slots) + 1)) - self._slots)
        self._first.add_adapter(slot, adapter)
        try:
            self._last.add_adapter(slot, adapter)
        except BaseException:
            self._first.remove_adapter(slot)
            raise
        self._slots.add(slot)
        self._adapters[slot] = {
            name: pair for name, pair in adapter.layers.items() if name in self._cloud_layers
        }
        self._cloud.post("add_adapter", slot, self._adapters[slot])
        return slot

    def unload_adapter(self, slot: int) -> None:
        del self._adapters[slot]
        self._first.remove_adapter(slot)
        self._cloud.post("remove_adapter", slot)
        self._after_trips(partial(self._last.remove_adapter, slot))
        self._after_trips(partial(self._slots.remove, slot))

    def close(self) -> None:
        self._trips.clear()
        self._cloud.close()
        vars(self).pop("machine", None)
        self._first.close()
        self._last.close()

    def _own_numbers(self, group: int) -> list[int | None]:
        return [each.groups.index(group) if group in each.groups else None for each in self._slices]

    def _in_each_slice(self, verb: str, group: int, arguments: Sequence[tuple[object, ...]]) -> None:
        first, middle, last = self._own_numbers(group)
        if first is not None:
            getattr(self._first, verb)(first, *arguments[0])
        if middle is not None:
            self._cloud.post(verb, middle, *arguments[1])
        if last is not None:
            self._after_trips(partial(getattr(self._last, verb), last, *arguments[2]))

    def _after_trips(self, action: Callable[[], object]) -> None:
        if self._trips:
            self._trips[-1].afterwards.append(action)
        else:
            action()

    def _finish_through(self, wanted: _Trip | None) -> None:
        """Finishes the steps up to this one, or all of them."""
        self._cloud.check()
        while self._trips and (wanted is None or wanted.sampled is None):
            trip = self._trips[0]
            is_typical = trip.answers is not None and len(trip.answers.token_ids) <= _TYPICAL_ROWS
            taps = self._cloud.receive(trip.ticket, is_typical=is_typical)
            if trip.answers:
                trip.answers.features = self._middle_taps = taps
            trip.sampled = self._last.run(trip.sources, trip.answers)
            for action in self._trips.popleft().afterwards:
                action()
