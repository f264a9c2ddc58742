"""Llama 2 and 3, SmolLM2, and every other checkpoint saved as LlamaForCausalLM."""

from fleetwing.models.config import Config
from fleetwing.models.program import Heads, Program
from fleetwing.models.rope import rope_frequencies
from fleetwing.models.tracer import Tracer


def llama(config: Config, model: Tracer) -> Program:
    width, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    heads = _heads(config)
    frequencies = rope_frequencies(config, heads.size)
    epsilon = config.number("rms_norm_eps", 1e-6)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    config.choice("hidden_act", ("silu", "swish"), "silu")

    x = model.embed("model.embed_tokens", vocab_size, width)
    for index in range(config.count("num_hidden_layers")):
        layer = f"model.layers.{index}"
        projections = {
            f"{layer}.self_attn.q_proj": heads.query * heads.size,
            f"{layer}.self_attn.k_proj": heads.kv * heads.size,
            f"{layer}.self_attn.v_proj": heads.kv * heads.size,
        }
        h = model.norm(x, f"{layer}.input_layernorm", epsilon)
        h = model.attention(model.linear(h, projections, bias=attention_bias), heads, frequencies)
        x = model.linear(h, {f"{layer}.self_attn.o_proj": width}, bias=attention_bias, residual=x)

        h = model.norm(x, f"{layer}.post_attention_layernorm", epsilon)
        gate, up = f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"
        h = model.gated_linear(h, gate, up, config.count("intermediate_size"), bias=mlp_bias)
        x = model.linear(h, {f"{layer}.mlp.down_proj": width}, bias=mlp_bias, residual=x)

    x = model.norm(x, "model.norm", epsilon)
    tied_to = "model.embed_tokens" if config.flag("tie_word_embeddings", False) else None
    return model.finish(x, "lm_head", vocab_size, tied_to=tied_to, spare=_is_spare)


def _heads(config: Config) -> Heads:
    query = config.count("num_attention_heads")
    kv = config.count("num_key_value_heads", query)
    size = config.count("head_dim", config.count("hidden_size") // query)
    if query % kv:
        config.refuse("num_key_value_heads", f"it must divide num_attention_heads ({query})")
    if size % 2:
        config.refuse("head_dim" if "head_dim" in config else "hidden_size", "heads must have an even size")
    return Heads(query, kv, size)


def _is_spare(tensor: str) -> bool:
    """Some tools save a tied head a second time, and old ones saved the rotary table."""
    return tensor == "lm_head.weight" or tensor.endswith("rotary_emb.inv_freq")
