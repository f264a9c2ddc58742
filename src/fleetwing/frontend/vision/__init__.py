"""Images: reading them, and cutting them into the rows of a model's vision tower."""

import sys
from typing import TYPE_CHECKING

from fleetwing.errors import ConfigError
from fleetwing.models import Model
from fleetwing.models.vision.tower import has_tower

if TYPE_CHECKING:
    from fleetwing.frontend.vision.processor import ImageProcessor


def load_processor(model: Model, max_image_tokens: int | None = None) -> "ImageProcessor | None":
    """None if the model has no vision tower, and then Pillow is never imported."""
    if not has_tower(model.program):
        if max_image_tokens is not None:
            raise ConfigError("max_image_tokens is set, but this model reads only text")
        return None
    from fleetwing.frontend.vision.families import processor_for

    return processor_for(model, max_image_tokens or sys.maxsize)
