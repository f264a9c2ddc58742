"""Qwen3-Next, and the text models of Qwen3.5, dense or with experts. Most layers are Gated DeltaNet."""

from dataclasses import replace

from fleetwing.ir.ops import Gate, Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.decoder import Host, decoder, read_layer_types
from fleetwing.models.layers.delta_net import GatedDeltaNet
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.moe import MoE, read_counts
from fleetwing.models.layers.rope import ThreeAxes
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MOE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
NEXT_DEFAULTS = MOE_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10}
MTP_PATHS = ("mtp", "model.mtp")
# Early releases of `transformers` 5 save a fine-tune with the wrapper repeated, and the tower inside it.
TOWER_PATHS = ("model.visual", "visual", "model.language_model.visual")
_TEXT_PATHS = tuple("model" + ".language_model" * depth for depth in range(4))
_RECURRENT = "linear_attention"


def qwen3_5_text(config: ModelConfig, tracer: Tracer, host: Host | None = None) -> Program:
    return _decoder(config.text(DEFAULTS), tracer, host, has_experts=False)


def qwen3_5_moe_text(config: ModelConfig, tracer: Tracer, host: Host | None = None) -> Program:
    text = config.text(MOE_DEFAULTS)
    if not text.flag("norm_topk_prob", True):
        text.refuse("norm_topk_prob", "this family's chosen experts have weights that add up to 1")
    return _decoder(text, tracer, host, has_experts=True)


def qwen3_next(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(NEXT_DEFAULTS)
    return _decoder(text, tracer, None, has_experts=text.index("num_experts", 0) > 0, is_fused=True)


class HybridLayers:
    """The layers of these models. `config` is the text model's, with its family's defaults."""

    def __init__(
        self,
        config: ModelConfig,
        tracer: Tracer,
        *,
        is_fused: bool = False,  # as for `GatedDeltaNet`
        axes: ThreeAxes | None = None,
    ) -> None:
        if not config.flag("attn_output_gate", True):
            config.refuse("attn_output_gate", "this family's attention has a gate")
        self._config, self._tracer = config, tracer
        self.norm = Normalization.from_config(config, tracer, offset=1)
        self._delta_net = GatedDeltaNet(config, tracer, is_fused=is_fused)
        bias = config.flag("attention_bias", False)
        self._attention = SelfAttention(
            config,
            tracer,
            qkv_bias=bias,
            output_bias=bias,
            has_output_gate=True,
            head_norm=self.norm,
            may_turn_part=True,
            axes=axes,
        )

    def __call__(self, path: str, x: Value, *, is_recurrent: bool, has_experts: bool) -> Value:
        h = self.norm(f"{path}.input_layernorm", x)
        if is_recurrent:
            x = self._delta_net(f"{path}.linear_attn", h, x)
        else:
            x = self._attention(f"{path}.self_attn", h, x)
        feed_forward = self._experts if has_experts else MLP.from_config(self._config, self._tracer)
        return feed_forward(f"{path}.mlp", self.norm(f"{path}.post_attention_layernorm", x), x)

    def _experts(self, path: str, x: Value, residual: Value) -> Value:
        """The shared expert is gated before its last product, which can then add the residual."""
        config, tracer = self._config, self._tracer
        activation, shared = read_activation(config, "silu"), f"{path}.shared_expert"
        h = MLP(tracer, config.count("shared_expert_intermediate_size"), activation).inner_values(shared, x)
        gate = tracer.linear(x, {f"{path}.shared_expert_gate": 1})
        h = tracer.add(Gate(tracer.value(h.width), h, gate, "sigmoid"))
        residual = tracer.linear(h, {f"{shared}.down_proj": x.width}, residual=residual)
        sizes = *read_counts(config, "num_experts"), config.count("moe_intermediate_size")
        return MoE(tracer, *sizes, activation, config.flag("norm_topk_prob", True))(path, x, residual)


def _decoder(
    config: ModelConfig, tracer: Tracer, host: Host | None, *, has_experts: bool, is_fused: bool = False
) -> Program:
    """With no `host`, the weights may still be those of a whole vision model, whose tower is left unread."""
    unread = tuple(f"{path}." for path in (*MTP_PATHS, *(() if host else TOWER_PATHS)))
    prefix = tracer.saved_as(*(f"{path}.layers" for path in _TEXT_PATHS)).removesuffix(".layers")
    host = replace(host or Host(), prefix=prefix, spare=lambda name: name.startswith(unread))
    recurrent = _recurrent_layers(config)
    layers = HybridLayers(config, tracer, is_fused=is_fused, axes=host.axes)
    dense, period = config.indices("mlp_only_layers", 1 << 16), config.count("decoder_sparse_step", 1)

    def layer(index: int, path: str, x: Value) -> Value:
        is_sparse = has_experts and index not in dense and (index + 1) % period == 0
        return layers(path, x, is_recurrent=recurrent[index], has_experts=is_sparse)

    return decoder(config, tracer, layer, layers.norm, host)


def _recurrent_layers(config: ModelConfig) -> list[bool]:
    if "layer_types" in config:
        return [kind == _RECURRENT for kind in read_layer_types(config, (_RECURRENT, "full_attention"))]
    period = config.count("full_attention_interval", 4)
    return [(index + 1) % period != 0 for index in range(config.count("num_hidden_layers"))]
