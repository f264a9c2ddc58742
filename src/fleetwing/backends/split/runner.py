"""The edge's runner, which to the engine is a runner of the whole model.

It has a runner for the first layers, a connection to the cloud, and a runner for the last layers. `run` runs
the first layers and sends their output. The handle's `result` waits for the cloud, and runs the last layers.
Any other call reaches each slice after the steps made before it, and only `export_blocks` and `taps` wait.
`open_split` starts the cloud, calibrates both sides and loads them.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BlockStore, KVGroup, ModelRunner
from fleetwing.backends.split.cloud import RELEASE
from fleetwing.backends.split.connection import CloudConnection, PendingReply, Transport
from fleetwing.backends.split.side import Side, find_scales, identity
from fleetwing.backends.split.slicing import Slices, by_tap, cut
from fleetwing.backends.step import BODY, SampleResult, Step
from fleetwing.backends.store import JoinedStore
from fleetwing.cluster.session import require_ray
from fleetwing.config import EngineConfig
from fleetwing.config_kinds import MODEL
from fleetwing.ir.program import Graph, Program
from fleetwing.models import Model
from fleetwing.sources.adapters import Adapter
from fleetwing.system import usable_cpus

logger = logging.getLogger("fleetwing")

_TYPICAL_ROWS = 32  # Beyond this, a step's time on the wire is not a round trip's.
DEFAULT_TIMEOUT_SECONDS = 60.0
_SHOWN = ("device", "card", "instruction_set", "threads", "quantization", "kv_dtype")  # of the cloud


@dataclass(slots=True)
class _RoundTrip:
    """The handle of a step that is at the cloud."""

    pipeline: "_Pipeline"
    reply: PendingReply
    parts: dict[str, Step]  # for the last layers
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    sampled: list[SampleResult] | None = None
    device_seconds: ClassVar[None] = None

    def result(self) -> list[SampleResult]:
        self.pipeline.finish(self)
        return self.sampled or []


class _Pipeline:
    """The steps that the last layers have yet to run, in order, with the calls that must wait for each."""

    def __init__(self, cloud: CloudConnection, last: ModelRunner) -> None:
        self.cloud, self._last = cloud, last
        self.trips: deque[_RoundTrip] = deque()
        self.cloud_taps = np.empty((0, 0), np.float32)  # of the latest step to come back

    def then(self, action: Callable[[], object]) -> None:
        """Does something to the last layers once they have run every step so far."""
        if self.trips:
            self.trips[-1].afterwards.append(action)
        else:
            action()

    def finish(self, wanted: _RoundTrip | None = None) -> None:
        """Finishes the steps up to this one, or all of them."""
        self.cloud.check()
        while self.trips and (wanted is None or wanted.sampled is None):
            trip = self.trips[0]
            body = trip.parts.get(BODY)
            is_typical = body is not None and len(body.token_ids) <= _TYPICAL_ROWS
            taps = self.cloud.receive(trip.reply, is_typical=is_typical)
            if body:
                body.features = self.cloud_taps = taps
            trip.sampled = self._last.run(trip.parts).result()
            self.drop_oldest()

    def drop_oldest(self) -> None:
        for action in self.trips.popleft().afterwards:
            action()


class _CloudStore(BlockStore):
    """The blocks of the middle layers. Calls travel with the next message, so they copy their arguments."""

    def __init__(self, pipeline: _Pipeline, layers: Graph, loaded: Mapping[str, Any]) -> None:
        groups = zip(layers.cache_groups.items(), loaded["block_bytes"], strict=True)
        self.groups = [KVGroup(spec, len(ops), size, size, loaded["room"]) for (spec, ops), size in groups]
        self.fingerprint = loaded["fingerprint"]
        self._pipeline, self._cloud = pipeline, pipeline.cloud

    def allocate(self, blocks: Sequence[int]) -> None:
        self._cloud.reset(blocks)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._cloud.post("copy_block", group, source, target, tokens)

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._cloud.post("move_slots", group, list(table), list(moves))

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        self._cloud.post("replay", group, block, list(path))

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        reply = self._cloud.send("export_blocks", group, list(blocks))
        self._pipeline.finish()  # Replies are received in order.
        data: NDArray[np.uint8] = self._cloud.receive(reply)
        return data

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._cloud.post("import_blocks", group, list(blocks), data.copy())

    def close(self) -> None:
        """The blocks go when the connection closes."""


class _LastStore(BlockStore):
    """The blocks of the last layers. Calls wait for the steps at the cloud, so they copy their arguments."""

    def __init__(self, pipeline: _Pipeline, store: BlockStore) -> None:
        self.groups, self.fingerprint = store.groups, store.fingerprint
        self._pipeline, self._store = pipeline, store

    def allocate(self, blocks: Sequence[int]) -> None:
        while self._pipeline.trips:
            self._pipeline.drop_oldest()
        self._store.allocate(blocks)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._pipeline.then(partial(self._store.copy_block, group, source, target, tokens))

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._pipeline.then(partial(self._store.move_slots, group, list(table), list(moves)))

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        self._pipeline.then(partial(self._store.replay, group, block, list(path)))

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        self._pipeline.finish()
        return self._store.export_blocks(group, blocks)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._pipeline.then(partial(self._store.import_blocks, group, list(blocks), data.copy()))

    def close(self) -> None:
        self._store.close()


class SplitRunner(ModelRunner):
    """A runner of a model whose middle layers are on another machine. Its `device` is the edge's.

    `loaded` is what the cloud said of its store. A block is those of the three slices, end to end.
    """

    overlaps = True

    def __init__(
        self,
        program: Program,
        slices: Slices,
        edge: Sequence[ModelRunner],
        cloud: CloudConnection,
        loaded: Mapping[str, Any],
    ) -> None:
        self._slices, self.cloud, middle = slices, cloud, slices.middle.program
        self._first, self._last = first, last = edge
        self._pipeline = pipeline = _Pipeline(cloud, last)
        self._latest: _RoundTrip | None = None
        self._cloud_layers = {name for tensor in middle.all_tensors("matrix") for name in tensor.modules}
        self.encodes_concurrently = first.encodes_concurrently
        self.weight_bytes = first.weight_bytes  # The two share theirs.
        self.cheap_rows = first.cheap_rows
        self.scratch_bytes = first.scratch_bytes + last.scratch_bytes
        stores = first.store, _CloudStore(pipeline, middle, loaded), _LastStore(pipeline, last.store)
        store = JoinedStore(*zip(stores, (each.groups for each in slices), strict=True))
        super().__init__(first.device, program, store, dict(first.settings))

    def open_beside(self, model: Model, config: EngineConfig) -> ModelRunner:
        return self._last.open_beside(model, config)

    def run(self, parts: Mapping[str, Step]) -> _RoundTrip:
        self.cloud.require_cloud()
        body = parts.get(BODY)
        if body and self._latest and min(body.token_ids) < 0:
            parts = {**parts, BODY: body.resolved(self._latest.result())}
        first, middle, last = ({name: each.narrow(parts[name]) for name in parts} for each in self._slices)
        self._first.run(first).result()
        if body:
            stream = self._first.program.taps[0]
            middle[BODY].features = self._first.taps(len(body.token_ids))[:, : stream.width]
        reply = self.cloud.send("step", middle)
        self._latest = _RoundTrip(self._pipeline, reply, {name: part.copy() for name, part in last.items()})
        self._pipeline.trips.append(self._latest)
        return self._latest

    def run_encoder(self, step: Step) -> NDArray[np.float32]:
        return self._first.run_encoder(step)

    def encoding_bytes(self, tokens: int) -> int:
        return self._first.encoding_bytes(tokens)

    def taps(self, rows: int) -> NDArray[np.float32]:
        self._pipeline.finish()
        first, middle, last = (each.program.taps for each in self._slices)
        found = by_tap(first, self._first.taps(rows)) | by_tap(middle, self._pipeline.cloud_taps[:rows])
        if last:
            found |= by_tap(last, self._last.taps(rows))
        return np.concatenate([found[tap] for tap in self.program.taps], axis=1)

    def load_adapter(self, adapter: Adapter, slot: int | None = None) -> int:
        """The last layers choose the slot, as they hold one until no step under way names it."""
        slot = self._last.load_adapter(adapter, slot)
        try:
            self._first.load_adapter(adapter, slot)
        except BaseException:
            self._last.unload_adapter(slot)
            raise
        layers = {name: pair for name, pair in adapter.layers.items() if name in self._cloud_layers}
        self.cloud.add_adapter(slot, layers)
        return slot

    def unload_adapter(self, slot: int) -> None:
        self._first.unload_adapter(slot)
        self.cloud.remove_adapter(slot)
        self._pipeline.then(partial(self._last.unload_adapter, slot))

    def close(self) -> None:
        self._pipeline.trips.clear()
        self.cloud.close()
        self._first.close()
        self._last.close()
        super().close()


def open_transport(address: str | None, threads: int | None, edge_threads: int, needs_gpu: bool) -> Transport:
    require_ray()
    from fleetwing.backends.split.actor import RayTransport

    return RayTransport(address, threads, edge_threads, needs_gpu)


def open_split(name: str, model: Model, config: EngineConfig) -> SplitRunner:
    """Loads both sides. `name` is the model's as the user gave it, by which the cloud finds its own copy."""
    layers = config.edge_layers
    assert layers
    counts = "{}-{}".format(*layers)
    slices = cut(model.program, *layers)
    edge = Side(f"edge-{counts}", model, config, slices[::2])
    device = config.cloud_device or "cpu"
    if device == "cuda" and config.cloud_threads:
        logger.warning('cloud_threads has no effect with cloud_device="cuda"')
    order = {
        "release": RELEASE,
        "model": MODEL.to_wire(name),
        "config": config.for_cloud().to_wire(),
        "taps": model.program.taps,
        "edge_layers": layers,
        "identity": identity(model, slices.middle),
    }
    with ExitStack() as cleanup:
        threads = config.cloud_threads, config.threads or usable_cpus()
        transport = open_transport(config.ray_address, *threads, device == "cuda")
        cloud = CloudConnection(transport, config.cloud_timeout or DEFAULT_TIMEOUT_SECONDS)
        cleanup.callback(cloud.close)
        there = cloud.prepare("open", order)
        if tuple(there["kernels"]) != edge.device.kernels:
            logger.warning(
                "The edge computes with %s (build %s) and the cloud with %s (build %s). Answers are "
                "repeatable, but not bit for bit those of one engine",
                *(*reversed(edge.device.kernels), *reversed(there["kernels"])),
            )
        own_scales, cloud_scales = find_scales(model, edge, cloud, f"scales-{counts}", there)
        loaded = cloud.prepare("load", cloud_scales)
        cloud.reopens_with([("open", order), ("load", cloud_scales)], loaded["fingerprint"])
        runner = SplitRunner(model.program, slices, edge.load(own_scales), cloud, loaded)
        cleanup.pop_all()
    runner.settings |= {"edge_first_layers": layers[0], "edge_last_layers": layers[1]}
    runner.settings |= {f"cloud_{key}": value for key, value in there["settings"].items() if key in _SHOWN}
    return runner
