"""The image processor of Phi-4-multimodal, whose makers call its way of cropping "dynamic HD".

An image keeps its shape, and is padded with white to a grid of crops. Its tokens run across the whole grid in
rows, each ended by a separator, and leave the padding out. So one span is a band of crops side by side, and
the last is a global view of the padded image.
"""

import hashlib
import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fleetwing.errors import ConfigError
from fleetwing.frontend.vision.images import ImageHandle
from fleetwing.frontend.vision.processor import (
    CENTRED,
    Floats,
    ImageLayout,
    ImageProcessor,
    Indices,
    Patchifier,
    Pixels,
    nearest_grid,
    require_same_as_tower,
    require_tile_size,
)
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput, StitchedInput
from fleetwing.models.vision.phi4 import SEPARATORS
from fleetwing.sources.config import ModelConfig

_PATCHES = 4  # of a token
_CUBIC = -0.75  # PyTorch's coefficient. Pillow's is -0.5.


class Phi4Processor(ImageProcessor):
    """Phi-4-multimodal: bands of crops, and then a global view."""

    is_marked_in_text = True
    reference = re.compile(r"<\|image_\d+\|>")

    def __init__(self, model: Model, settings: ModelConfig, max_tokens: int) -> None:
        super().__init__(model)
        self.marker = model.source.special_tokens().get("image_token", "<|endoftext10|>")
        self.patchifier = patchifier = Patchifier(model, settings, CENTRED, Image.Resampling.BICUBIC)
        self._side = side = patchifier.table_side  # of a crop, in patches
        self._crop = crop = side * patchifier.size
        require_tile_size(settings, crop, crop)
        require_same_as_tower(settings, "patch_size", patchifier.size)
        if patchifier.resample != Image.Resampling.BICUBIC:
            settings.refuse("resample", "the global view is bicubic, which is 3")
        self._most_crops, self._max_tokens = settings.count("dynamic_hd", 36), max_tokens
        self._view_tokens = 1 + _band_tokens(side, side)
        if max_tokens < (least := 2 * self._view_tokens - 1):
            raise ConfigError(
                f"max_image_tokens is {max_tokens}, but a crop and the global view take {least}"
            )
        # A crop's last row and column of tokens may go through the tower twice.
        self.largest_part = self.run_tokens = (side // 2) ** 2 + side
        self._separators = model.checkpoint.read(SEPARATORS)
        self.recipe = (patchifier.recipe, hashlib.sha256(self._separators.data).hexdigest())

    def lay_out(self, image: ImageHandle) -> ImageLayout:
        counts = range(1 if image.low_detail else self._most_crops, 0, -1)
        layouts = (self._layout(image, most) for most in counts)
        return next(layout for layout in layouts if sum(layout.lengths) <= self._max_tokens)

    def resize(self, image: ImageHandle, layout: ImageLayout) -> list[Image.Image]:
        [scaled] = image.resized(layout.sizes[:1], Image.Resampling.BILINEAR)
        padded = Image.new("RGB", layout.sizes[1], "white")
        padded.paste(scaled)
        return [padded]

    def encoder_input(self, resized: list[Image.Image], layout: ImageLayout, index: int) -> StitchedInput:
        [padded], side, crop = resized, self._side, self._crop
        is_view = index == len(layout.lengths) - 1
        if is_view:
            band, height, width = _interpolated(np.asarray(padded), crop), side, side
        else:
            band = np.asarray(padded.crop((0, index * crop, padded.width, (index + 1) * crop)))
            height, width = self._unpadded(layout.sizes)
            height = min(height - index * side, side)
        runs: list[Callable[[], EncoderInput]] = [self._separator_input]
        columns, start = [], len(self._separators)
        for left in range(0, width, side):
            pixels, across = band[:, left * self.patchifier.size :][:, :crop], min(width - left, side)
            runs.append(partial(self._crop_input, pixels, height, across))
            columns.append(start + np.arange(_tokens(height) * _tokens(across)).reshape(_tokens(height), -1))
            start += columns[-1].size
        order = np.hstack([*columns, np.zeros((_tokens(height), 1), np.intp)]).ravel()
        return StitchedInput(runs, np.append(1, order) if is_view else order)

    def _layout(self, image: ImageHandle, most_crops: int) -> ImageLayout:
        """It rounds as the model's own processor does, floating point included."""
        crop, side = self._crop, self._side
        columns, rows = math.ceil(image.width / crop), math.ceil(image.height / crop)
        if columns * rows > most_crops:
            columns, rows = nearest_grid(image, crop, 1, most_crops)
        padded = columns * crop, rows * crop
        across, down = padded[0] / image.width, padded[1] / image.height
        if across < down:
            scaled = padded[0], max(int(image.height * across), 1)
        else:
            scaled = max(int(image.width * down), 1), padded[1]
        height, width = self._unpadded((scaled, padded))
        bands = (_band_tokens(min(height - top, side), width) for top in range(0, height, side))
        lengths = (*bands, self._view_tokens)
        return ImageLayout(self.marker * len(lengths), max(lengths), (scaled, padded), lengths=lengths)

    def _unpadded(self, sizes: tuple[tuple[int, int], ...]) -> tuple[int, int]:
        """How many rows and columns of patches have any of the image in them."""
        (width, height), patch = sizes[0], self.patchifier.size
        return math.ceil(height / patch), math.ceil(width / patch)

    def _crop_input(self, pixels: Pixels, height: int, width: int) -> EncoderInput:
        """The input for a crop of which so many patches are not padding.

        A token at the edge is the mean of patches of both kinds. The rows that are seen must come first, and
        a token's rows together, so its patches of the image go in twice: as keys, and again for their output.
        """
        tokens = np.arange(_tokens(height) * _tokens(width))
        row, column = self.patchifier.places(tokens, _tokens(width))
        is_seen = (row < height) & (column < width)
        is_whole = is_seen.reshape(-1, _PATCHES).all(axis=1)
        at_edge = np.repeat(~is_whole, _PATCHES)
        keys = np.append(np.flatnonzero(~at_edge), np.flatnonzero(at_edge & is_seen))
        filled = np.pad(keys, (0, -len(keys) % _PATCHES))
        taken = np.append(filled, np.flatnonzero(at_edge))
        order = np.where(is_whole, is_whole.cumsum(), len(filled) // _PATCHES + (~is_whole).cumsum()) - 1

        places = self._stretched(row, height) * self._side + self._stretched(column, width)
        assert self.patchifier.positions is not None
        positions = self.patchifier.positions[np.where(is_seen, places, 0)[taken]]
        features = self.patchifier.features(pixels, row[taken], column[taken], positions)
        return EncoderInput(features=features, keys=len(keys), order=order)

    def _separator_input(self) -> EncoderInput:
        values = self._separators.repeat(_PATCHES, axis=0)
        features = np.zeros((len(values), 3 * self.patchifier.size**2 + values.shape[1]), np.float32)
        return EncoderInput(features=features, keys=1, overlay=values)

    def _stretched(self, places: Indices, count: int) -> Indices:
        """The positions of `count` patches span a whole side. The model finds them in fp32, which shows."""
        edges = (np.arange(1, self._side) / self._side).astype(np.float32)
        return np.searchsorted(edges, places.astype(np.float32) * np.float32(1 / count), side="right")


def _tokens(patches: int) -> int:
    """Along one side."""
    return (patches + 1) // 2


def _band_tokens(height: int, width: int) -> int:
    return _tokens(height) * (_tokens(width) + 1)


def _interpolated(pixels: NDArray[np.uint8], side: int) -> Floats:
    """A square of them by PyTorch's bicubic filter, which takes four pixels a side however far it shrinks."""
    values: Pixels = pixels
    for axis in (0, 1) if pixels.shape[0] > pixels.shape[1] else (1, 0):  # The long side first saves memory.
        centres = (np.arange(side) + 0.5) * pixels.shape[axis] / side - 0.5
        taps = np.floor(centres).astype(np.intp) + np.arange(-1, 3)[:, None]
        d = np.abs(taps - centres)
        near, far = ((_CUBIC + 2) * d - _CUBIC - 3) * d**2 + 1, _CUBIC * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, near, far).astype(np.float32).reshape(4, side, *[1] * (2 - axis))
        total: Floats = values.take(taps[0], axis, mode="clip") * weights[0]
        for tap, weight in zip(taps[1:], weights[1:], strict=True):
            total += values.take(tap, axis, mode="clip") * weight
        values = total
    return total
