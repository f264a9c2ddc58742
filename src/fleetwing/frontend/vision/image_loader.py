"""The threads that decode images, within their share of the memory budget."""

import os
import reprlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from PIL import Image

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import ImagePart, image_path, url_scheme
from fleetwing.frontend.vision.images import PIXEL_BYTES, ImageData, ImageHandle, ImageMemoryError, load_image
from fleetwing.models.media import MOST_IMAGE_BYTES, ImageMemory
from fleetwing.threads import WorkerPool

T = TypeVar("T")


class ImageLoader:
    """Two threads that decode images: one for small ones, which so never wait, and one for large ones.

    Each does one thing at a time, which bounds the memory whatever the load.
    """

    def __init__(self) -> None:
        self.memory = ImageMemory.of(MOST_IMAGE_BYTES)  # until the engine has settled it
        self._small = WorkerPool(1, "fleetwing-small-images")
        self._large = WorkerPool(1, "fleetwing-large-images")
        self._copied_bytes = 0
        self._lock = threading.RLock()  # A finalizer may run on a thread that holds it.

    def read(self, source: ImageData, *, low_detail: bool = False) -> Future[ImageHandle]:
        def work(budget: int) -> ImageHandle:
            # Both threads may be copying, so each takes half of what is left.
            image = load_image(source, budget, (self.memory.queued - self._copied_bytes) // 2)
            image = replace(image, low_detail=low_detail)
            if (copy := image.source) is not source:
                size = len(copy) if isinstance(copy, bytes) else PIXEL_BYTES * image.width * image.height
                self._count_copy(size)
                weakref.finalize(image, self._count_copy, -size)
            return image

        return self.submit(work)

    def submit(self, work: Callable[[int], T]) -> Future[T]:
        """Calls `work` with the bytes that it may take, and again with more if it raises `ImageMemoryError`.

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
                if isinstance(error, ImageMemoryError) and not is_large:
                    self._large.submit(self._attempt, work, wanted, True)
                else:
                    future.set_exception(_without_frames(error))

    def _count_copy(self, size: int) -> None:
        with self._lock:
            self._copied_bytes += size


def _without_frames(error: Exception) -> Exception:
    """The error without its traceback, whose frames hold the pixels of a failed decoding."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def load_image_part(part: ImagePart, loader: ImageLoader) -> Future[ImageHandle]:
    """Starts to load the image of a message's part. Nothing is ever fetched."""
    source = part.source
    if isinstance(source, ImageHandle):
        known: Future[ImageHandle] = Future()
        known.set_result(source)
        return known
    if isinstance(source, str) and url_scheme(source) == "data":
        return loader.read(source, low_detail=part.low_detail)
    if part.is_url:
        raise RequestError(f"url must be a data URL (data:image/png;base64,...), not {reprlib.repr(source)}")
    if isinstance(source, str | os.PathLike):
        if (path := image_path(os.fsdecode(source))) is None:
            raise RequestError(
                f"Images are never fetched: download {reprlib.repr(source)}, and give its path"
            )
        return loader.read(path)
    if isinstance(source, bytes | Image.Image):
        return loader.read(source)
    raise RequestError(f"image must be a path, a file's bytes or a PIL image, not {type(source).__name__}")
