"""Keeps an adapter in the back end for as long as any request or pin names it."""

from collections import Counter

from fleetwing.backends.base import Backend
from fleetwing.engine.request import AdapterHandle
from fleetwing.weights.adapters import Adapter


class AdapterSlots:
    """Counts references, of which the load itself is one. Only the engine's thread calls it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._references: Counter[AdapterHandle] = Counter()
        self._loaded: set[AdapterHandle] = set()

    def load(self, adapter: Adapter) -> AdapterHandle:
        handle = AdapterHandle(self._backend.load_adapter(adapter), adapter.digest)
        self._references[handle] = 1
        self._loaded.add(handle)
        return handle

    def unload(self, handle: AdapterHandle) -> None:
        if handle in self._loaded:
            self._loaded.remove(handle)
            self.release(handle)

    def acquire(self, handle: AdapterHandle) -> bool:
        """False if its slot has been freed, and so may hold another adapter by now."""
        if handle not in self._references:
            return False
        self._references[handle] += 1
        return True

    def release(self, handle: AdapterHandle) -> None:
        self._references[handle] -= 1
        if not self._references[handle]:
            del self._references[handle]
            self._backend.unload_adapter(handle.slot)
