"""Pixels to the rows that a tower takes."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fleetwing.models import Model
from fleetwing.models.config import Config
from fleetwing.models.tower import POSITIONS, patch_geometry

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Colours = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean and deviation

CENTRED: Colours = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
CLIP: Colours = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


class Patcher:
    """`colours` and `resample` are the family's, for settings that name none."""

    def __init__(self, model: Model, settings: Config, colours: Colours, resample: Image.Resampling) -> None:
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
        self._gain = np.tile(factor / deviation, self.size**2).astype(np.float32)
        self._offset = np.tile(-mean / deviation, self.size**2).astype(np.float32)
        # The position embeddings reach a back end as input, so its fingerprint does not cover them.
        table = None if self.positions is None else hashlib.sha256(self.positions.data).hexdigest()
        self.recipe = (int(self.resample), factor, mean.tolist(), deviation.tolist(), table)

    @property
    def table_side(self) -> int:
        """The position embeddings are a square, which a class token's may follow."""
        return 0 if self.positions is None else math.isqrt(len(self.positions))

    def places(self, tokens: Indices, columns: int) -> tuple[Indices, Indices]:
        """The row and column of each patch of these tokens, in a picture `columns` tokens wide.

        The patches of one token are consecutive, so that merging them is a Fold.
        """
        down, across = np.divmod(np.arange(self.merge**2), self.merge)
        row, column = np.divmod(tokens[:, None], columns)
        return (row * self.merge + down).ravel(), (column * self.merge + across).ravel()

    def features(self, image: Image.Image, row: Indices, column: Indices, positions: Floats | None) -> Floats:
        """Each patch beside its position embedding. An embedding left over, a class token's, gets zeros."""
        rows, columns, size = image.height // self.size, image.width // self.size, self.size
        pixels = np.asarray(image)[: rows * size, : columns * size].reshape(rows, size, columns, size * 3)
        patches = pixels[row, :, column].reshape(len(row), -1)
        width = patches.shape[1]
        if positions is None:
            positions = np.empty((len(patches), 0), np.float32)
        features = np.zeros((len(positions), width + positions.shape[1]), np.float32)
        normalized = np.multiply(patches, self._gain, out=features[: len(patches), :width])
        normalized += self._offset
        features[:, width:] = positions
        return features
