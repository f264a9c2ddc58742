"""Images: reading them, and cutting them into the rows of a model's vision tower."""

import sys
from typing import TYPE_CHECKING

from fleetwing.errors import ConfigError
from fleetwing.models import Model
from fleetwing.models.vision.tower import has_tower

if TYPE_CHECKING:
    from fleetwing.frontend.vision.processor import ImageProcessor


def load_processor(model: Model, max_image_tokens: int | None = None) -> "ImageProcessor | None":
    """The model's image processor. None if it has no vision tower, and then Pillow is never imported."""
    if not has_tower(model.program):
        if max_image_tokens:
            raise ConfigError(f"max_image_tokens is set, but {model.why_no_images}")
        return None
    from fleetwing.frontend.vision.families import PROCESSORS

    processor = PROCESSORS[model.config.choice("model_type", PROCESSORS)]
    return processor(model, model.source.image_processor_config(), max_image_tokens or sys.maxsize)
