"""Nomic's BERT, which has rotary positions and a gated MLP. Its own code and `transformers` name it apart."""

from fleetwing.ir.ops import Heads
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.bert import add_token_types
from fleetwing.models.layers.encoder import (
    LayerNormalization,
    attend_all,
    base_prefix,
    finish_encoder,
    first_token_classifier,
)
from fleetwing.models.layers.mlp import GATED, MLP, read_activation
from fleetwing.models.layers.rope import read_rope, trained_context
from fleetwing.sources.config import ModelConfig

# The keys of `transformers`, with those of Nomic's code.
_PUBLISHED_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_GATES = {"swiglu": "silu", "geglu": "gelu"}
_UNSUPPORTED = (
    *("prenorm", "parallel_block", "use_rms_norm", "causal", "moe_every_n_layers"),
    *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved", "rotary_emb_scale_base"),
)


def nomic_bert(config: ModelConfig, tracer: Tracer) -> Program:
    config, prefix = _translated(config), base_prefix(tracer, "nomic_bert") or base_prefix(tracer, "bert")
    width, count = config.count("hidden_size"), config.count("num_attention_heads")
    heads = Heads(count, count, config.count("head_dim", width // count))
    frequencies, gain = read_rope(config, heads.size, context=tracer.context)
    norm = LayerNormalization(tracer, config.number("layer_norm_eps", 1e-12))
    is_published = f"{prefix}emb_ln.weight" in tracer.checkpoint.tensors
    modules = ("fc12", "fc11", "fc2") if is_published else GATED
    mlp = MLP(tracer, config.count("intermediate_size"), read_activation(config, "silu"), modules)
    layers, embedding_norm, output, attention_norm, mlp_norm = (
        ("encoder.layers", "emb_ln", "attn.out_proj", "norm1", "norm2")
        if is_published
        else (
            "layers",
            "embeddings.LayerNorm",
            "self_attn.o_proj",
            "post_attention_layernorm",
            "post_mlp_layernorm",
        )
    )

    x = tracer.embed(f"{prefix}embeddings.word_embeddings", config.count("vocab_size"), width)
    x = norm(prefix + embedding_norm, add_token_types(config, tracer, f"{prefix}embeddings", x))
    for index in range(config.count("num_hidden_layers")):
        tracer.begin_layer(x)
        path, rows = f"{prefix}{layers}.{index}", count * heads.size
        projections = [f"{path}.self_attn.{name}_proj" for name in "qkv"]
        if is_published:  # An adapter may name the whole or a part.
            projections = tracer.split(f"{path}.attn.Wqkv", width, {f"{name}_proj": rows for name in "qkv"})
        qkv = tracer.linear(x, dict.fromkeys(projections, rows))
        h = attend_all(tracer, qkv, heads, frequencies=frequencies, scale=gain * heads.size**-0.5)
        x = norm(f"{path}.{attention_norm}", tracer.linear(h, {f"{path}.{output}": width}, residual=x))
        x = norm(f"{path}.{mlp_norm}", mlp(f"{path}.mlp", x, residual=x))
    head = f"{prefix}pooler.dense", "classifier"
    return finish_encoder(tracer, x, prefix, lambda: first_token_classifier(tracer, width, *head))


def context(config: ModelConfig) -> int:
    return trained_context(_translated(config))


def _translated(config: ModelConfig) -> ModelConfig:
    """The config with the keys of `transformers`."""
    given = config.as_dict()
    for key in _UNSUPPORTED:
        if given.get(key):
            config.refuse(key, "only the layers of nomic-embed-text-v1 and v1.5 are implemented")
    if given.get("rotary_emb_fraction", 1) != 1:
        config.refuse("rotary_emb_fraction", "this family rotates whole heads")
    values = {key: given[published] for key, published in _PUBLISHED_KEYS.items() if published in given}
    if "activation_function" in config:
        values["hidden_act"] = _GATES[config.choice("activation_function", _GATES)]
    # Beyond its trained length, Nomic's code turns by frequencies that depend on the text's length.
    trained = config.count("max_trained_positions", 2048)
    values["max_position_embeddings"] = min(trained, config.count("n_positions", trained))
    if "rotary_scaling_factor" in config:
        given.pop("max_position_embeddings", None)
    return ModelConfig({"rope_theta": 1000.0} | values | given, file=config.file)
