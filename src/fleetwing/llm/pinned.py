"""The handle that `pin_prefix` returns."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Self

from fleetwing.engine.pins import Pin


class PinnedPrefix:
    """Keeps a computed prefix in the cache until it is closed, or its `LLM` is."""

    def __init__(self, pin: Pin) -> None:
        self._pin = pin

    @property
    def num_tokens(self) -> int:
        """How many tokens are held: 0 if the prefix did not fit."""
        return self._pin.num_tokens

    def close(self) -> None:
        """Lets the prefix be evicted like any other. It does not wait, so it is safe in a coroutine."""
        self._pin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


@contextmanager
def released_if_interrupted(pending: Future[Pin]) -> Iterator[None]:
    """A caller who stops waiting never gets the handle, and so could never close it."""
    try:
        yield
    except BaseException:
        pending.add_done_callback(_release)
        raise


def _release(finished: Future[Pin]) -> None:
    if not finished.cancelled() and finished.exception() is None:
        finished.result().close()
