"""Qwen2-VL to Qwen3-VL, and Qwen3.5: towers that take any shape, before a Qwen with three-axis positions."""

import math
from collections.abc import Callable

from fleetwing.ir.ops import MaskKind, NormKind, Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import qwen, qwen_hybrid
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.decoder import Host
from fleetwing.models.layers.mlp import GATED, MLP, read_activation
from fleetwing.models.layers.rope import ThreeAxes, rope_settings
from fleetwing.models.vision import tower
from fleetwing.sources.config import ModelConfig

DEFAULTS = qwen.DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
DEFAULTS_3 = {"rope_theta": 5e5, "max_position_embeddings": 128_000}
_AXES = ThreeAxes((16, 24, 24))
_AXES_3 = ThreeAxes((24, 20, 20), interleaved=True)
_AXES_3_5 = ThreeAxes((11, 11, 10), interleaved=True)


def qwen2_vl(config: ModelConfig, tracer: Tracer) -> Program:
    vision = config.section("vision_config")
    width = vision.count("embed_dim", 1280)
    inner = int(width * vision.number("mlp_ratio", 4))
    vit = _Tower(config, tracer.branch(), width, inner, "quick_gelu", ("fc1", "fc2"))
    return _before_qwen2(config, tracer, vit, lambda index: "all")


def qwen2_5_vl(config: ModelConfig, tracer: Tracer) -> Program:
    """Most layers attend within windows, which the processor lays out as segments."""
    vision = config.section("vision_config").with_defaults({"fullatt_block_indexes": [7, 15, 23, 31]})
    width, inner = vision.count("hidden_size", 3584), vision.count("intermediate_size", 3420)
    vit = _Tower(config, tracer.branch(), width, inner, "silu", GATED, "rms")
    full = vision.indices("fullatt_block_indexes", 1 << 16)
    return _before_qwen2(config, tracer, vit, lambda index: "all" if index in full else "segment")


def _before_qwen2(
    config: ModelConfig, tracer: Tracer, vit: "_Tower", mask: Callable[[int], MaskKind]
) -> Program:
    x = vit.embed(14, bias=False)
    for index in range(config.section("vision_config").count("depth", 32)):
        x = vit.layer(index, x, mask(index))
    x = vit.project("merger.mlp", vit.fold(vit.norm("merger.ln_q", x)), ("0", "2"))
    return qwen.qwen2(config.text(DEFAULTS), tracer, vit.host(_AXES, x))


def qwen3_vl(config: ModelConfig, tracer: Tracer) -> Program:
    vision = config.section("vision_config").with_defaults({"deepstack_visual_indexes": [8, 16, 24]})
    tapped = vision.indices("deepstack_visual_indexes", vision.count("depth", 27))
    return qwen.qwen3(config.text(DEFAULTS_3), tracer, _qwen3_host(config, tracer, _AXES_3, tapped))


def qwen3_5(config: ModelConfig, tracer: Tracer) -> Program:
    return qwen_hybrid.qwen3_5_text(config, tracer, _qwen3_5_host(config, tracer))


def qwen3_5_moe(config: ModelConfig, tracer: Tracer) -> Program:
    return qwen_hybrid.qwen3_5_moe_text(config, tracer, _qwen3_5_host(config, tracer))


def _qwen3_5_host(config: ModelConfig, tracer: Tracer) -> Host:
    vision, rope = config.section("vision_config"), rope_settings(config.text())
    if vision.indices("deepstack_visual_indexes", 1 << 16):
        vision.refuse("deepstack_visual_indexes", "this family's tower has one output")
    if not rope.flag("mrope_interleaved", True):
        rope.refuse("mrope_interleaved", "this family's three axes take turns")
    return _qwen3_host(config, tracer, _AXES_3_5, [])


def _qwen3_host(config: ModelConfig, tracer: Tracer, axes: ThreeAxes, tapped: list[int]) -> Host:
    """Each `tapped` layer of the tower has an output of its own, added after an early layer of the text."""
    vision, deep = config.section("vision_config"), []
    width, inner = vision.count("hidden_size", 1152), vision.count("intermediate_size", 4304)
    modules, branch, depth = ("linear_fc1", "linear_fc2"), tracer.branch(), vision.count("depth", 27)
    vit = _Tower(config, branch, width, inner, "gelu_pytorch_tanh", modules)
    side = math.isqrt(vision.count("num_position_embeddings", 2304))
    tower.declare_positions(branch, f"{vit.prefix}.pos_embed", side, width)
    x = vit.embed(16, bias=True)
    for index in range(depth):
        x = vit.layer(index, x, "all")
        if index in tapped:
            merger = f"deepstack_merger_list.{tapped.index(index)}"
            deep.append(vit.project(merger, vit.norm(f"{merger}.norm", vit.fold(x)), modules))
    x = vit.project("merger", vit.fold(vit.norm("merger.norm", x)), modules)
    return vit.host(axes, x, *deep)


class _Tower:
    """The parts of a tower whose attention turns by each patch's row and column. Paths follow `prefix`."""

    def __init__(
        self,
        config: ModelConfig,
        tracer: Tracer,
        width: int,
        inner: int,
        activation: str,
        mlp: tuple[str, ...],
        norm: NormKind = "layer",
    ) -> None:
        self._config, self._tracer, self._width = config, tracer, width
        self._vision = vision = config.section("vision_config")
        self.prefix = tracer.saved_as(*qwen_hybrid.TOWER_PATHS)
        heads = tower.tower_heads(vision, "num_heads", width, 16, rotary=True)
        frequencies = tower.axial_frequencies(vision, heads.size, 10_000.0)
        self._attention = tower.TowerAttention(tracer, heads, ("qkv", "proj"), frequencies)
        self._mlp = MLP(tracer, inner, read_activation(vision, activation), mlp, bias=True)
        self._norm = Normalization(tracer, 1e-6, norm)

    def embed(self, default_size: int, *, bias: bool) -> Value:
        size = tower.square_side(self._vision, "patch_size", default_size)
        frames, path = self._vision.count("temporal_patch_size", 2), f"{self.prefix}.patch_embed.proj"
        return tower.embed_patches(self._tracer, path, self._width, size, frames=frames, bias=bias)

    def layer(self, index: int, x: Value, mask: MaskKind) -> Value:
        path = f"{self.prefix}.blocks.{index}"
        x = self._attention(f"{path}.attn", self._norm(f"{path}.norm1", x), x, mask)
        return self._mlp(f"{path}.mlp", self._norm(f"{path}.norm2", x), x)

    def norm(self, path: str, x: Value) -> Value:
        return self._norm(f"{self.prefix}.{path}", x)

    def fold(self, x: Value) -> Value:
        return tower.fold(self._tracer, x, self._vision.count("spatial_merge_size", 2) ** 2)

    def project(self, path: str, x: Value, modules: tuple[str, str]) -> Value:
        """The MLP that leads from the tower to the text model."""
        width = self._config.text().count("hidden_size")
        return MLP(self._tracer, x.width, "gelu", modules, bias=True, width=width)(f"{self.prefix}.{path}", x)

    def host(self, axes: ThreeAxes, *outputs: Value) -> Host:
        prefix = self._tracer.saved_as("model.language_model", "model")
        return Host(prefix=prefix, encoder=self._tracer.graph(*outputs), axes=axes)
