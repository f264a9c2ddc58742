"""A GPU on the CPU: `CUDADevice` itself, over a strict imitation of the parts of `torch.cuda` that it calls.

Queued work runs as late as a GPU could run it, only once something waits for it, so a missing wait or a
buffer reused too early gives wrong numbers. A graph keeps addresses and scalars, and none of the Python.
"""

import math
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton.language as tl
from support.interpreter import MEMORY, Memory, Pointer, interpret

from fleetwing.backends.cuda.device import CUDADevice

_TYPES = {
    getattr(torch, name): getattr(tl, name)
    for name in ("float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64")
}


class Stream:
    def __init__(self):
        self.queue = deque()
        self.graph = None  # while it is captured

    def add(self, work):
        if self.graph:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.queue.append(work)

    def synchronize(self):
        self.add(lambda: None)
        while self.queue:
            self.queue.popleft()()


class Event:
    def __init__(self, cuda, enable_timing=False):
        self._cuda, self._is_timed, self._stream, self._reached_at = cuda, enable_timing, None, None

    def record(self):
        self._stream = self._cuda.current_stream()
        self._stream.add(lambda: setattr(self, "_reached_at", time.perf_counter()))

    def query(self):
        return self._reached_at is not None

    def synchronize(self):
        while not self.query():
            self._stream.queue.popleft()()

    def wait(self):
        self._cuda.current_stream().add(self.synchronize)

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self.query() and end.query()):
            raise RuntimeError("both events must be timed, and completed")
        return 1000 * (end._reached_at - self._reached_at)


class Graph:
    def __init__(self, cuda):
        self._cuda, self.launches = cuda, []

    def capture_begin(self, capture_error_mode):
        if self._cuda.current_stream() is self._cuda.default:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._cuda.current_stream().graph = self

    def capture_end(self):
        self._cuda.current_stream().graph = None
        if self._cuda.refuses_captures:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        self._cuda.replays += 1
        for launch in self.launches:
            self._cuda.current_stream().add(launch)


class Cuda:
    def __init__(self, memory, **properties):
        gpu = {"name": "stand-in", "major": 8, "minor": 7, "multi_processor_count": 1, "is_integrated": 0}
        self.get_device_properties = lambda _: SimpleNamespace(**gpu | properties)
        self.Stream, self.Event, self.CUDAGraph = Stream, partial(Event, self), partial(Graph, self)
        self.default, self._thread = Stream(), threading.local()
        self.replays, self.refuses_captures = 0, False
        self.memory, self._others = memory, MEMORY.in_use()

    def is_available(self):
        return True

    def is_initialized(self):
        """PyTorch's own allocators hold nothing."""
        return False

    def current_device(self):
        return 0

    def current_stream(self):
        return getattr(self._thread, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def empty_cache(self):
        pass

    def mem_get_info(self):
        return self.memory - max(MEMORY.in_use() - self._others, 0), self.memory

    def max_memory_reserved(self):
        return MEMORY.peak


class StandIn(CUDADevice):
    """With `hasty_transfers` their stream runs as early as it could, which shows the opposite races."""

    def __init__(self, memory=256 << 20, hasty_transfers=False, cuda=None, **properties):
        self.cuda = cuda or Cuda(memory, **properties)
        self._host, self._hasty_transfers = Memory(), hasty_transfers
        super().__init__(self.cuda, mock.Mock())

    def empty(self, *shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        if self.cuda.current_stream() is not self.cuda.default:
            raise RuntimeError("memory is taken on the default stream alone")
        if size > self.cuda.mem_get_info()[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.from_numpy(MEMORY.allocate(size or 8)).view(dtype)[: math.prod(shape)].view(shape)

    def pinned(self, size, dtype):
        return torch.from_numpy(self._host.allocate(size * dtype.itemsize)).view(dtype)

    def is_pinned(self, address, size):
        return self._host.holds(address, address + size - 1)

    def copy(self, target, source):
        pinned = [self.is_pinned(each.data_ptr(), each.nbytes) for each in (target, source)]
        assert (
            sorted(pinned) == [False, True] and target.shape == source.shape and target.dtype == source.dtype
        )
        self.cuda.current_stream().add(partial(target.copy_, source))
        if self._hasty_transfers and self.cuda.current_stream() is not self.cuda.default:
            self.cuda.current_stream().synchronize()

    def launch(self, kernel, grid, *arguments, **constants):
        assert min(grid) > 0 and max(grid[1:], default=1) < 1 << 16
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        kept = [
            Pointer(a.data_ptr(), _TYPES[a.dtype]) if isinstance(a, torch.Tensor) else a for a in arguments
        ]
        launch, stream = partial(interpret, kernel, grid, kept, constants), self.cuda.current_stream()
        if stream.graph:
            stream.graph.launches.append(launch)
        else:  # PyTorch reuses freed memory only in the stream's order, which is as if the launch held it.
            stream.add(lambda held=tensors: launch())
