"""Small random vision models that `transformers` builds and saves, and what it makes of a prompt."""

import json
from typing import NamedTuple

import torch
import transformers
from models import qwen_hybrids
from support.random_vision_models import IMAGE_TEXTS, TOKEN_IDS, VOCAB_SIZE, save_tokenizer, write_json

TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
# So low a base that every frequency turns within a small image, and a wrong axis shows.
ROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [6, 5, 5]}
LAYERS = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_LAYERS = {"depth": 3, "num_heads": 2, "patch_size": 4}
QWEN_WIDTHS = {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64}
QWEN_IDS = {
    "image_token_id": TOKEN_IDS["<|image_pad|>"],
    "video_token_id": TOKEN_IDS["<|video_pad|>"],
    "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
    "vision_end_token_id": TOKEN_IDS["<|vision_end|>"],
}
QWEN_SETTINGS = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}}


class Recipe(NamedTuple):
    name: str  # as it begins the names of its classes
    family: str
    config: dict
    settings: dict

    def but(self, *, vision=(), text=(), settings=(), **outer):
        sections = {"vision_config": dict(vision), "text_config": dict(text)}
        config = self.config | outer | {key: self.config[key] | new for key, new in sections.items()}
        return self._replace(config=config, settings=self.settings | dict(settings))


SMOLVLM = Recipe(
    "Idefics3",
    "smolvlm",
    {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": LAYERS | {"image_size": 32, "patch_size": 4},
        "scale_factor": 4,
        "image_token_id": TOKEN_IDS["<image>"],
    },
    {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
)
QWEN_2 = Recipe(
    "Qwen2VL",
    "qwen_vl",
    QWEN_IDS
    | {
        "text_config": TEXT | {"rope_parameters": ROPE},
        "vision_config": QWEN_LAYERS | {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2},
    },
    QWEN_SETTINGS,
)
QWEN_2_5 = QWEN_2._replace(
    name="Qwen2_5_VL",
    config=QWEN_2.config
    | {"vision_config": QWEN_LAYERS | QWEN_WIDTHS | {"window_size": 24, "fullatt_block_indexes": [1]}},
)
QWEN_3 = QWEN_2._replace(
    name="Qwen3VL",
    config=QWEN_IDS
    | {
        "text_config": TEXT | {"head_dim": 32, "rope_parameters": ROPE | {"mrope_section": [8, 4, 4]}},
        "vision_config": QWEN_LAYERS
        | QWEN_WIDTHS
        | {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]},
    },
)
QWEN_3_5 = QWEN_2._replace(
    name="Qwen3_5",
    config=QWEN_IDS
    | {
        "text_config": TEXT
        | qwen_hybrids.DENSE
        | {"head_dim": 64, "rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}},
        "vision_config": QWEN_LAYERS | QWEN_WIDTHS | {"num_position_embeddings": 49},
    },
)
QWEN_3_5_MOE = QWEN_3_5._replace(name="Qwen3_5Moe").but(text=qwen_hybrids.EXPERTS)
INTERNVL = Recipe(
    "InternVL",
    "internvl",
    {
        "text_config": TEXT | {"model_type": "qwen2"},
        "vision_config": LAYERS | {"image_size": 24, "patch_size": 4, "attention_bias": True},
        "image_token_id": TOKEN_IDS["<IMG_CONTEXT>"],
        "tie_word_embeddings": False,
    },
    {"size": {"height": 24, "width": 24}, "max_patches": 6, "crop_to_patches": False},
)

# An image is longer than a window, so its first tokens see its last, but not the reverse.
GEMMA_TEXT = TEXT | {
    "head_dim": 32,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
GEMMA_3 = Recipe(
    "Gemma3",
    "gemma3",
    {
        "text_config": GEMMA_TEXT | {"query_pre_attn_scalar": 32},
        "vision_config": LAYERS | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "image_token_index": TOKEN_IDS["<image_soft_token>"],
    },
    {"size": {"height": 32, "width": 32}},
)
# As the large models: their sliding layers see a whole image.
GEMMA_4 = Recipe(
    "Gemma4",
    "gemma4",
    {
        "text_config": GEMMA_TEXT
        | {
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_hidden_layers": 4,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "pad_token_id": 5,
        },
        "vision_config": LAYERS
        | {
            "num_key_value_heads": 2,
            "head_dim": 24,
            "patch_size": 4,
            "pooling_kernel_size": 3,
            "position_embedding_size": 900,
            "standardize": True,
        },
        "image_token_id": TOKEN_IDS["<|image|>"],
    },
    {"patch_size": 4, "max_soft_tokens": 70},
)
GEMMA_4_SMALL = GEMMA_4.but(
    text={
        "use_bidirectional_attention": None,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "num_kv_shared_layers": 2,
    },
    vision={"use_clipped_linears": True, "standardize": False},
)
GEMMA_4_UNIFIED = GEMMA_4._replace(
    name="Gemma4Unified",
    family="gemma4_unified",
    config=GEMMA_4.config
    | {
        "text_config": {k: v for k, v in GEMMA_4.config["text_config"].items() if "per_layer" not in k},
        "vision_config": {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70},
    },
)
_ROLES = {
    "internvl": {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    },
    "gemma3": {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    "gemma4": {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    | {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"},
}


def randomize(model):
    """The usual initial weights are so small that attention is flat, and a wrong position would not show."""
    for name, weight in model.named_parameters():
        if name.endswith("bias") or any(part in name for part in ("position_emb", "pos_embed", "cls_token")):
            weight.data.normal_(0, 0.3 if name.endswith("bias") else 1)
        elif weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
        else:
            weight.data.normal_(0, 1.2 * weight[0].numel() ** -0.5)


def build(recipe, folder, **saving):
    """Saves a whole model folder, and gives the model."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{recipe.name}Config")(**json.loads(json.dumps(recipe.config)))
    model = getattr(transformers, f"{recipe.name}ForConditionalGeneration")(config)
    randomize(model)
    if "Qwen3_5" in recipe.name:
        qwen_hybrids.randomize_hybrid(model.model.language_model)
    if "Gemma" in recipe.name:
        _suit_gemma(model, is_3=recipe.name == "Gemma3")
    if recipe.name == "Gemma4Unified":
        model.register_forward_pre_hook(_with_masks_for_generate, with_kwargs=True)
    model.save_pretrained(folder, **saving)
    save_tokenizer(folder, recipe.family)
    write_json(folder / "preprocessor_config.json", recipe.settings)
    return model.eval()


def _with_masks_for_generate(model, args, inputs):
    """Left to itself, the unified model lets its full layers look ahead too.

    Its own masks for a static cache do not, and nor do the other Gemma 4 models or llama.cpp.
    """
    kinds = inputs["mm_token_type_ids"]
    masks = model.create_masks_for_generate(
        model.config, torch.empty(*kinds.shape, 0), None, None, None, kinds
    )
    return args, inputs | {"attention_mask": masks}


def _suit_gemma(model, is_3):
    """Gemma 3 adds 1 to its RMS norms. Gemma 4 does not scale its scores, and has bounds that start open."""
    for name, weight in model.state_dict().items():
        if is_3 and weight.ndim == 1 and "vision_tower" not in name:
            weight -= 1
        elif not is_3 and name.endswith("q_norm.weight"):
            weight *= 0.2
        elif name.endswith(("std_bias", "std_scale")):
            weight.uniform_(0.5, 2)
        elif name.endswith(("_min", "_max")) and "layers.0.self_attn.o_proj" not in name:
            # As published, a layer's k_proj has the bounds of its q_proj for the input.
            weight.fill_(1.5 if "input" in name and "v_proj" not in name else torch.rand(()).item() + 1)
            weight *= -0.8 if name.endswith("_min") else 1


def oracle_processor(family, folder, tokens_per_tile=None):
    """With the Pillow back end and no video, as the others need torchvision."""
    if family == "gemma4_unified":  # It has no such back end, but is Gemma 4's with a patch for each token.
        processor = oracle_processor("gemma4", folder)
        images = processor.image_processor
        images.patch_size, images.pooling_kernel_size = images.patch_size * images.pooling_kernel_size, 1
        return processor
    names, images, options = {
        "smolvlm": ("Idefics3", "Idefics3", {"image_seq_len": tokens_per_tile}),
        "qwen_vl": ("Qwen2VL", "Qwen2VL", {}),
        "internvl": ("InternVL", "GotOcr2", {"image_seq_length": tokens_per_tile}),
        "gemma3": ("Gemma3", "Gemma3", {"image_seq_length": tokens_per_tile}),
        "gemma4": ("Gemma4", "Gemma4", {"feature_extractor": None, "video_processor": None}),
    }[family]
    extra = {f"{role}_token": token for role, token in _ROLES.get(family, {}).items()}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), extra_special_tokens=extra
    )

    class WithoutVideo(getattr(transformers, f"{names}Processor")):
        def check_argument_for_proper_class(self, name, argument):
            pass

    image_processor = getattr(transformers, f"{images}ImageProcessorPil").from_pretrained(folder)
    processor = WithoutVideo(image_processor=image_processor, tokenizer=tokenizer, **options)
    if family == "gemma3":  # Its processor takes these from each call alone.
        saved = image_processor.to_dict()
        panning = {key: value for key, value in saved.items() if "pan_and_scan" in key and value is not None}
        processor.images_kwargs = processor.images_kwargs | panning
    if family == "gemma4":
        processor.text_kwargs = {}  # It would pad.
    return processor


def prompt_for(family, images):
    """Text before, between and after the images."""
    return "Look:" + "".join(f"{IMAGE_TEXTS[family]}\nNumber {index}." for index in range(len(images)))


@torch.inference_mode()
def oracle_logprobs(oracle, inputs):
    return oracle(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()
