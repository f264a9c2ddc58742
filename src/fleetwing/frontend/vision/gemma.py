"""The image processors of Gemma 3 and Gemma 4."""

import hashlib
import math

import numpy as np
from PIL import Image

from fleetwing.frontend.vision.images import Box, ImageHandle
from fleetwing.frontend.vision.processor import (
    CENTRED,
    Colours,
    ImageLayout,
    ImageProcessor,
    Patchifier,
    TiledProcessor,
    require_same_as_tower,
    require_tile_size,
    rotary_positions,
)
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.models.vision.gemma4 import POSITION_TABLES
from fleetwing.sources.config import ModelConfig

_UNCHANGED: Colours = ((0, 0, 0), (1, 1, 1))
_BUDGETS = (70, 140, 280, 560, 1120)  # the most tokens for an image, of those that Gemma 4 was trained with


class Gemma3Processor(TiledProcessor):
    """Gemma 3: an image is stretched to one tile. Under pan-and-scan, crops along a long one follow it."""

    marker = "<start_of_image>"

    def __init__(self, model: Model, settings: ModelConfig, max_tokens: int) -> None:
        patchifier = Patchifier(model, settings, CENTRED, Image.Resampling.BILINEAR)
        tile = patchifier.table_side * patchifier.size
        require_tile_size(settings, tile, 224)
        if not settings.flag("do_resize", True):
            settings.refuse("do_resize", f"the tower takes {tile} x {tile} pixels")
        super().__init__(model, patchifier, tile, max_tokens)
        # Some checkpoints have no embedding for the placeholder. None is needed, as the image replaces it.
        placeholder = model.config.index("image_token_index", model.config.index("image_token_id", 262_144))
        self.placeholder = placeholder if placeholder < model.vocab_size else 0
        pans = settings.flag("do_pan_and_scan", False)
        self._most_crops = settings.count("pan_and_scan_max_num_crops", 4) if pans else 0
        self._least_crop = settings.count("pan_and_scan_min_crop_size", 256)
        self._least_ratio = settings.number("pan_and_scan_min_ratio_to_activate", 1.2)
        self._room_for_crops = max_tokens // self.tokens - 1

    def lay_out(self, image: ImageHandle) -> ImageLayout:
        text, boxes = f"\n\n{self.marker}<end_of_image>\n\n", [(0, 0, image.width, image.height)]
        if crops := self._crops(image):  # The model was tuned on these words.
            intro = f"Here is the original image {text} and here are some crops to help you see better "
            text, boxes = intro + " ".join([text] * len(crops)), boxes + crops
        return ImageLayout(text, self.tokens, ((self.tile, self.tile),) * len(boxes), boxes=tuple(boxes))

    def encoder_input(self, resized: list[Image.Image], layout: ImageLayout, index: int) -> EncoderInput:
        return self.tile_input(resized[index])

    def _crops(self, image: ImageHandle) -> list[Box]:
        """Equal parts of the long side, as near to square as the limits allow."""
        short, long = sorted((image.width, image.height))
        if image.low_detail or long / short < self._least_ratio:
            return []
        count = min(max(min(long // self._least_crop, int(long / short + 0.5)), 2), self._most_crops)
        if count > self._room_for_crops:
            count = self._room_for_crops if self._room_for_crops > 1 else 0  # One would be the image again.
        if not count or min(step := math.ceil(long / count), short) < self._least_crop:
            return []
        edges = [(start, min(start + step, long)) for start in range(0, long, step)]
        if image.width >= image.height:
            return [(start, 0, end, short) for start, end in edges]
        return [(0, start, short, end) for start, end in edges]


class Gemma4Processor(ImageProcessor):
    """Gemma 4: an image keeps its shape, and is scaled up or down to fill a budget of tokens."""

    marker = "<|image|>"
    _centres = True  # as in `Patchifier`

    def __init__(self, model: Model, settings: ModelConfig, max_tokens: int) -> None:
        super().__init__(model)
        settings = settings.with_defaults({"do_normalize": False})
        patchifier = Patchifier(model, settings, _UNCHANGED, Image.Resampling.BICUBIC, centres=self._centres)
        for key, default in (("patch_size", 16), ("pooling_kernel_size", 3)):
            require_same_as_tower(settings, key, model.config.section("vision_config").count(key, default))
        if not settings.flag("do_resize", True):
            settings.refuse("do_resize", "an image is always scaled to max_soft_tokens")
        self._budget = settings.count("max_soft_tokens", 280)
        if self._budget not in _BUDGETS:
            settings.refuse("max_soft_tokens", f"supported: {', '.join(map(str, _BUDGETS))}")
        self.patchifier, self._unit = patchifier, patchifier.size * patchifier.merge
        self.largest_part = min(self._budget, max_tokens)
        longest = self.largest_part * patchifier.merge  # in patches, of an image that is one token high
        self._tables = [model.checkpoint.read(name, slice(longest)) for name in POSITION_TABLES]
        if (places := len(self._tables[0])) < longest:
            settings.refuse("max_soft_tokens", f"the tower has positions for {places} patches a side")
        self.recipe = (patchifier.recipe, [hashlib.sha256(table.data).hexdigest() for table in self._tables])

    def lay_out(self, image: ImageHandle) -> ImageLayout:
        most = min(self.largest_part, _BUDGETS[0]) if image.low_detail else self.largest_part
        rows, columns = self._grid(image, self._budget)
        if rows * columns > most:
            rows, columns = self._grid(image, max((b for b in _BUDGETS if b <= most), default=most))
        size = columns * self._unit, rows * self._unit
        return ImageLayout(f"<|image>{self.marker}<image|>", rows * columns, (size,))

    def encoder_input(self, resized: list[Image.Image], layout: ImageLayout, index: int) -> EncoderInput:
        [image], (across, down) = resized, self._tables
        row, column = self.patchifier.places(np.arange(layout.tokens), image.width // self._unit)
        return EncoderInput(
            features=self.patchifier.features(image, row, column, across[column] + down[row]),
            positions=rotary_positions(row, column),
        )

    def _grid(self, image: ImageHandle, budget: int) -> tuple[int, int]:
        """Its rows and columns of tokens, rounded as by the model's own processor."""
        height, width, unit = image.height, image.width, self._unit
        factor = math.sqrt(budget * unit**2 / (height * width))
        rows, columns = math.floor(factor * height / unit), math.floor(factor * width / unit)
        if not rows:
            return 1, max(min(width // height, budget), 1)
        return (rows, columns) if columns else (max(min(height // width, budget), 1), 1)


class Gemma4UnifiedProcessor(Gemma4Processor):
    """The unified Gemma 4, which takes its pixels between 0 and 1."""

    _centres = False
