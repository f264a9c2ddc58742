"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: towers that take any shape, before a Qwen with three-axis positions."""

import math
from dataclasses import replace

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import qwen
from fleetwing.models.layers.decoder import Host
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
    block = _block(vision, branch, width, inner, "quick_gelu", ("fc1", "fc2"))
    x = _patches(vision, branch, width, 14, bias=False)
    for index in range(vision.count("depth", 32)):
        x = block(f"{prefix}.blocks.{index}", x)
    x = _merged(config, branch, block.norm(x, f"{prefix}.merger.ln_q"))
    return qwen.qwen2(config.text(DEFAULTS), model, _host(model, branch.graph(x), _AXES))


def qwen2_5_vl(config: ModelConfig, model: Tracer) -> Program:
    """Most layers attend within windows, which the processor lays out as segments."""
    vision, branch, prefix = config.section("vision_config"), model.branch(), _tower_prefix(model)
    vision = vision.with_defaults({"fullatt_block_indexes": [7, 15, 23, 31]})
    width, inner = vision.count("hidden_size", 3584), vision.count("intermediate_size", 3420)
    block = _block(vision, branch, width, inner, "silu", ("gate_proj", "up_proj", "down_proj"))
    block, full = replace(block, norm_kind="rms"), vision.indices("fullatt_block_indexes", 1 << 16)
    x = _patches(vision, branch, width, 14, bias=False)
    for index in range(vision.count("depth", 32)):
        x = block(f"{prefix}.blocks.{index}", x, "all" if index in full else "segment")
    x = _merged(config, branch, block.norm(x, f"{prefix}.merger.ln_q"))
    return qwen.qwen2(config.text(DEFAULTS), model, _host(model, branch.graph(x), _AXES))


def qwen3_vl(config: ModelConfig, model: Tracer) -> Program:
    """Some layers of the tower have an output of their own, each added after an early layer of the text."""
    vision, branch, prefix = config.section("vision_config"), model.branch(), _tower_prefix(model)
    vision = vision.with_defaults({"deepstack_visual_indexes": [8, 16, 24]})
    width, inner = vision.count("hidden_size", 1152), vision.count("intermediate_size", 4304)
    block = _block(vision, branch, width, inner, "gelu_pytorch_tanh", ("linear_fc1", "linear_fc2"))
    depth, patches = vision.count("depth", 27), vision.count("spatial_merge_size", 2) ** 2
    tapped, deep = vision.indices("deepstack_visual_indexes", depth), []

    def project(x: Value, merger: str) -> Value:
        widths = x.width, config.text().count("hidden_size")
        return tower.two_layers(branch, x, f"{merger}.linear_fc1", f"{merger}.linear_fc2", widths)

    side = math.isqrt(vision.count("num_position_embeddings", 2304))
    tower.declare_positions(branch, f"{prefix}.pos_embed", side, width)
    x = _patches(vision, branch, width, 16, bias=True)
    for index in range(depth):
        x = block(f"{prefix}.blocks.{index}", x)
        if index in tapped:
            merger = f"{prefix}.deepstack_merger_list.{tapped.index(index)}"
            deep.append(project(block.norm(branch.fold(x, patches), f"{merger}.norm"), merger))
    x = project(branch.fold(block.norm(x, f"{prefix}.merger.norm"), patches), f"{prefix}.merger")
    host = _host(model, branch.graph(x, *deep), _AXES_3)
    return qwen.qwen3(config.text(DEFAULTS_3), model, host)


def _tower_prefix(model: Tracer) -> str:
    return tower.saved_as(model, "model.visual", "visual")


def _patches(vision: ModelConfig, model: Tracer, width: int, default_size: int, *, bias: bool) -> Value:
    size = tower.square_side(vision, "patch_size", default_size)
    frames = vision.count("temporal_patch_size", 2)
    layer = f"{_tower_prefix(model)}.patch_embed.proj"
    return tower.embed_patches(model, layer, width, size, frames=frames, bias=bias)


def _block(
    vision: ModelConfig, model: Tracer, width: int, inner: int, activation: str, mlp: tuple[str, ...]
) -> tower.TowerBlock:
    heads = tower.tower_heads(vision, "num_heads", width, 16, rotary=True)
    rope = vision.section("rope_parameters")
    rope.choice("rope_type", ("axial", "default"), "axial")
    theta = rope.number("rope_theta", 10_000.0)
    return tower.TowerBlock(
        model=model,
        names=tower.ModuleNames(
            ("norm1", "norm2"), ("attn.qkv",), "attn.proj", tuple(f"mlp.{n}" for n in mlp)
        ),
        heads=heads,
        inner=inner,
        activation=tower.activation_of(vision, activation),
        frequencies=tuple(theta ** (-channel / heads.size) for channel in range(0, heads.size, 4)),
    )


def _merged(config: ModelConfig, model: Tracer, x: Value) -> Value:
    x = model.fold(x, config.section("vision_config").count("spatial_merge_size", 2) ** 2)
    mlp = f"{_tower_prefix(model)}.merger.mlp"
    return tower.two_layers(model, x, f"{mlp}.0", f"{mlp}.2", (x.width, config.text().count("hidden_size")))


def _host(model: Tracer, encoder: Graph, axes: ThreeAxes) -> Host:
    prefix = tower.saved_as(model, "model.language_model", "model")
    return Host(prefix=prefix, encoder=encoder, added_layers=len(encoder.taps) - 1, axes=axes)
