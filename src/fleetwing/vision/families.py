"""Which processor serves each `model_type`, and where its settings are."""

from collections.abc import Callable
from pathlib import Path

from fleetwing.errors import ModelError
from fleetwing.models import Model
from fleetwing.models.config import Config
from fleetwing.sources.json_files import read_json
from fleetwing.vision.internvl import InternVLProcessor
from fleetwing.vision.processor import ImageProcessor
from fleetwing.vision.qwen_vl import QwenVLProcessor
from fleetwing.vision.smolvlm import SmolVLMProcessor

PROCESSORS: dict[str, Callable[[Model, Config, int], ImageProcessor]] = {
    "idefics3": SmolVLMProcessor,
    "smolvlm": SmolVLMProcessor,
    "qwen2_vl": QwenVLProcessor,
    "qwen2_5_vl": QwenVLProcessor,
    "qwen3_vl": QwenVLProcessor,
    "internvl": InternVLProcessor,
}


def processor_for(model: Model, most_tokens: int) -> ImageProcessor:
    processor = PROCESSORS[model.config.choice("model_type", PROCESSORS)]
    return processor(model, _settings(model.checkpoint.folder), most_tokens)


def _settings(folder: Path) -> Config:
    current, older = folder / "processor_config.json", folder / "preprocessor_config.json"
    if current.exists() and "image_processor" in (nested := Config(read_json(current), file=current.name)):
        return nested.section("image_processor")
    if not older.exists():
        raise ModelError(
            f"{folder} has no {older.name}, which says how to resize images. Copy it from the base model."
        )
    return Config(read_json(older), file=older.name)
