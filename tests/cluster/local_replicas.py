"""Real replicas in the test's process, behind handles that can be cut at any event. Only Ray is missing."""

import asyncio
import json
import time
from contextlib import aclosing, contextmanager
from unittest import mock

from fleetwing import SamplingParams
from fleetwing.cluster.replica import Replica
from fleetwing.cluster.runtime import FleetRuntime
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.config import EngineConfig

PATIENCE = 60


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class LocalHandle:
    def __init__(self, make):
        self._make = make
        self.replica = make()
        self.is_cut = False
        self.events_left = None  # It is cut after so many more.
        self.before = {}  # by method: a coroutine function that runs ahead of each call

    def restart(self):
        old, self.replica = self.replica, self._make()
        old.close()
        self.is_cut = False

    async def call(self, method, *arguments):
        await self._reach(method)
        return await getattr(self.replica, method)(*arguments)

    async def stream(self, method, *arguments):
        await self._reach(method)
        async with aclosing(getattr(self.replica, method)(*arguments)) as reports:
            async for text in reports:
                report = json.loads(text)
                if self.events_left is not None and (events := report.get("events")):
                    if len(events) >= self.events_left:
                        yield json.dumps(report | {"events": events[: self.events_left]})
                        self.is_cut, self.events_left = True, None
                        raise ConnectionError("the replica died")
                    self.events_left -= len(events)
                yield text

    def check_room(self):
        """There is always room here."""

    async def _reach(self, method):
        if hook := self.before.get(method):
            await hook()
        while self.is_cut:
            await asyncio.sleep(0.005)


class LocalReplicas:
    """`deploy` stands where Ray Serve would. `differences` are options that one replica has for itself."""

    def __init__(self, differences=None):
        self.handles = {}
        self._differences = differences or {}

    @contextmanager
    def deploy(self, spec, cluster):
        for name in cluster.roles:
            own = spec | {"config": {"threads": 1} | spec["config"] | self._differences.get(name, {})}
            self.handles[name] = LocalHandle(lambda own=own: Replica(own, self.handles.__getitem__))
        try:
            yield self.handles
        finally:
            for handle in self.handles.values():
                handle.replica.close()

    def in_place_of_ray(self):
        return mock.patch("fleetwing.cluster.runtime.deploy", self.deploy)

    def engine(self, name):
        return self.handles[name].replica.runtime.engine

    def break_engine(self, name):
        """A step of its own fails, which stops it for good."""

        def fail(step):
            raise OSError("the device is gone")

        runtime = self.handles[name].replica.runtime
        runtime.engine.runner.step = fail
        assert start(runtime, [1], SamplingParams(max_tokens=1)).future.result(PATIENCE).error

    def wait_until_nothing_is_held(self):
        """Sooner than a pin would expire."""
        wait_until(lambda: not any(self.engine(name).cache_stats().held_blocks for name in self.handles), 30)


class LocalCluster(LocalReplicas):
    def __init__(self, folder, settings, differences=None, **options):
        super().__init__(differences)
        config = EngineConfig.resolve(threads=1, **options)
        with self.in_place_of_ray():
            self.driver = FleetRuntime(str(folder), config, ClusterSettings(**settings))
        self.stats = self.driver.engine.stats

    def wait_until_all_are_up(self):
        wait_until(lambda: all(replica.is_up for replica in self.driver.engine.replicas))

    def close(self):
        self.driver.close()


def start(runtime, source, params, **options):
    """Submits a streamed request to a `Runtime` or a driver. Its job gathers the `deltas`."""
    processor = runtime.prepare_either(source, params, **options)
    processor.deltas = []
    processor.on_delta = processor.deltas.append
    runtime.submit([processor])
    return processor


def answer_of(processor):
    """All that a client sees of a request, streamed and whole, but for its timings."""
    result = processor.future.result(PATIENCE)
    wait_until(lambda: processor.deltas and processor.deltas[-1].result)
    choices = sorted(processor.deltas, key=lambda delta: delta.index)
    streamed = [vars(delta) | {"result": None} for delta in choices]
    return result.error, result.outputs, result.prompt_logprobs, result.prompt_top_logprobs, streamed
