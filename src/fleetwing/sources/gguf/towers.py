"""Vision towers, which GGUF keeps in an `mmproj` file beside the text model's.

For each kind of projector, this gives the vision model's config, image settings and tensors as they were in
`transformers`. Settings that the converter drops are those of the family's published models.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import StoredTensor, TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf.configs import MOST_LAYERS, Json, Tensors
from fleetwing.sources.gguf.header import GGUFHeader
from fleetwing.sources.gguf.modules import in_layers, renamed
from fleetwing.sources.gguf.tensors import computed, read_tensors, stacked

_MOST_QWEN_TOKENS = 4096  # of an image, as in llama.cpp
_MOST_WIDTH = 1 << 16


class Projector(NamedTuple):
    """How the converter stored one family's tower."""

    architectures: Collection[str]  # of the text models that it can lead into,
    marker: str  # and a token that only those have
    describe: Callable[[ModelConfig, Tensors], tuple[Json, Json]]  # the config, and the image settings
    modules: Mapping[str, str]
    text_prefix: str  # what takes the place of "model" in the names of the text model's tensors
    restore: Callable[[Tensors], Tensors] = dict  # undoes any changes that only this kind's tensors had
    placeholder: str | None = None  # the token that an image's own replace, if the config must name it


def projectors_for(architecture: str, tokens: Collection[str]) -> list[str]:
    """The kinds of tower that a text model with these added tokens could have."""
    return [name for name, p in PROJECTORS.items() if architecture in p.architectures and p.marker in tokens]


def projector_name(header: GGUFHeader) -> object:
    return header.metadata.get("clip.projector_type") or header.metadata.get("clip.vision.projector_type")


class Tower:
    """The tower in one file, whose kind is one of `PROJECTORS`."""

    def __init__(self, header: GGUFHeader) -> None:
        self.header = header
        self.projector = PROJECTORS[str(projector_name(header))]
        meta = header.settings("clip.vision.")
        for key, most in ("embedding_length", _MOST_WIDTH), ("block_count", MOST_LAYERS):
            if meta.count(key) > most:
                meta.refuse(key, f"the limit is {most}")
        self._tensors = _with_feed_forward_in_order(read_tensors([header]), meta.count("embedding_length"))
        self.config, settings = self.projector.describe(meta, self._tensors)
        colours = {key: meta.as_dict().get(key) for key in ("image_mean", "image_std")}
        self.image_settings = ModelConfig(settings | colours, file=str(header.path))

    def tensors(self) -> dict[str, TensorInfo]:
        tensors = dict(self.projector.restore(self._tensors))
        if "v.blk.N.attn_qkv" in self.projector.modules:
            _join_attention(tensors)
        if "v.patch_embd.weight.1" in tensors and "v.patch_embd.weight" in tensors:
            frames = [tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")]
            stacked("v.patch_embd.weight", frames)  # checks their shapes
            shape = (*frames[0].shape[:2], 2, *frames[0].shape[2:])
            tensors["v.patch_embd.weight"] = computed(frames, shape, lambda *both: np.stack(both, axis=2))
        if "v.class_embd" in tensors:  # The converter may drop their leading axes of 1.
            for name in tensors.keys() & {"v.class_embd", "v.position_embd.weight"}:
                *_, rows, width = (1, *tensors[name].shape)
                if math.prod(tensors[name].shape) == rows * width:
                    tensors[name] = computed([tensors[name]], (1, rows, width), lambda stored: stored)
        modules = dict(self.projector.modules)
        for place, layer in enumerate(self.config["vision_config"].get("deepstack_visual_indexes", ())):
            merger = f"visual.deepstack_merger_list.{place}"
            modules |= {f"v.deepstack.{layer}.{own}": f"{merger}.{name}" for own, name in _DEEPSTACK.items()}
        return {renamed(name, modules): tensor for name, tensor in tensors.items()}


def _with_feed_forward_in_order(tensors: dict[str, TensorInfo], width: int) -> dict[str, TensorInfo]:
    """Older converters swapped the names of the two projections. Their shapes tell."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    if not down or down.shape[0] == width:
        return tensors
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {
        ".".join(swap.get(part, part) for part in name.split(".")): each for name, each in tensors.items()
    }


def _join_attention(tensors: dict[str, TensorInfo]) -> None:
    for query in [name for name in tensors if ".attn_q." in name]:
        names = [query.replace(".attn_q.", f".attn_{part}.") for part in ("q", "k", "v", "qkv")]
        if all(name in tensors for name in names[:3]):
            tensors[names[3]] = stacked(names[3], [tensors.pop(name) for name in names[:3]])


def _shape(meta: ModelConfig, tensors: Tensors, name: str) -> tuple[int, ...]:
    if name not in tensors:
        raise ModelError(f"Tensor {name} is missing from {meta.file}")
    return tensors[name].shape


def _vit(meta: ModelConfig, tensors: Tensors) -> Json:
    return {
        "hidden_size": meta.count("embedding_length"),
        # The file's own feed_forward_length is wrong for Qwen2-VL.
        "intermediate_size": _shape(meta, tensors, "v.blk.0.ffn_up.weight")[0],
        "num_hidden_layers": meta.count("block_count"),
        "num_attention_heads": meta.count("attention.head_count"),
        "image_size": meta.count("image_size"),
        "patch_size": meta.count("patch_size"),
    }


def _smolvlm(meta: ModelConfig, tensors: Tensors) -> tuple[Json, Json]:
    # The file's epsilon is the converter's default where the model stated none, and SigLIP's is this one.
    vision, tile = _vit(meta, tensors) | {"layer_norm_eps": 1e-6}, meta.count("image_size")
    config = {"model_type": "idefics3", "scale_factor": meta.count("projector.scale_factor")}
    longest = meta.count("preproc_image_size", 4 * tile)
    settings = {"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": longest}}
    return config | {"vision_config": vision}, settings


def _internvl(meta: ModelConfig, tensors: Tensors) -> tuple[Json, Json]:
    vision = _vit(meta, tensors) | {
        "layer_norm_eps": meta.number("attention.layer_norm_epsilon"),
        "norm_type": "layer_norm" if "v.blk.0.ln1.bias" in tensors else "rms_norm",
        "attention_bias": "v.blk.0.attn_q.bias" in tensors,
        "use_qk_norm": "v.blk.0.attn_q_norm.weight" in tensors,
    }
    config = {"model_type": "internvl", "downsample_ratio": 1 / meta.count("projector.scale_factor")}
    settings = {
        "size": dict.fromkeys(("width", "height"), vision["image_size"]),
        "min_patches": meta.count("preproc_min_tiles", 1),
        "max_patches": meta.count("preproc_max_tiles", 12),
    }
    return config | {"vision_config": vision}, settings


def _gemma3(meta: ModelConfig, tensors: Tensors) -> tuple[Json, Json]:
    vision = _vit(meta, tensors) | {"layer_norm_eps": meta.number("attention.layer_norm_epsilon")}
    side = vision["image_size"] // vision["patch_size"] // meta.count("projector.scale_factor", 4)
    config = {"model_type": "gemma3", "mm_tokens_per_image": side**2, "vision_config": vision}
    return config, {"size": dict.fromkeys(("width", "height"), vision["image_size"])}


def _restore_gemma3(tensors: Tensors) -> Tensors:
    if not (norm := tensors.get(name := "mm.soft_emb_norm.weight")):
        return tensors
    return {**tensors, name: computed([norm], norm.shape, lambda stored: stored - 1)}


def _gemma4(meta: ModelConfig, tensors: Tensors) -> tuple[Json, Json]:
    head_size = _shape(meta, tensors, "v.blk.0.attn_q_norm.weight")[0]
    vision = _vit(meta, tensors) | {
        "head_dim": head_size,
        "num_key_value_heads": _shape(meta, tensors, "v.blk.0.attn_k.weight")[0] // head_size,
        "rms_norm_eps": meta.number("attention.layer_norm_epsilon"),
        "pooling_kernel_size": meta.count("projector.scale_factor", 3),
        "position_embedding_size": (1, *_shape(meta, tensors, "v.position_embd.weight"))[-2],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
        "standardize": "v.std_scale" in tensors,
    }
    return {"model_type": "gemma4", "vision_config": vision}, {"do_normalize": True}


def _restore_gemma4(tensors: Tensors) -> Tensors:
    """The converter makes the patch embedding a convolution, and each bound a vector. Audio is left out."""
    restored = {name: tensor for name, tensor in tensors.items() if not name.startswith(("a.", "mm.a."))}
    for name, tensor in restored.items():
        if name.endswith(("_min", "_max")) and isinstance(tensor, StoredTensor) and tensor.shape == (1,):
            restored[name] = tensor._replace(shape=())
        elif name == "v.patch_embd.weight" and len(tensor.shape) == 4:
            shape = tensor.shape[0], math.prod(tensor.shape[1:])
            restored[name] = computed([tensor], shape, lambda kernel: np.moveaxis(kernel, 1, -1))
    return restored


def _qwen(model_type: str, least_tokens: int) -> Callable[[ModelConfig, Tensors], tuple[Json, Json]]:
    def describe(meta: ModelConfig, tensors: Tensors) -> tuple[Json, Json]:
        vit, merge = _vit(meta, tensors), meta.count("spatial_merge_size", 2)
        width, depth = vit["hidden_size"], min(vit["num_hidden_layers"], len(tensors))
        period = meta.count("n_wa_pattern", 1)
        vision = vit | {
            "embed_dim": width,
            "mlp_ratio": (vit["intermediate_size"] + 0.5) / width,  # The family rounds the product down.
            "depth": depth,
            "num_heads": vit["num_attention_heads"],
            "spatial_merge_size": merge,
            "window_size": meta.count("window_size", 112),
            "fullatt_block_indexes": list(range(period - 1, depth, period)),
            "num_position_embeddings": (vit["image_size"] // vit["patch_size"]) ** 2,
            "deepstack_visual_indexes": [i for i in range(depth) if f"v.deepstack.{i}.fc1.weight" in tensors],
        }
        area = (vit["patch_size"] * merge) ** 2
        settings = {
            "min_pixels": meta.count("image_min_pixels", least_tokens * area),
            "max_pixels": meta.count("image_max_pixels", _MOST_QWEN_TOKENS * area),
        }
        return {"model_type": model_type, "vision_config": vision}, settings

    return describe


def _siglip_modules(tower: str) -> dict[str, str]:
    layer = {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}
    layer |= {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    return {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    } | in_layers("v.blk", f"{tower}.encoder.layers", layer)


def _gemma4_layer() -> dict[str, str]:
    """A projection's bounds lie in its module, and its weights in one within that."""
    projections = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
    projections |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    return {
        **projections,
        **{f"{own}.weight": f"{module}.linear.weight" for own, module in projections.items()},
        **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }


_TOWER, _TEXT = "model.vision_tower", "model.language_model"
_SMOLVLM = _siglip_modules("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"}
_GEMMA3 = _siglip_modules(_TOWER) | {
    "mm.soft_emb_norm": "model.multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "model.multi_modal_projector.mm_input_projection_weight",
}
_GEMMA4 = {
    "v.patch_embd": f"{_TOWER}.patch_embedder.input_proj",
    "v.position_embd.weight": f"{_TOWER}.patch_embedder.position_embedding_table",
    **{f"v.std_{name}": f"{_TOWER}.std_{name}" for name in ("scale", "bias")},
    "mm.input_projection": "model.embed_vision.embedding_projection",
} | in_layers("v.blk", f"{_TOWER}.encoder.layers", _gemma4_layer())
_INTERNVL = {
    "v.class_embd": f"{_TOWER}.embeddings.cls_token",
    "v.patch_embd": f"{_TOWER}.embeddings.patch_embeddings.projection",
    "v.position_embd.weight": f"{_TOWER}.embeddings.position_embeddings",
    "mm.model.mlp.0": "model.multi_modal_projector.layer_norm",
    "mm.model.mlp.1": "model.multi_modal_projector.linear_1",
    "mm.model.mlp.3": "model.multi_modal_projector.linear_2",
} | in_layers(
    "v.blk",
    f"{_TOWER}.encoder.layer",
    {f"attn_{name}": f"attention.{name}_proj" for name in "qkv"}
    | {f"attn_{name}_norm": f"attention.{name}_norm" for name in "qk"}
    | {"attn_out": "attention.projection_layer", "ls1.weight": "lambda_1", "ls2.weight": "lambda_2"}
    | {"ln1": "layernorm_before", "ln2": "layernorm_after", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
)
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}


def _qwen_modules(merger: tuple[str, str, str], **feed_forward: str) -> dict[str, str]:
    layer = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
    layer |= {f"ffn_{own}": f"mlp.{name}" for own, name in feed_forward.items()}
    ends = {"v.patch_embd": "visual.patch_embed.proj", "v.position_embd": "visual.pos_embed"}
    ends |= {
        own: f"visual.merger.{name}" for own, name in zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True)
    }
    return ends | in_layers("v.blk", "visual.blocks", layer)


_MERGER = ("ln_q", "mlp.0", "mlp.2")
_QWEN2_VL = _qwen_modules(_MERGER, up="fc1", down="fc2")
_QWEN2_5_VL = _qwen_modules(_MERGER, gate="gate_proj", up="up_proj", down="down_proj")
_QWEN3_VL = _qwen_modules(("norm", "linear_fc1", "linear_fc2"), up="linear_fc1", down="linear_fc2")
_PAD = "<|image_pad|>"

# By `clip.projector_type`.
PROJECTORS = {
    "idefics3": Projector(["llama"], "<fake_token_around_image>", _smolvlm, _SMOLVLM, "model.text_model"),
    "internvl": Projector(["qwen2", "qwen3", "llama"], "<IMG_CONTEXT>", _internvl, _INTERNVL, _TEXT),
    "gemma3": Projector(
        ["gemma3"], "<start_of_image>", _gemma3, _GEMMA3, _TEXT, _restore_gemma3, "<image_soft_token>"
    ),
    "gemma4v": Projector(["gemma4"], "<|image|>", _gemma4, _GEMMA4, _TEXT, _restore_gemma4, "<|image|>"),
    "qwen2vl_merger": Projector(["qwen2vl"], _PAD, _qwen("qwen2_vl", 4), _QWEN2_VL, "model"),
    "qwen2.5vl_merger": Projector(["qwen2vl"], _PAD, _qwen("qwen2_5_vl", 4), _QWEN2_5_VL, "model"),
    "qwen3vl_merger": Projector(
        ["qwen3vl", "qwen35", "qwen35moe"], _PAD, _qwen("qwen3_vl", 64), _QWEN3_VL, "model"
    ),
}
