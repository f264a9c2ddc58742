"""The image processor of each vision family, and the `model_type`s that it serves."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from fleetwing.errors import RequestError
from fleetwing.frontend.vision.gemma import Gemma3Processor, Gemma4Processor, Gemma4UnifiedProcessor
from fleetwing.frontend.vision.images import ImageHandle, Size
from fleetwing.frontend.vision.phi4 import Phi4Processor
from fleetwing.frontend.vision.processor import (
    CENTRED,
    CLIP,
    Floats,
    ImageLayout,
    ImageProcessor,
    Indices,
    Patchifier,
    TiledProcessor,
    nearest_grid,
    require_same_as_tower,
    require_tile_size,
    rotary_positions,
)
from fleetwing.ir.ops import Attention
from fleetwing.ir.program import Program
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.sources.config import ModelConfig

_EDGE = "<fake_token_around_image>"
_LONGEST_SIDE = 4096  # whatever the settings ask for
_MAX_ASPECT_RATIO = 200
_LOW_DETAIL_PIXELS = 512 * 512


class SmolVLMProcessor(TiledProcessor):
    """SmolVLM and Idefics3: an image is stretched to whole tiles, each announced by its row and column."""

    marker = "<image>"

    def __init__(self, model: Model, settings: ModelConfig, max_tokens: int) -> None:
        patchifier = Patchifier(model, settings, CENTRED, Image.Resampling.LANCZOS)
        tile = settings.section("max_image_size").count("longest_edge", 364)
        if tile < patchifier.size or tile // patchifier.size % patchifier.merge:
            settings.refuse("max_image_size", f"a side must hold a multiple of {patchifier.merge} patches")
        super().__init__(model, patchifier, tile, max_tokens)
        self._resizes = settings.flag("do_resize", True)
        self._splits = settings.flag("do_image_splitting", True)
        size = settings.section("size")
        self._longest = size.count("longest_edge", 4 * 364)
        self._fixed = (size.count("width"), size.count("height")) if "width" in size else None

    def lay_out(self, image: ImageHandle) -> ImageLayout:
        size = image.width, image.height
        if self._resizes:
            size = self._fixed or _scaled(*size, self._longest)
        columns, rows = _tiles_for(*size, self.tile) if self._splits else (1, 1)
        while columns * rows > self.max_tiles(image):
            size = _scaled(*size, (max(columns, rows) - 1) * self.tile)
            columns, rows = _tiles_for(*size, self.tile)
        text = f"{_EDGE}<global-img>{self.marker}{_EDGE}"
        if columns * rows > 1:
            lines = (
                "".join(f"{_EDGE}<row_{row}_col_{column}>{self.marker}" for column in range(1, columns + 1))
                for row in range(1, rows + 1)
            )
            text = "\n".join([*lines, "", text])
        return ImageLayout(text, self.tokens, (size, (columns * self.tile, rows * self.tile)))

    def resize(self, image: ImageHandle, layout: ImageLayout) -> list[Image.Image]:
        resample = self.patchifier.resample
        grid = super().resize(image, layout)[0].resize(layout.sizes[1], resample)
        return [grid, grid.resize((self.tile, self.tile), resample)]


# These round as the model's own processor does, floating point included: a pixel more can be a row of tiles.


def _scaled(width: int, height: int, longest: int) -> tuple[int, int]:
    width, height = _with_long_side(width, height, longest)
    width, height = (longest, height + height % 2) if width >= height else (width + width % 2, longest)
    width, height = max(width, 1), max(height, 1)
    if longest > _LONGEST_SIDE:
        width, height = _with_long_side(width, height, _LONGEST_SIDE)
    return max(width, 1), max(height, 1)


def _tiles_for(width: int, height: int, tile: int) -> tuple[int, int]:
    width, height = _with_long_side(width, height, math.ceil(max(width, height) / tile) * tile)
    return max(math.ceil(width / tile), 1), max(math.ceil(height / tile), 1)


def _with_long_side(width: int, height: int, side: int) -> tuple[int, int]:
    ratio = width / height
    return (side, int(side / ratio)) if width >= height else (int(side * ratio), side)


class InternVLProcessor(TiledProcessor):
    """InternVL: an image is stretched to the grid of tiles whose shape is nearest its own."""

    marker = "<IMG_CONTEXT>"

    def __init__(self, model: Model, settings: ModelConfig, max_tokens: int) -> None:
        patchifier = Patchifier(model, settings, CLIP, Image.Resampling.BICUBIC)
        tile = patchifier.table_side * patchifier.size
        require_tile_size(settings, tile)
        super().__init__(model, patchifier, tile, max_tokens)
        # `crop_to_patches` is not read: the published models save it as false, and their processor sets it.
        fewest, most = settings.count("min_patches", 1), settings.count("max_patches", 12)
        if fewest > most:
            settings.refuse("min_patches", f"it must not exceed max_patches ({most})")
        self._counts = fewest, most

    def lay_out(self, image: ImageHandle) -> ImageLayout:
        fewest, most = (min(count, self.max_tiles(image)) for count in self._counts)
        columns, rows = nearest_grid(image, self.tile, fewest, most)
        parts = columns * rows + (columns * rows > 1)
        text = f"<img>{self.marker * parts}</img>"
        return ImageLayout(text, self.tokens, ((columns * self.tile, rows * self.tile),))

    def first_sizes(self, layout: ImageLayout) -> list[Size]:
        return [*layout.sizes, (self.tile, self.tile)]


class QwenVLProcessor(ImageProcessor):
    """The Qwen-VL models: an image keeps its shape, and goes through the tower whole."""

    marker = "<|image_pad|>"

    def __init__(self, model: Model, settings: ModelConfig, max_tokens: int) -> None:
        super().__init__(model)
        self.patchifier = patchifier = Patchifier(model, settings, CLIP, Image.Resampling.BICUBIC)
        require_same_as_tower(settings, "patch_size", patchifier.size)
        require_same_as_tower(settings, "merge_size", patchifier.merge)
        self._unit = patchifier.size * patchifier.merge  # the side of one token, in pixels
        self._resizes = settings.flag("do_resize", True)
        size = settings.section("size")  # Its "edges" are areas, and it has had two spellings.
        fewest = size.count("shortest_edge", size.count("min_pixels", 56 * 56))
        most = size.count("longest_edge", size.count("max_pixels", 28 * 28 * 1280))
        self._fewest, self._most = settings.count("min_pixels", fewest), settings.count("max_pixels", most)
        self._max_tokens = max_tokens
        self.largest_part = min(max_tokens, self._most // self._unit**2) if self._resizes else max_tokens
        self._window = 0  # its side, in tokens
        if _has_windows(model.program):
            vision = model.config.section("vision_config")
            self._window = vision.count("window_size", 112) // self._unit
            if not self._window:
                vision.refuse("window_size", f"it must be at least {self._unit}")
        self.recipe = (patchifier.recipe, self._window)

    def lay_out(self, image: ImageHandle) -> ImageLayout:
        rows, columns = self._grid(image.height, image.width)
        most = self._max_tokens
        if image.low_detail:
            most = min(most, _LOW_DETAIL_PIXELS // self._unit**2)
        if (excess := math.sqrt(rows * columns / most)) > 1:
            rows, columns = (min(max(int(side / excess), 1), most) for side in (rows, columns))
        size = columns * self._unit, rows * self._unit
        return ImageLayout(self.marker, rows * columns, (size,), (rows, columns))

    def encoder_input(self, resized: list[Image.Image], layout: ImageLayout, index: int) -> EncoderInput:
        assert layout.grid is not None
        patchifier, (rows, columns) = self.patchifier, layout.grid
        tokens, order, segments = np.arange(rows * columns), None, []
        if self._window:  # The tokens of a window go in together, and are put back in order at the end.
            windows = tokens // columns // self._window * columns + tokens % columns // self._window
            tokens = np.argsort(windows, kind="stable")
            order = np.argsort(tokens)
            _, sizes = np.unique(windows, return_counts=True)
            segments = [0, *(sizes.cumsum() * patchifier.merge**2).tolist()]
        row, column = patchifier.places(tokens, columns)
        return EncoderInput(
            features=patchifier.features(resized[0], row, column, self._embeddings(row, column)),
            positions=rotary_positions(row, column),
            segments=segments,
            order=order,
        )

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """The nearest whole number of tokens, scaled to fit between the least and the greatest area."""
        unit, name = self._unit, f"The image is {width} x {height}, but this model"
        if not self._resizes:
            if height % unit or width % unit:
                raise RequestError(f"{name} has do_resize off, so each side must be a multiple of {unit}")
            return height // unit, width // unit
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise RequestError(f"{name} takes none more than {_MAX_ASPECT_RATIO} times as long as it is wide")
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > self._most:
            excess = math.sqrt(height * width / self._most)
            return max(math.floor(height / excess / unit), 1), max(math.floor(width / excess / unit), 1)
        if rows * columns * unit**2 < self._fewest:
            lack = math.sqrt(self._fewest / (height * width))
            return math.ceil(height * lack / unit), math.ceil(width * lack / unit)
        return rows, columns

    def _embeddings(self, row: Indices, column: Indices) -> Floats | None:
        """Qwen3-VL's square of position embeddings, stretched over the image from corner to corner."""
        table, side = self.patchifier.positions, self.patchifier.table_side
        if table is None:
            return None
        down, across = (_linear_blend(side, int(places.max()) + 1) for places in (row, column))
        stretched: Floats = across @ (down @ table.reshape(side, -1)).reshape(len(down), side, -1)
        return stretched[row, column]


def _has_windows(program: Program) -> bool:
    return any(op.mask == "segment" for graph in program.graphs for op in graph.ops_of(Attention))


def _linear_blend(sources: int, targets: int) -> Floats:
    """How much each target takes from each source, when the first and last of both line up."""
    distances = np.abs(np.linspace(0, sources - 1, targets)[:, None] - np.arange(sources))
    weights: Floats = np.maximum(1 - distances, 0).astype(np.float32)
    return weights


PROCESSORS: dict[str, Callable[[Model, ModelConfig, int], ImageProcessor]] = {
    "idefics3": SmolVLMProcessor,
    "smolvlm": SmolVLMProcessor,
    "qwen2_vl": QwenVLProcessor,
    "qwen2_5_vl": QwenVLProcessor,
    "qwen3_vl": QwenVLProcessor,
    "qwen3_5": QwenVLProcessor,
    "qwen3_5_moe": QwenVLProcessor,
    "internvl": InternVLProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4UnifiedProcessor,
    "phi4mm": Phi4Processor,
    "phi4_multimodal": Phi4Processor,
}
