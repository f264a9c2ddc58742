"""The Qwen-VL models: a picture keeps its shape, and goes through the tower whole."""

import math

import numpy as np
from PIL import Image

from fleetwing.errors import RequestError
from fleetwing.ir.program import Attention, Program
from fleetwing.models import Model
from fleetwing.models.config import Config
from fleetwing.models.media import EncoderInput
from fleetwing.vision.patches import CLIP, Floats, Indices, Patcher
from fleetwing.vision.pictures import Picture
from fleetwing.vision.processor import ImageProcessor, Layout

_MAX_ASPECT_RATIO = 200
_LOW_DETAIL_PIXELS = 512 * 512


class QwenVLProcessor(ImageProcessor):
    marker = "<|image_pad|>"

    def __init__(self, model: Model, settings: Config, most_tokens: int) -> None:
        super().__init__()
        self.patcher = patcher = Patcher(model, settings, CLIP, Image.Resampling.BICUBIC)
        for key, towers in (("patch_size", patcher.size), ("merge_size", patcher.merge)):
            if settings.count(key, towers) != towers:
                settings.refuse(key, f"the tower's is {towers}")
        self._unit = patcher.size * patcher.merge  # the side of one token, in pixels
        self._resizes = settings.flag("do_resize", True)
        size = settings.section("size")  # Its "edges" are areas, and it has had two spellings.
        fewest = size.count("shortest_edge", size.count("min_pixels", 56 * 56))
        most = size.count("longest_edge", size.count("max_pixels", 28 * 28 * 1280))
        self._fewest, self._most = settings.count("min_pixels", fewest), settings.count("max_pixels", most)
        self._most_tokens = most_tokens
        self.largest_part = min(most_tokens, self._most // self._unit**2) if self._resizes else most_tokens
        self._window = 0  # its side, in tokens
        if _has_windows(model.program):
            vision = model.config.section("vision_config")
            self._window = vision.count("window_size", 112) // self._unit
            if not self._window:
                vision.refuse("window_size", f"it must be at least {self._unit}")
        self.recipe = (patcher.recipe, self._window)

    def lay_out(self, picture: Picture) -> Layout:
        rows, columns = self._grid(picture.height, picture.width)
        most = self._most_tokens
        if picture.low_detail:
            most = min(most, _LOW_DETAIL_PIXELS // self._unit**2)
        if (excess := math.sqrt(rows * columns / most)) > 1:
            rows, columns = (min(max(int(side / excess), 1), most) for side in (rows, columns))
        size = columns * self._unit, rows * self._unit
        return Layout(self.marker, rows * columns, (size,), (rows, columns))

    def rows(self, resized: list[Image.Image], layout: Layout, index: int) -> EncoderInput:
        assert layout.grid is not None
        patcher, (rows, columns) = self.patcher, layout.grid
        tokens, order, segments = np.arange(rows * columns), None, []
        if self._window:  # The tokens of a window go in together, and are put back in order at the end.
            windows = tokens // columns // self._window * columns + tokens % columns // self._window
            tokens = np.argsort(windows, kind="stable")
            order = np.argsort(tokens)
            _, sizes = np.unique(windows, return_counts=True)
            segments = [0, *(sizes.cumsum() * patcher.merge**2).tolist()]
        row, column = patcher.places(tokens, columns)
        return EncoderInput(
            features=patcher.features(resized[0], row, column, self._embeddings(row, column)),
            positions=np.stack([np.zeros_like(row), row, column], axis=1).astype(np.int32),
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
        """Qwen3-VL's square of position embeddings, stretched over the picture from corner to corner."""
        table, side = self.patcher.positions, self.patcher.table_side
        if table is None:
            return None
        down, across = (_linear_blend(side, int(places.max()) + 1) for places in (row, column))
        stretched: Floats = across @ (down @ table.reshape(side, -1)).reshape(len(down), side, -1)
        return stretched[row, column]


def _has_windows(program: Program) -> bool:
    return any(isinstance(op, Attention) and op.reach == "segment" for g in program.graphs for op in g.ops)


def _linear_blend(sources: int, targets: int) -> Floats:
    """How much each target takes from each source, when the first and last of both line up."""
    distances = np.abs(np.linspace(0, sources - 1, targets)[:, None] - np.arange(sources))
    weights: Floats = np.maximum(1 - distances, 0).astype(np.float32)
    return weights
