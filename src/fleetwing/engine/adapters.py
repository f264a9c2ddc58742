"""Keeps an adapter in the runner for as long as any request or pin names it."""

import logging
from collections import Counter

from fleetwing.backends.base import ModelRunner
from fleetwing.engine.request import AdapterHandle
from fleetwing.errors import format_size
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")


class AdapterSlots:
    """The loaded adapters' reference counts, in which the load is one. Only the engine's thread calls it."""

    def __init__(self, runner: ModelRunner, spare_bytes: int) -> None:
        self._runner = runner
        self._spare_bytes = spare_bytes
        self._sizes: dict[AdapterHandle, int] = {}
        self._references: Counter[AdapterHandle] = Counter()
        self._loaded: set[AdapterHandle] = set()

    def load(self, adapter: Adapter) -> AdapterHandle:
        handle = AdapterHandle(self._runner.load_adapter(adapter), adapter.digest, frozenset(adapter.layers))
        self._references[handle] = 1
        self._loaded.add(handle)
        before = sum(self._sizes.values())
        self._sizes[handle] = adapter.held_bytes
        if before <= self._spare_bytes < (total := before + self._sizes[handle]):
            logger.warning(
                "Adapters take %s, but the memory budget leaves %s beside the KV cache. "
                "To stay within it, make room with kv_cache_tokens",
                *map(format_size, (total, self._spare_bytes)),
            )
        return handle

    def unload(self, handle: AdapterHandle) -> None:
        if handle in self._loaded:
            self._loaded.remove(handle)
            self.release(handle)

    def acquire(self, handle: AdapterHandle) -> bool:
        """Takes a reference. False if the slot has been freed, and so may hold another adapter."""
        if handle not in self._references:
            return False
        self._references[handle] += 1
        return True

    def release(self, handle: AdapterHandle) -> None:
        self._references[handle] -= 1
        if not self._references[handle]:
            del self._references[handle], self._sizes[handle]
            self._runner.unload_adapter(handle.slot)
