"""The threads that decode pictures, within their share of the memory budget."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from fleetwing.models.media import MOST_PICTURE_BYTES, PictureMemory
from fleetwing.threads import Workers
from fleetwing.vision.pictures import PIXEL_BYTES, NoRoomError, Picture, Source, read_picture

T = TypeVar("T")


class PictureReader:
    """One thread works on small pictures and one on large, so a small one never waits for a large one.

    Each does one thing at a time, which bounds the memory whatever the load.
    """

    def __init__(self) -> None:
        self.memory = PictureMemory.of(MOST_PICTURE_BYTES)  # until the engine has settled it
        self._small = Workers(1, "fleetwing-small-pictures")
        self._large = Workers(1, "fleetwing-large-pictures")
        self._copied_bytes = 0
        self._lock = threading.RLock()  # A finalizer may run on a thread that holds it.

    def read(self, source: Source, *, low_detail: bool = False) -> Future[Picture]:
        def work(room: int) -> Picture:
            # Both threads may be copying, so each takes half of what is left.
            picture = read_picture(source, room, (self.memory.queued - self._copied_bytes) // 2)
            picture = replace(picture, low_detail=low_detail)
            if (copy := picture.source) is not source:
                size = len(copy) if isinstance(copy, bytes) else PIXEL_BYTES * picture.width * picture.height
                self._count_copy(size)
                weakref.finalize(picture, self._count_copy, -size)
            return picture

        return self.submit(work)

    def submit(self, work: Callable[[int], T]) -> Future[T]:
        """Calls `work` with the bytes that it may take, and again with more if it raises `NoRoomError`.

        Work whose future has been cancelled or dropped is not begun.
        """
        future: Future[T] = Future()
        self._small.submit(self._attempt, work, weakref.ref(future), False)
        return future

    def _attempt(self, work: Callable[[int], T], wanted: "weakref.ref[Future[T]]", is_large: bool) -> None:
        if (future := wanted()) is None or future.cancelled():
            return
        with suppress(InvalidStateError):  # It may be cancelled meanwhile.
            try:
                future.set_result(work(self.memory.large if is_large else self.memory.small))
            except Exception as error:
                if isinstance(error, NoRoomError) and not is_large:
                    self._large.submit(self._attempt, work, wanted, True)
                else:
                    future.set_exception(_without_frames(error))

    def _count_copy(self, size: int) -> None:
        with self._lock:
            self._copied_bytes += size


def _without_frames(error: Exception) -> Exception:
    """Those of a failed decoding hold its pixels."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
