"""Model families. Each is one function that a Tracer turns into a Program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fleetwing.errors import ConfigError
from fleetwing.models.config import Config
from fleetwing.models.llama import llama
from fleetwing.models.program import Program
from fleetwing.models.tracer import Tracer
from fleetwing.weights.checkpoint import Checkpoint
from fleetwing.weights.json_files import read_json

# By `model_type`: the class that `transformers` saves it from, and its forward pass.
FAMILIES: dict[str, tuple[str, Callable[[Config, Tracer], Program]]] = {
    "llama": ("LlamaForCausalLM", llama),
}


@dataclass(frozen=True)
class Model:
    program: Program
    checkpoint: Checkpoint
    vocab_size: int
    trained_context: int


def load_model(
    folder: Path, attention_window: Sequence[int | None] | None = None, sink_tokens: int = 0
) -> Model:
    """Checks the folder and traces its model. No weight is read yet."""
    config = Config(read_json(folder / "config.json"))
    architecture, forward = FAMILIES[config.choice("model_type", FAMILIES)]
    if architecture not in (config.names("architectures") or [architecture]):
        config.refuse("architectures", f"supported: {architecture}")
    if "quantization_config" in config:
        config.refuse("quantization_config", "use the model's 16-bit weights, which are quantized at load")
    trained_context = config.count("max_position_embeddings", 2048)
    windows = [window or None for window in attention_window or [None]]
    _check_windows(windows, sink_tokens, trained_context, config.count("num_hidden_layers"))
    checkpoint = Checkpoint(folder)
    program = forward(config, Tracer(checkpoint, windows, sink_tokens))
    return Model(program, checkpoint, program.head.output.width, trained_context)


def _check_windows(windows: list[int | None], sink_tokens: int, trained_context: int, layers: int) -> None:
    sizes = [window for window in windows if window is not None]
    if len(windows) > layers:
        raise ConfigError(f"attention_window lists {len(windows)} windows, but the model has {layers} layers")
    if sink_tokens and not sizes:
        raise ConfigError("sink_tokens needs an attention_window")
    if sizes and min(sizes) <= sink_tokens:
        raise ConfigError(f"attention_window ({min(sizes)}) must be larger than sink_tokens ({sink_tokens})")
    if sizes and max(sizes) > trained_context:
        raise ConfigError(
            f"attention_window ({max(sizes)}) exceeds the {trained_context} tokens the model was trained on"
        )
