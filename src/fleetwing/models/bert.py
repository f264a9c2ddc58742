"""BERT: an encoder alone, with learned positions and a layer norm after each block."""

from fleetwing.ir.ops import AddEmbedding, Heads
from fleetwing.ir.pooling import Normalize, Pooling
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS, Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.pooling import PoolingConfig


def bert(config: ModelConfig, tracer: Tracer) -> Program:
    width, count = config.count("hidden_size"), config.count("num_attention_heads")
    heads = Heads(count, count, width // count)
    norm = Normalization(tracer, config.number("layer_norm_eps", 1e-12), "layer")
    inner, activation = config.count("intermediate_size"), read_activation(config, "gelu")
    mlp = MLP(tracer, inner, activation, ("intermediate.dense", "output.dense"), bias=True)

    x = tracer.embed("embeddings.word_embeddings", config.count("vocab_size"), width)
    types = tracer.tensor(
        "embeddings.token_type_embeddings.weight", config.count("type_vocab_size", 2), width
    )
    x = tracer.add(AddEmbedding(tracer.value(width), x, types, "token_type"))
    places = config.count("max_position_embeddings")
    positions = tracer.tensor("embeddings.position_embeddings.weight", places, width)
    x = norm("embeddings.LayerNorm", tracer.add(AddEmbedding(tracer.value(width), x, positions, "position")))
    for index in range(config.count("num_hidden_layers")):
        tracer.begin_layer(x)
        path = f"encoder.layer.{index}"
        projections = {f"{path}.attention.self.{name}": width for name in ("query", "key", "value")}
        qkv = tracer.linear(x, projections, bias=True)
        h = tracer.attention(qkv, heads, cache=ENCODER_ONLY_SLOTS, mask="all")
        x = tracer.linear(h, {f"{path}.attention.output.dense": width}, bias=True, residual=x)
        x = norm(f"{path}.attention.output.LayerNorm", x)
        x = norm(f"{path}.output.LayerNorm", mlp(path, x, residual=x))

    stored = tracer.checkpoint.source.pooling() or PoolingConfig(task="embed")
    pooling = Pooling("embed", stored.modes, (Normalize(),) * stored.normalizes, len(stored.modes) * width)
    return tracer.finish_pooled(
        x, pooling, spare=lambda name: name.startswith(("pooler.", "embeddings.position_ids"))
    )
