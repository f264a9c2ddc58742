"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: towers that take any shape, before a Qwen with three-axis positions."""

import math

from fleetwing.ir.ops import MaskKind, NormKind, Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import qwen
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.decoder import Host
from fleetwing.models.layers.mlp import GATED, MLP, read_activation
from fleetwing.models.layers.rope import ThreeAxes
from fleetwing.models.vision import tower
from fleetwing.sources.config import ModelConfig

DEFAULTS = qwen.DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
DEFAULTS_3 = {"rope_theta": 5e5, "max_position_embeddings": 128_000}
_AXES = ThreeAxes((16, 24, 24))
_AXES_3 = ThreeAxes((24, 20, 20), interleaved=True)


def qwen2_vl(config: ModelConfig, model: Tracer) -> Program:
    vision, branch, prefix = config.section("vision_config"), model.branch(), _tower_prefix(model)
    width = vision.count("embed_dim", 1280)
    inner = int(width * vision.number("mlp_ratio", 4))
    layer = _TowerLayer(vision, branch, width, inner, "quick_gelu", ("fc1", "fc2"))
    x = _patches(vision, branch, width, 14, bias=False)
    for index in range(vision.count("depth", 32)):
        x = layer(f"{prefix}.blocks.{index}", x)
    x = _merged(config, branch, layer.norm(f"{prefix}.merger.ln_q", x))
    return qwen.qwen2(config.text(DEFAULTS), model, _host(model, branch.graph(x), _AXES))


def qwen2_5_vl(config: ModelConfig, model: Tracer) -> Program:
    """Most layers attend within windows, which the processor lays out as segments."""
    vision, branch, prefix = config.section("vision_config"), model.branch(), _tower_prefix(model)
    vision = vision.with_defaults({"fullatt_block_indexes": [7, 15, 23, 31]})
    width, inner = vision.count("hidden_size", 3584), vision.count("intermediate_size", 3420)
    layer = _TowerLayer(vision, branch, width, inner, "silu", GATED, "rms")
    full = vision.indices("fullatt_block_indexes", 1 << 16)
    x = _patches(vision, branch, width, 14, bias=False)
    for index in range(vision.count("depth", 32)):
        x = layer(f"{prefix}.blocks.{index}", x, "all" if index in full else "segment")
    x = _merged(config, branch, layer.norm(f"{prefix}.merger.ln_q", x))
    return qwen.qwen2(config.text(DEFAULTS), model, _host(model, branch.graph(x), _AXES))


def qwen3_vl(config: ModelConfig, model: Tracer) -> Program:
    """Some layers of the tower have an output of their own, each added after an early layer of the text."""
    vision, branch, prefix = config.section("vision_config"), model.branch(), _tower_prefix(model)
    vision = vision.with_defaults({"deepstack_visual_indexes": [8, 16, 24]})
    width, inner = vision.count("hidden_size", 1152), vision.count("intermediate_size", 4304)
    layer = _TowerLayer(vision, branch, width, inner, "gelu_pytorch_tanh", ("linear_fc1", "linear_fc2"))
    depth, patches = vision.count("depth", 27), vision.count("spatial_merge_size", 2) ** 2
    tapped, deep = vision.indices("deepstack_visual_indexes", depth), []

    def project(x: Value, merger: str) -> Value:
        return _projected(config, branch, x, merger, ("linear_fc1", "linear_fc2"))

    side = math.isqrt(vision.count("num_position_embeddings", 2304))
    tower.declare_positions(branch, f"{prefix}.pos_embed", side, width)
    x = _patches(vision, branch, width, 16, bias=True)
    for index in range(depth):
        x = layer(f"{prefix}.blocks.{index}", x)
        if index in tapped:
            merger = f"{prefix}.deepstack_merger_list.{tapped.index(index)}"
            deep.append(project(layer.norm(f"{merger}.norm", tower.fold(branch, x, patches)), merger))
    x = project(tower.fold(branch, layer.norm(f"{prefix}.merger.norm", x), patches), f"{prefix}.merger")
    host = _host(model, branch.graph(x, *deep), _AXES_3)
    return qwen.qwen3(config.text(DEFAULTS_3), model, host)


def _tower_prefix(model: Tracer) -> str:
    return tower.saved_as(model, "model.visual", "visual")


def _patches(vision: ModelConfig, model: Tracer, width: int, default_size: int, *, bias: bool) -> Value:
    size = tower.square_side(vision, "patch_size", default_size)
    frames = vision.count("temporal_patch_size", 2)
    path = f"{_tower_prefix(model)}.patch_embed.proj"
    return tower.embed_patches(model, path, width, size, frames=frames, bias=bias)


class _TowerLayer:
    """A layer of the tower, whose attention turns by each patch's row and column."""

    def __init__(
        self,
        vision: ModelConfig,
        model: Tracer,
        width: int,
        inner: int,
        activation: str,
        mlp: tuple[str, ...],
        norm: NormKind = "layer",
    ) -> None:
        heads = tower.tower_heads(vision, "num_heads", width, 16, rotary=True)
        rope = vision.section("rope_parameters")
        rope.choice("rope_type", ("axial", "default"), "axial")
        theta = rope.number("rope_theta", 10_000.0)
        frequencies = tuple(theta ** (-channel / heads.size) for channel in range(0, heads.size, 4))
        self._attention = tower.TowerAttention(model, heads, ("qkv", "proj"), frequencies)
        self._mlp = MLP(model, inner, read_activation(vision, activation), mlp, bias=True)
        self.norm = Normalization(model, 1e-6, norm)

    def __call__(self, path: str, x: Value, mask: MaskKind = "all") -> Value:
        x = self._attention(f"{path}.attn", self.norm(f"{path}.norm1", x), x, mask)
        return self._mlp(f"{path}.mlp", self.norm(f"{path}.norm2", x), x)


def _merged(config: ModelConfig, model: Tracer, x: Value) -> Value:
    x = tower.fold(model, x, config.section("vision_config").count("spatial_merge_size", 2) ** 2)
    return _projected(config, model, x, f"{_tower_prefix(model)}.merger.mlp", ("0", "2"))


def _projected(config: ModelConfig, model: Tracer, x: Value, path: str, modules: tuple[str, str]) -> Value:
    """The MLP that leads from the tower to the text model."""
    return MLP(model, x.width, "gelu", modules, bias=True, width=config.text().count("hidden_size"))(path, x)


def _host(model: Tracer, encoder: Graph, axes: ThreeAxes) -> Host:
    prefix = tower.saved_as(model, "model.language_model", "model")
    return Host(prefix=prefix, encoder=encoder, axes=axes)
