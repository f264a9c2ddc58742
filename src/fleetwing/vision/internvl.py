"""InternVL: a picture is stretched to the grid of tiles whose shape is nearest its own."""

from PIL import Image

from fleetwing.models import Model
from fleetwing.models.config import Config
from fleetwing.vision.patches import CLIP, Patcher
from fleetwing.vision.pictures import Picture, Size
from fleetwing.vision.processor import Layout
from fleetwing.vision.tiles import TiledProcessor


class InternVLProcessor(TiledProcessor):
    marker = "<IMG_CONTEXT>"

    def __init__(self, model: Model, settings: Config, most_tokens: int) -> None:
        patcher = Patcher(model, settings, CLIP, Image.Resampling.BICUBIC)
        tile, size = patcher.table_side * patcher.size, settings.section("size")
        if (size.count("width"), size.count("height")) != (tile, tile):
            settings.refuse("size", f"the tower takes {tile} x {tile} pixels")
        super().__init__(patcher, tile, most_tokens)
        # `crop_to_patches` is not read: the published models save it as false, and their processor sets it.
        fewest, most = settings.count("min_patches", 1), settings.count("max_patches", 12)
        if fewest > most:
            settings.refuse("min_patches", f"it must not exceed max_patches ({most})")
        self._counts = fewest, most

    def lay_out(self, picture: Picture) -> Layout:
        def misfit(grid: tuple[int, int]) -> float:
            return abs(picture.width / picture.height - grid[0] / grid[1])

        fewest, most = (min(count, self.most_tiles(picture)) for count in self._counts)
        grids = [
            (columns, count // columns)
            for count in range(fewest, most + 1)
            for columns in range(1, count + 1)
            if count % columns == 0
        ]
        least = min(map(misfit, grids))
        nearest = [grid for grid in grids if misfit(grid) == least]
        # Of those, the largest that the picture's own pixels would more than half fill.
        tiles_worth = picture.width * picture.height / self.tile**2
        columns, rows = next((g for g in reversed(nearest) if g[0] * g[1] < 2 * tiles_worth), nearest[0])
        parts = columns * rows + (columns * rows > 1)
        text = f"<img>{self.marker * parts}</img>"
        return Layout(text, self.tokens, ((columns * self.tile, rows * self.tile),))

    def first_sizes(self, layout: Layout) -> list[Size]:
        return [*layout.sizes, (self.tile, self.tile)]
