"""What every vision family does with a prompt's images. A family adds only how it cuts one up.

An image's layout, and so its placeholder tokens, follow from its shape alone. Each part of it, a tile or the
whole, becomes a `MediaSpan`, whose pixels are decoded and cut into patches only when the engine asks.
"""

import functools
import hashlib
import math
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.vision.image_loader import ImageLoader
from fleetwing.frontend.vision.images import PIXEL_BYTES, Box, ImageHandle, Size, require_memory
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput, MediaSpan, StitchedInput
from fleetwing.models.vision.tower import POSITIONS, patch_geometry
from fleetwing.sources.config import ModelConfig

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Pixels = NDArray[np.uint8] | Floats  # [row, column, channel], on a scale of 0 to 255
Colours = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean and deviation

CENTRED: Colours = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
CLIP: Colours = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


class Patchifier:
    """Cuts pixels into patches. `colours` and `resample` are defaults for settings that name none.

    If it `centres`, it then stretches the range 0 to 1 over -1 to 1, as some towers begin by doing.
    """

    def __init__(
        self,
        model: Model,
        settings: ModelConfig,
        colours: Colours,
        resample: Image.Resampling,
        *,
        centres: bool = False,
    ) -> None:
        self.size, self.merge = patch_geometry(model.program)
        checkpoint = model.checkpoint
        self.positions = checkpoint.read(POSITIONS) if POSITIONS in checkpoint.tensors else None
        if (number := settings.index("resample", int(resample))) not in list(Image.Resampling):
            settings.refuse("resample", "it must be the number of one of Pillow's filters")
        self.resample = Image.Resampling(number)
        factor = settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1.0
        mean, deviation = np.zeros(3), np.ones(3)
        if settings.flag("do_normalize", True):
            mean = np.array(settings.numbers("image_mean", 3, colours[0]))
            deviation = np.array(settings.numbers("image_std", 3, colours[1]))
            if not deviation.all():
                settings.refuse("image_std", "it must not be 0")
        if centres:
            mean, deviation = mean + deviation / 2, deviation / 2
        self._gain = np.tile(factor / deviation, self.size**2).astype(np.float32)
        self._offset = np.tile(-mean / deviation, self.size**2).astype(np.float32)
        # The position embeddings reach a back end as input, so its fingerprint does not cover them.
        table = None if self.positions is None else hashlib.sha256(self.positions.data).hexdigest()
        self.recipe = (int(self.resample), factor, mean.tolist(), deviation.tolist(), table)

    @property
    def table_side(self) -> int:
        """The side of the square of position embeddings. A class token's embedding may follow it."""
        return 0 if self.positions is None else math.isqrt(len(self.positions))

    def places(self, tokens: Indices, columns: int) -> tuple[Indices, Indices]:
        """The row and column of each patch of these tokens, in an image `columns` tokens wide.

        The patches of one token are consecutive, so that merging them is a Fold.
        """
        down, across = np.divmod(np.arange(self.merge**2), self.merge)
        row, column = np.divmod(tokens[:, None], columns)
        return (row * self.merge + down).ravel(), (column * self.merge + across).ravel()

    def features(
        self, image: Image.Image | Pixels, row: Indices, column: Indices, positions: Floats | None
    ) -> Floats:
        """Each patch beside its position embedding. An embedding left over, a class token's, gets zeros."""
        pixels, size = np.asarray(image), self.size
        rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
        pixels = pixels[: rows * size, : columns * size].reshape(rows, size, columns, size * 3)
        patches = pixels[row, :, column].reshape(len(row), -1)
        width = patches.shape[1]
        if positions is None:
            positions = np.empty((len(patches), 0), np.float32)
        features = np.zeros((len(positions), width + positions.shape[1]), np.float32)
        normalized = np.multiply(patches, self._gain, out=features[: len(patches), :width])
        normalized += self._offset
        features[:, width:] = positions
        return features


class ImageLayout(NamedTuple):
    """How one image appears in a prompt. Each of its parts is one span."""

    text: str  # takes the marker's place, and holds the marker once for each part
    tokens: int  # of each part, unless it has `lengths`
    sizes: tuple[Size, ...]  # every width and height that the image is resized to
    grid: tuple[int, int] | None = None
    boxes: tuple[Box, ...] = ()  # what is cropped for each of the sizes, if not the whole image
    lengths: tuple[int, ...] = ()  # the tokens of each part, if they differ


class ImageProcessor(ABC):
    """Turns a rendered chat and its images into token ids and the tower's inputs. Threads may share it."""

    marker: str  # what the chat template prints for an image, and the token that its rows replace
    placeholder: int | None = None  # If there is one, the marker stays, and the rows follow it under this id.
    is_marked_in_text = False  # Its chat template may take only strings, which then hold the marker.
    reference: re.Pattern[str] | None = None  # what users of the model write where an image belongs
    patchifier: Patchifier
    largest_part: int  # the most tokens that one run of the tower gives
    run_tokens = 0  # as in `MediaSpan`
    recipe: object  # Its repr names all that `resize` and `encoder_input` depend on, besides their arguments.

    def __init__(self, model: Model) -> None:
        self.loader = ImageLoader()
        self._is_bidirectional = model.program.looks_ahead

    def prepare(
        self, text: str, images: Sequence[ImageHandle], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[MediaSpan]]:
        """The token ids of a rendered chat, and the runs of them that stand for its images."""
        first, *following = text.split(self.marker)
        if len(following) != len(images):
            cause = "The chat template left an image out"
            if len(following) > len(images):
                cause = "Text may not hold that marker: pass each image as a part of its message"
            counts = f"{len(following)} image marker(s), {self.marker}, for {len(images)} image(s)"
            raise RequestError(f"The prompt has {counts}. {cause}")
        layouts = [self.lay_out(image) for image in images]
        pixels = [_Pixels(self, image, layout) for image, layout in zip(images, layouts, strict=True)]
        parts = [(each, index) for each in pixels for index in range(each.parts)]
        short = encode(first + "".join(a.text + b for a, b in zip(layouts, following, strict=True)))
        if not images:  # Text needs no token for the marker.
            return short, []
        marker, *rest = encode(self.marker)
        if rest or short.count(marker) != len(parts):
            raise ModelError(f"The model's tokenizer does not read {self.marker} as one token")

        ids: list[int] = []
        media: list[MediaSpan] = []
        for token in short:
            if token != marker or self.placeholder is not None:
                ids.append(token)
            if token == marker:
                media.append(self._media(len(ids), *parts[len(media)]))
                ids += [marker if self.placeholder is None else self.placeholder] * media[-1].length
        return ids, media

    @abstractmethod
    def lay_out(self, image: ImageHandle) -> ImageLayout: ...

    def first_sizes(self, layout: ImageLayout) -> Sequence[Size]:
        """The sizes that are made straight from the image."""
        return layout.sizes if layout.boxes else layout.sizes[:1]

    def resize(self, image: ImageHandle, layout: ImageLayout) -> list[Image.Image]:
        """The resized images that all its parts are cut from."""
        return image.resized(self.first_sizes(layout), self.patchifier.resample, layout.boxes)

    @abstractmethod
    def encoder_input(
        self, resized: list[Image.Image], layout: ImageLayout, index: int
    ) -> EncoderInput | StitchedInput:
        """The tower's input for one part."""

    def count_tokens(self, layout: ImageLayout) -> int:
        """Of all its parts, without the text between them."""
        return sum(layout.lengths) or layout.tokens * layout.text.count(self.marker)

    def _media(self, start: int, pixels: "_Pixels", index: int) -> MediaSpan:
        layout = pixels.layout
        # Keys outlive the process on disk, and another Pillow may round a resize differently.
        recipe = repr((layout.sizes, index, self.recipe, PIL.__version__))
        return MediaSpan(
            start=start,
            length=layout.lengths[index] if layout.lengths else layout.tokens,
            digest=hashlib.sha256(pixels.image.digest + recipe.encode()).digest(),
            load=functools.partial(pixels.load, index),
            run_tokens=self.run_tokens,
            grid=layout.grid,
            is_bidirectional=self._is_bidirectional,
            can_shrink=not isinstance(self, TiledProcessor),
            opens_image=index == 0,
            prefetch=pixels.prefetch,
            resized_bytes=pixels.resized_bytes,
        )


class _Pixels:
    """One image of one prompt, which is decoded and resized once for all its parts."""

    def __init__(self, processor: ImageProcessor, image: ImageHandle, layout: ImageLayout) -> None:
        self.image, self.layout = image, layout
        self.parts = layout.text.count(processor.marker)
        self._processor = processor
        self._started: Callable[[], Future[list[Image.Image]] | None] = lambda: None
        self._kept: Future[list[Image.Image]] | None = None

        width, height = layout.sizes[-1]
        thumbnail = width * height // (self.parts - 1) if self.parts > 1 else 0
        pixels = sum(map(math.prod, layout.sizes)) if layout.boxes else width * height + thumbnail
        self.resized_bytes = PIXEL_BYTES * pixels
        # Rows are resized while the image is whole, and columns once it has been dropped.
        narrowed_sizes = image.narrowed_sizes(processor.first_sizes(layout), layout.boxes)
        narrowed = PIXEL_BYTES * sum(map(math.prod, narrowed_sizes))
        steps = 2 * PIXEL_BYTES * sum(width * height for width, height in layout.sizes[:-1])
        self._needed = narrowed + max(image.decoding_bytes, steps + self.resized_bytes)
        self._require(processor.loader.memory.large)

    def prefetch(self) -> Future[list[Image.Image]]:
        if (future := self._started()) is None:
            future = self._processor.loader.submit(self._resize)
            self._started = weakref.ref(future)
        return future

    def load(self, index: int) -> EncoderInput | StitchedInput:
        future = self._started()
        if future is None:  # No one has prefetched it, or holds it for the next part.
            future = self._kept = self.prefetch()
        if index == self.parts - 1:
            self._kept = None
        return self._processor.encoder_input(future.result(), self.layout, index)

    def _resize(self, budget: int) -> list[Image.Image]:
        self._require(budget)
        return self._processor.resize(self.image, self.layout)

    def _require(self, budget: int) -> None:
        require_memory(f"An image of {self.image.width} x {self.image.height}", self._needed, budget)


def require_tile_size(settings: ModelConfig, side: int, default: int | None = None) -> None:
    """Refuses a processor's `size` unless it is the square that the tower takes."""
    size = settings.section("size")
    if (size.count("width", default), size.count("height", default)) != (side, side):
        settings.refuse("size", f"the tower takes {side} x {side} pixels")


def require_same_as_tower(settings: ModelConfig, key: str, value: int) -> None:
    """Refuses a processor's setting that differs from the tower's own `value`."""
    if settings.count(key, value) != value:
        settings.refuse(key, f"the tower's is {value}")


def rotary_positions(row: Indices, column: Indices) -> NDArray[np.int32]:
    """Each patch's position on the three axes: time, which is always 0, row and column."""
    return np.stack([np.zeros_like(row), row, column], axis=1).astype(np.int32)


def nearest_grid(image: ImageHandle, tile: int, fewest: int, most: int) -> tuple[int, int]:
    """The columns and rows, of so many tiles in all, whose shape is nearest the image's."""

    def misfit(grid: tuple[int, int]) -> float:
        return abs(image.width / image.height - grid[0] / grid[1])

    grids = [
        (columns, count // columns)
        for count in range(fewest, most + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    ]
    least = min(map(misfit, grids))
    nearest = [grid for grid in grids if misfit(grid) == least]
    # Of those, the largest that the image's own pixels would more than half fill.
    area_in_tiles = image.width * image.height / tile**2
    return next((grid for grid in reversed(nearest) if math.prod(grid) < 2 * area_in_tiles), nearest[0])


class TiledProcessor(ImageProcessor):
    """A processor for a tower that takes one size: an image becomes square tiles, and a thumbnail.

    Its `resize` gives the grid of tiles as one image, and then the thumbnail.
    """

    def __init__(self, model: Model, patchifier: Patchifier, tile: int, max_tokens: int) -> None:
        super().__init__(model)
        self.patchifier, self.tile = patchifier, tile
        patches = tile // patchifier.size
        columns = patches // patchifier.merge
        self.tokens = self.largest_part = columns**2
        if max_tokens < self.tokens:
            raise ConfigError(f"max_image_tokens is {max_tokens}, but one tile takes {self.tokens}")
        self._max_tiles = max(max_tokens // self.tokens - 1, 1)  # Several come with a thumbnail.
        self._places = row, column = patchifier.places(np.arange(self.tokens), columns)
        assert patchifier.positions is not None
        side = patchifier.table_side
        nearest = row * side // patches * side + column * side // patches
        self._positions = np.concatenate([patchifier.positions[nearest], patchifier.positions[side**2 :]])
        self.recipe = (patchifier.recipe, tile)

    def max_tiles(self, image: ImageHandle) -> int:
        return 1 if image.low_detail else self._max_tiles

    def encoder_input(self, resized: list[Image.Image], layout: ImageLayout, index: int) -> EncoderInput:
        (grid, image), tile = resized, self.tile
        row, column = divmod(index, grid.width // tile)
        if row * tile < grid.height:
            image = grid.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
        return self.tile_input(image)

    def tile_input(self, tile: Image.Image) -> EncoderInput:
        return EncoderInput(features=self.patchifier.features(tile, *self._places, self._positions))
