"""BERT, RoBERTa, MPNet and DistilBERT: encoders with learned positions and a layer norm after each block."""

from typing import NamedTuple

from fleetwing.ir.ops import AddEmbedding, Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.encoder import (
    LayerNormalization,
    attend_all,
    base_prefix,
    equal_heads,
    finish_encoder,
    first_token_classifier,
)
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.t5 import bias_by_distance
from fleetwing.sources.config import ModelConfig

DEFAULTS = {"max_position_embeddings": 512}
_MPNET_FIRST_ROW, _MPNET_BUCKETS, _MPNET_RADIUS = 2, 32, 128  # whatever its config says


class _Names(NamedTuple):
    """What a family calls its settings, its layers and their modules."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    mlp_norm: str = "output.LayerNorm"
    width_key: str = "hidden_size"
    inner_key: str = "intermediate_size"
    heads_key: str = "num_attention_heads"
    layers_key: str = "num_hidden_layers"
    activation_key: str = "hidden_act"


_MPNET = _Names(
    qkv=tuple(f"attention.attn.{name}" for name in "qkv"),
    output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = _Names(
    "transformer.layer",
    tuple(f"attention.{name}_lin" for name in "qkv"),
    *("attention.out_lin", "sa_layer_norm"),
    ("ffn.lin1", "ffn.lin2"),
    *("output_layer_norm", "dim", "hidden_dim", "n_heads", "n_layers", "activation"),
)


def bert(config: ModelConfig, tracer: Tracer) -> Program:
    prefix = base_prefix(tracer, "bert")
    x = _encoder(config, tracer, prefix, _Names(), has_types=True)
    modules = f"{prefix}pooler.dense", "classifier"
    return finish_encoder(tracer, x, prefix, lambda: first_token_classifier(tracer, x.width, *modules))


def roberta(config: ModelConfig, tracer: Tracer) -> Program:
    prefix = base_prefix(tracer, "roberta")
    x = _encoder(config, tracer, prefix, _Names(), has_types=True, first_row=_after_padding(config))
    modules = "classifier.dense", "classifier.out_proj"
    return finish_encoder(tracer, x, prefix, lambda: first_token_classifier(tracer, x.width, *modules))


def mpnet(config: ModelConfig, tracer: Tracer) -> Program:
    prefix, heads = base_prefix(tracer, "mpnet"), config.count("num_attention_heads")
    bias = bias_by_distance(tracer, f"{prefix}encoder", heads, _MPNET_BUCKETS, _MPNET_RADIUS, is_causal=False)
    x = _encoder(config, tracer, prefix, _MPNET, first_row=_MPNET_FIRST_ROW, bias=bias)
    modules = "classifier.dense", "classifier.out_proj"
    return finish_encoder(tracer, x, prefix, lambda: first_token_classifier(tracer, x.width, *modules))


def distilbert(config: ModelConfig, tracer: Tracer) -> Program:
    prefix = base_prefix(tracer, "distilbert")
    x = _encoder(config.with_values({"layer_norm_eps": None}), tracer, prefix, _DISTILBERT)
    modules = "pre_classifier", "classifier"
    return finish_encoder(
        tracer, x, prefix, lambda: first_token_classifier(tracer, x.width, *modules, "relu")
    )


def roberta_context(config: ModelConfig) -> int:
    return _positions(config, _after_padding(config))


def mpnet_context(config: ModelConfig) -> int:
    return _positions(config, _MPNET_FIRST_ROW)


def _after_padding(config: ModelConfig) -> int:
    """The row of the first position. RoBERTa keeps those up to its padding token's id for padding."""
    return config.index("pad_token_id", 1) + 1


def _positions(config: ModelConfig, first_row: int) -> int:
    if (rows := config.count("max_position_embeddings", 512)) <= first_row:
        config.refuse("max_position_embeddings", f"the first position has row {first_row}")
    return rows - first_row


def _encoder(
    config: ModelConfig,
    tracer: Tracer,
    prefix: str,
    names: _Names,
    *,
    has_types: bool = False,
    first_row: int = 0,
    bias: str | None = None,
) -> Value:
    """The last hidden states. `first_row` is that of position 0, and `bias` is the Attention ops'."""
    config.choice("position_embedding_type", ["absolute"], "absolute")
    if config.flag("is_decoder", False):
        config.refuse("is_decoder", "this family runs only as an encoder")
    width = config.count(names.width_key)
    heads = equal_heads(config, width, names.heads_key)
    norm = LayerNormalization(tracer, config.number("layer_norm_eps", 1e-12))
    activation = read_activation(config, "gelu", names.activation_key)
    mlp = MLP(tracer, config.count(names.inner_key), activation, names.mlp, bias=True)

    path = f"{prefix}embeddings"
    x = tracer.embed(f"{path}.word_embeddings", config.count("vocab_size"), width)
    x = add_token_types(config, tracer, path, x) if has_types else x
    rows = range(first_row, first_row + _positions(config, first_row))
    table = tracer.tensor(f"{path}.position_embeddings.weight", rows.stop, width)
    if first_row:
        table = tracer.checkpoint.add_rows(f"{path}.used_positions.weight", table, rows)
    x = tracer.add(AddEmbedding(tracer.value(width), x, tracer.tensor(table, len(rows), width), "position"))
    x = norm(f"{path}.LayerNorm", x)
    for index in range(config.count(names.layers_key)):
        tracer.begin_layer(x)
        path = f"{prefix}{names.layers}.{index}"
        qkv = tracer.linear(x, {f"{path}.{name}": width for name in names.qkv}, bias=True)
        h = attend_all(tracer, qkv, heads, bias=bias)
        x = tracer.linear(h, {f"{path}.{names.output}": width}, bias=True, residual=x)
        x = norm(f"{path}.{names.attention_norm}", x)
        x = norm(f"{path}.{names.mlp_norm}", mlp(path, x, residual=x))
    return x


def add_token_types(config: ModelConfig, tracer: Tracer, path: str, x: Value) -> Value:
    table = tracer.tensor(f"{path}.token_type_embeddings.weight", config.count("type_vocab_size", 2), x.width)
    return tracer.add(AddEmbedding(tracer.value(x.width), x, table, "token_type"))
