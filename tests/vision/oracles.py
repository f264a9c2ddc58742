"""Small random vision models that `transformers` builds and saves, and what it makes of a prompt."""

import json
from typing import NamedTuple

import torch
import transformers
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


def build(recipe, folder, **saving):
    """Saves a whole model folder, and gives the model."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{recipe.name}Config")(**json.loads(json.dumps(recipe.config)))
    model = getattr(transformers, f"{recipe.name}ForConditionalGeneration")(config)
    # The usual initial weights are so small that attention is flat, and a wrong position would not show.
    for name, weight in model.named_parameters():
        if name.endswith("bias") or any(part in name for part in ("position_emb", "pos_embed", "cls_token")):
            weight.data.normal_(0, 0.3 if name.endswith("bias") else 1)
        elif weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
        else:
            weight.data.normal_(0, 1.2 * weight[0].numel() ** -0.5)
    model.save_pretrained(folder, **saving)
    save_tokenizer(folder, recipe.family)
    write_json(folder / "preprocessor_config.json", recipe.settings)
    return model.eval()


def oracle_processor(family, folder, tokens_per_tile=None):
    """With the Pillow back end and no video, as the others need torchvision."""
    names, images, options = {
        "smolvlm": ("Idefics3", "Idefics3", {"image_seq_len": tokens_per_tile}),
        "qwen_vl": ("Qwen2VL", "Qwen2VL", {}),
        "internvl": ("InternVL", "GotOcr2", {"image_seq_length": tokens_per_tile}),
    }[family]
    roles = {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    }
    extra = {f"{role}_token": token for role, token in roles.items()} if family == "internvl" else {}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), extra_special_tokens=extra
    )

    class WithoutVideo(getattr(transformers, f"{names}Processor")):
        def check_argument_for_proper_class(self, name, argument):
            pass

    image_processor = getattr(transformers, f"{images}ImageProcessorPil").from_pretrained(folder)
    return WithoutVideo(image_processor=image_processor, tokenizer=tokenizer, **options)


def prompt_for(family, images):
    """Text before, between and after the images."""
    return "Look:" + "".join(f"{IMAGE_TEXTS[family]}\nNumber {index}." for index in range(len(images)))


@torch.inference_mode()
def oracle_logprobs(oracle, inputs):
    return oracle(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()
