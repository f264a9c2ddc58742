"""SmolVLM and Idefics3: a picture is stretched to whole tiles, each announced by its row and column."""

import math

from PIL import Image

from fleetwing.models import Model
from fleetwing.models.config import Config
from fleetwing.vision.patches import CENTRED, Patcher
from fleetwing.vision.pictures import Picture
from fleetwing.vision.processor import Layout
from fleetwing.vision.tiles import TiledProcessor

_EDGE = "<fake_token_around_image>"
_LONGEST_SIDE = 4096  # whatever the settings ask for


class SmolVLMProcessor(TiledProcessor):
    marker = "<image>"

    def __init__(self, model: Model, settings: Config, most_tokens: int) -> None:
        patcher = Patcher(model, settings, CENTRED, Image.Resampling.LANCZOS)
        tile = settings.section("max_image_size").count("longest_edge", 364)
        if tile < patcher.size or tile // patcher.size % patcher.merge:
            settings.refuse("max_image_size", f"a side must hold a multiple of {patcher.merge} patches")
        super().__init__(patcher, tile, most_tokens)
        self._resizes = settings.flag("do_resize", True)
        self._splits = settings.flag("do_image_splitting", True)
        size = settings.section("size")
        self._longest = size.count("longest_edge", 4 * 364)
        self._fixed = (size.count("width"), size.count("height")) if "width" in size else None

    def lay_out(self, picture: Picture) -> Layout:
        size = picture.width, picture.height
        if self._resizes:
            size = self._fixed or _scaled(*size, self._longest)
        columns, rows = _tiles_for(*size, self.tile) if self._splits else (1, 1)
        while columns * rows > self.most_tiles(picture):
            size = _scaled(*size, (max(columns, rows) - 1) * self.tile)
            columns, rows = _tiles_for(*size, self.tile)
        text = f"{_EDGE}<global-img>{self.marker}{_EDGE}"
        if columns * rows > 1:
            lines = (
                "".join(f"{_EDGE}<row_{row}_col_{column}>{self.marker}" for column in range(1, columns + 1))
                for row in range(1, rows + 1)
            )
            text = "\n".join([*lines, "", text])
        return Layout(text, self.tokens, (size, (columns * self.tile, rows * self.tile)))

    def resize(self, picture: Picture, layout: Layout) -> list[Image.Image]:
        resample = self.patcher.resample
        grid = super().resize(picture, layout)[0].resize(layout.sizes[1], resample)
        return [grid, grid.resize((self.tile, self.tile), resample)]


# Both round as the model's own processor does, floating point included: a pixel more can be a row of tiles.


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
