"""For towers that take one size: a picture becomes a grid of square tiles, and a thumbnail of it all."""

import numpy as np
from PIL import Image

from fleetwing.errors import ConfigError
from fleetwing.models.media import EncoderInput
from fleetwing.vision.patches import Patcher
from fleetwing.vision.pictures import Picture
from fleetwing.vision.processor import ImageProcessor, Layout


class TiledProcessor(ImageProcessor):
    """Its `resize` gives the grid as one image, and then the thumbnail."""

    def __init__(self, patcher: Patcher, tile: int, most_tokens: int) -> None:
        super().__init__()
        self.patcher, self.tile = patcher, tile
        patches = tile // patcher.size
        columns = patches // patcher.merge
        self.tokens = self.largest_part = columns**2
        if most_tokens < self.tokens:
            raise ConfigError(f"max_image_tokens is {most_tokens}, but one tile takes {self.tokens}")
        self._most_tiles = max(most_tokens // self.tokens - 1, 1)  # Several come with a thumbnail.
        self._places = row, column = patcher.places(np.arange(self.tokens), columns)
        assert patcher.positions is not None
        side = patcher.table_side
        nearest = row * side // patches * side + column * side // patches
        self._positions = np.concatenate([patcher.positions[nearest], patcher.positions[side**2 :]])
        self.recipe = (patcher.recipe, tile)

    def most_tiles(self, picture: Picture) -> int:
        return 1 if picture.low_detail else self._most_tiles

    def rows(self, resized: list[Image.Image], layout: Layout, index: int) -> EncoderInput:
        (grid, image), tile = resized, self.tile
        row, column = divmod(index, grid.width // tile)
        if row * tile < grid.height:
            image = grid.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
        return EncoderInput(features=self.patcher.features(image, *self._places, self._positions))
