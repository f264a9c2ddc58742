"""Lets a caller stop the threads that prepare its prompts. Long work calls `check_cancelled` now and then."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


@contextmanager
def cancellable() -> Iterator[None]:
    """Threads that are given this context stop preparing prompts once the block is left."""
    cancelled = threading.Event()
    token = _cancelled.set(cancelled)
    try:
        yield
    finally:
        cancelled.set()
        _cancelled.reset(token)


def check_cancelled() -> None:
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError
