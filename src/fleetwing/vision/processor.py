"""What every family does with a prompt's images. A family adds only how it cuts one up."""

import functools
import hashlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import PIL
from PIL import Image

from fleetwing.errors import ModelError, RequestError
from fleetwing.models.media import EncoderInput, Media
from fleetwing.vision.patches import Patcher
from fleetwing.vision.pictures import PIXEL_BYTES, Picture, Size, require_room
from fleetwing.vision.reader import PictureReader


class Layout(NamedTuple):
    """How one picture appears in a prompt. Each of its parts is one run of the tower."""

    text: str  # takes the marker's place, and holds the marker once for each part
    tokens: int  # of each part
    sizes: tuple[Size, ...]  # every width and height that the picture is resized to
    grid: tuple[int, int] | None = None


class ImageProcessor(ABC):
    """Safe to share between threads."""

    marker: str  # what the chat template prints for an image, and the token that its rows replace
    patcher: Patcher
    largest_part: int  # in tokens
    recipe: object  # Its repr names all that `resize` and `rows` depend on, besides their arguments.

    def __init__(self) -> None:
        self.reader = PictureReader()

    def prepare(
        self, text: str, pictures: Sequence[Picture], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[Media]]:
        """The token ids of a rendered chat, and the runs of them that stand for its pictures.

        No pixel is touched: the layout follows from a picture's shape.
        """
        first, *following = text.split(self.marker)
        if len(following) != len(pictures):
            raise RequestError(self._mismatch(len(following), len(pictures)))
        layouts = [self.lay_out(picture) for picture in pictures]
        parts = [
            (pixels, index)
            for pixels in (_Pixels(self, *each) for each in zip(pictures, layouts, strict=True))
            for index in range(pixels.parts)
        ]
        short = encode(first + "".join(a.text + b for a, b in zip(layouts, following, strict=True)))
        placeholder, *rest = encode(self.marker)
        if rest or short.count(placeholder) != len(parts):
            raise ModelError(f"The model's tokenizer does not read {self.marker} as one token")

        ids: list[int] = []
        media: list[Media] = []
        for token in short:
            if token == placeholder:
                media.append(self._media(len(ids), *parts[len(media)]))
            ids += [token] * (media[-1].length if token == placeholder else 1)
        return ids, media

    @abstractmethod
    def lay_out(self, picture: Picture) -> Layout: ...

    def first_sizes(self, layout: Layout) -> Sequence[Size]:
        """Those that are made straight from the picture."""
        return layout.sizes[:1]

    def resize(self, picture: Picture, layout: Layout) -> list[Image.Image]:
        """What all its parts are cut from."""
        return picture.resized(self.first_sizes(layout), self.patcher.resample)

    @abstractmethod
    def rows(self, resized: list[Image.Image], layout: Layout, index: int) -> EncoderInput:
        """The tower's input for one part."""

    def _media(self, start: int, pixels: "_Pixels", index: int) -> Media:
        layout = pixels.layout
        # Keys outlive the process on disk, and another Pillow may round a resize differently.
        recipe = repr((layout.sizes, index, self.recipe, PIL.__version__))
        return Media(
            start=start,
            length=layout.tokens,
            digest=hashlib.sha256(pixels.picture.digest + recipe.encode()).digest(),
            load=functools.partial(pixels.load, index),
            grid=layout.grid,
            opens_image=index == 0,
            prefetch=pixels.prefetch,
            resized_bytes=pixels.resized_bytes,
        )

    def _mismatch(self, markers: int, pictures: int) -> str:
        cause = (
            "Text may not hold that marker: pass each image as a part of its message"
            if markers > pictures
            else "The chat template left an image out"
        )
        return f"The prompt has {markers} image marker(s), {self.marker}, for {pictures} image(s). {cause}"


class _Pixels:
    """One picture of one prompt, which is decoded and resized once for all its parts."""

    def __init__(self, processor: ImageProcessor, picture: Picture, layout: Layout) -> None:
        self.picture, self.layout = picture, layout
        self.parts = layout.text.count(processor.marker)
        self._processor = processor
        self._started: Callable[[], Future[list[Image.Image]] | None] = lambda: None
        self._kept: Future[list[Image.Image]] | None = None

        width, height = layout.sizes[-1]
        thumbnail = width * height // (self.parts - 1) if self.parts > 1 else 0
        self.resized_bytes = PIXEL_BYTES * (width * height + thumbnail)
        # Rows are resized while the picture is whole, and columns once it has been dropped.
        narrowed = (
            PIXEL_BYTES * picture.height * sum(map(picture.narrowed_width, processor.first_sizes(layout)))
        )
        steps = 2 * PIXEL_BYTES * sum(width * height for width, height in layout.sizes[:-1])
        self._needed = narrowed + max(picture.decoding_bytes, steps + self.resized_bytes)
        self._require(processor.reader.memory.large)

    def prefetch(self) -> Future[list[Image.Image]]:
        if (future := self._started()) is None:
            future = self._processor.reader.submit(self._resize)
            self._started = weakref.ref(future)
        return future

    def load(self, index: int) -> EncoderInput:
        future = self._started()
        if future is None:  # No one has prefetched it, or holds it for the next part.
            future = self._kept = self.prefetch()
        if index == self.parts - 1:
            self._kept = None
        return self._processor.rows(future.result(), self.layout, index)

    def _resize(self, room: int) -> list[Image.Image]:
        self._require(room)
        return self._processor.resize(self.picture, self.layout)

    def _require(self, room: int) -> None:
        require_room(f"An image of {self.picture.width} x {self.picture.height}", self._needed, room)
