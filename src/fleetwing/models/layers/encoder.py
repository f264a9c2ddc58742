"""What the encoder-only families share: their norms, their attention, and how they end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleetwing.errors import ModelError
from fleetwing.ir.ops import Heads, Norm, Value
from fleetwing.ir.pooling import Pooling, PoolingLayer
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS, Tracer
from fleetwing.models.layers.pooling import dense, scoring, stored_pooling
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.pooling import DenseModule, ModuleActivation, PoolingConfig, PoolingMode

Classifier = tuple[PoolingMode, list[PoolingLayer]]

# The heads for training and for other tasks, under all families' names.
_HEADS = ("pooler.", "cls.", "lm_head.", "vocab_", "head.", "decoder.", "classifier.", "pre_classifier.")
_BUFFERS = (".position_ids", ".token_type_ids", ".inv_freq")


@dataclass(frozen=True)
class LayerNormalization:
    """A layer norm. The first BERT checkpoints call its tensors gamma and beta."""

    tracer: Tracer
    epsilon: float
    has_bias: bool = True

    def __call__(self, path: str, x: Value) -> Value:
        weight, bias = self.tensors(path, x.width)
        return self.tracer.add(Norm(self.tracer.value(x.width), x, weight, self.epsilon, "layer", bias))

    def tensors(self, path: str, width: int) -> tuple[str, str | None]:
        tracer = self.tracer
        weight, bias = (
            ("gamma", "beta") if f"{path}.gamma" in tracer.checkpoint.tensors else ("weight", "bias")
        )
        return (
            tracer.tensor(f"{path}.{weight}", width),
            tracer.tensor(f"{path}.{bias}", width) if self.has_bias else None,
        )


def base_prefix(tracer: Tracer, name: str) -> str:
    """What the encoder's tensors start with: a model that has a head keeps its encoder under this name."""
    return f"{name}." if any(tensor.startswith(f"{name}.") for tensor in tracer.checkpoint.tensors) else ""


def equal_heads(config: ModelConfig, width: int, key: str = "num_attention_heads") -> Heads:
    if width % (count := config.count(key)):
        config.refuse(key, f"it must divide the hidden size ({width})")
    return Heads(count, count, width // count)


def attend_all(tracer: Tracer, qkv: Value, heads: Heads, **fields: Any) -> Value:
    """Attention in both directions, with any other `fields` of the op."""
    return tracer.attention(qkv, heads, cache=ENCODER_ONLY_SLOTS, mask="all", **fields)


def first_token_classifier(
    tracer: Tracer, width: int, inner: str, output: str, activation: ModuleActivation = "tanh"
) -> Classifier:
    modules = DenseModule(inner, width, True, activation), DenseModule(output, 1, True)
    return "cls", [dense(tracer, module, width) for module in modules]


def finish_encoder(tracer: Tracer, x: Value, prefix: str, classifier: Callable[[], Classifier]) -> Program:
    """Ends the model with the pooling that its files ask for, which may be its own `classifier`."""
    stored = tracer.pooling or PoolingConfig(task="embed")
    pooling: Pooling
    if stored.score_tokens:
        raise ModelError("modules.json has a LogitScore module, which needs a model that generates")
    if stored.has_classifier:
        mode, layers = classifier()
        pooling = scoring(stored, (mode,), layers)
    else:
        pooling = stored_pooling(tracer, stored, x.width)

    def spare(tensor: str) -> bool:
        is_head = not stored.has_classifier and tensor.startswith(_HEADS)
        return is_head or tensor.startswith(f"{prefix}pooler.") or tensor.endswith(_BUFFERS)

    return tracer.finish_pooled(x, pooling, spare=spare)
