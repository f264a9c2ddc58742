"""Runs of the encoder, each on a thread of its own, so that a long one holds up only its own call."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import NO_ADAPTER, Backend
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.request import AdapterHandle
from fleetwing.engine.task import Call, RequestFailure, Task, guarded
from fleetwing.models.media import Media
from fleetwing.threads import Workers

# A step waits so long for a run. Taking turns gets more out of the cores than sharing them does.
_PATIENCE_SECONDS = 0.25

Output = NDArray[np.float32]


class OutputKey(NamedTuple):
    """All that decides an output of the encoder, and who may share it."""

    digest: bytes
    adapter: bytes | None
    salt: str


class _Run(NamedTuple):
    future: Future[tuple[Output, float]]  # with the seconds that it took
    task: Task
    adapter: AdapterHandle | None  # held, so that its slot is not given to another meanwhile
    is_large: bool


class EncoderRuns:
    """The runs whose outputs have not been taken yet. One large piece and one small can be under way at once.

    A piece is large if it needs memory beyond the back end's scratch. Only the engine's thread calls this.
    """

    def __init__(self, backend: Backend, adapters: AdapterSlots, clock: Callable[[], float]) -> None:
        self._backend = backend
        self._adapters = adapters
        self._clock = clock
        self._runs: dict[OutputKey, _Run] = {}
        self._workers = Workers(2, "fleetwing-encoder")

    def __contains__(self, key: OutputKey) -> bool:
        return key in self._runs

    def pending(self) -> list[Future[tuple[Output, float]]]:
        return [run.future for run in self._under_way()]

    def waiting_calls(self) -> set[Call]:
        return {run.task.call for run in self._under_way() if run.task.sequences}

    def has_room_for(self, piece: Media) -> bool:
        is_large = self._is_large(piece)
        return all(run.is_large != is_large for run in self._under_way())

    def start(self, key: OutputKey, task: Task, piece: Media, adapter: AdapterHandle | None) -> None:
        """Returns when the run is over, or has taken long enough that others should go on."""
        if adapter:
            self._adapters.acquire(adapter)
        slot = adapter.slot if adapter else NO_ADAPTER
        if self._backend.encodes_concurrently:
            wait([future := self._workers.submit(self._encode, piece, slot)], _PATIENCE_SECONDS)
        else:
            future = Future()
            try:
                future.set_result(self._encode(piece, slot))
            except RequestFailure as failure:
                future.set_exception(failure)
        self._runs[key] = _Run(future, task, adapter, self._is_large(piece))

    def take(self, key: OutputKey) -> tuple[Output, float] | None:
        """A run's output and its seconds, if it is over. Raises `RequestFailure` if it failed."""
        if key not in self._runs or not self._runs[key].future.done():
            return None
        run = self._runs.pop(key)
        if run.adapter:
            self._adapters.release(run.adapter)
        return run.future.result()

    def abandoned(self) -> list[OutputKey]:
        """The keys of those whose requests have ended."""
        return [key for key, run in self._runs.items() if not run.task.sequences]

    def close(self) -> None:
        wait(self.pending())

    def _under_way(self) -> list[_Run]:
        return [run for run in self._runs.values() if not run.future.done()]

    def _is_large(self, piece: Media) -> bool:
        return self._backend.encoding_bytes(piece.length) > 0

    def _encode(self, piece: Media, adapter: int) -> tuple[Output, float]:
        started = self._clock()
        # An encoder touches no block, so whatever goes wrong in it leaves the other requests sound.
        output = guarded(self._backend.encode, guarded(piece.load), adapter)
        if len(output) != piece.length:
            raise RequestFailure(f"The encoder gave {len(output)} rows for {piece.length} tokens")
        return output, self._clock() - started
