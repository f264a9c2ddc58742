"""Llama 2 and 3, SmolLM2, and every other checkpoint saved as LlamaForCausalLM."""

from fleetwing.models.config import Config
from fleetwing.models.program import Heads, Program, Value
from fleetwing.models.rope import rope_frequencies
from fleetwing.models.tracer import Tracer


class LlamaBlock:
    """Attention and a gated MLP, each added to the residual stream."""

    def __init__(self, config: Config, model: Tracer) -> None:
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self._model = model
        self._heads = attention_heads(config)
        self._frequencies = rope_frequencies(config, self._heads.size)
        self._inner = config.count("intermediate_size")
        self._biases = config.flag("attention_bias", False), config.flag("mlp_bias", False)
        config.choice("hidden_act", ("silu", "swish"), "silu")

    def __call__(self, layer: str, x: Value, normed: Value) -> Value:
        model, heads, (attention_bias, mlp_bias) = self._model, self._heads, self._biases
        projections = {
            f"{layer}.self_attn.q_proj": heads.query * heads.size,
            f"{layer}.self_attn.k_proj": heads.kv * heads.size,
            f"{layer}.self_attn.v_proj": heads.kv * heads.size,
        }
        h = model.attention(model.linear(normed, projections, bias=attention_bias), heads, self._frequencies)
        x = model.linear(h, {f"{layer}.self_attn.o_proj": x.width}, bias=attention_bias, residual=x)

        h = model.norm(x, f"{layer}.post_attention_layernorm", self.epsilon)
        gate, up = f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"
        h = model.gated_linear(h, gate, up, self._inner, bias=mlp_bias)
        return model.linear(h, {f"{layer}.mlp.down_proj": x.width}, bias=mlp_bias, residual=x)


def llama(config: Config, model: Tracer) -> Program:
    width, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    block = LlamaBlock(config, model)
    x = model.embed("model.embed_tokens", vocab_size, width)
    for index in range(config.count("num_hidden_layers")):
        layer = f"model.layers.{index}"
        x = block(layer, x, model.norm(x, f"{layer}.input_layernorm", block.epsilon))

    x = model.norm(x, "model.norm", block.epsilon)
    tied_to = "model.embed_tokens" if config.flag("tie_word_embeddings", False) else None
    return model.finish(x, "lm_head", vocab_size, tied_to=tied_to, spare=_is_spare)


def attention_heads(config: Config) -> Heads:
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
