"""A small random Phi-4-multimodal from `transformers`, in each layout that users have, and its processor."""

import copy
import functools
import importlib
import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support.random_vision_models import (
    PHI_4_IMAGES,
    PHI_4_TEMPLATE,
    TOKEN_IDS,
    save_tokenizer,
    write_json,
)
from support.random_vision_models import PHI_4_MARKER as MARKER
from transformers.image_utils import SizeDict
from vision.oracles import LAYERS, TEXT, oracle_logprobs, randomize

CROP, PATCH, MOST_CROPS = 32, 4, 6
ROPE = {
    "rope_type": "longrope",
    "rope_theta": 30.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 12,
    "long_factor": [2.0] * 12,
}
LORA = {"r": 4, "lora_alpha": 2}
_ADAPTED = r"model\.layers\.\d+\.(self_attn\.(qkv|o)_proj|mlp\.(gate_up|down)_proj)"
_AUDIO = {"hidden_size": 8, "intermediate_size": 8, "num_blocks": 1, "num_attention_heads": 2}
_AUDIO |= dict.fromkeys(("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 8)
# The reverse of what `transformers`' conversion script does.
_PUBLISHED_NAMES = {
    "img_projection_up": "img_projection.0",
    "img_projection_down": "img_projection.2",
    "global_img_feature_extensor": "glb_GN",
    "sub_img_feature_extensor": "sub_GN",
}


def build(crop=CROP, patch=PATCH, **vision):
    """The model with no adapter. Under SDPA, `transformers` makes the tower causal if nothing is padded."""
    torch.manual_seed(0)
    own = {"image_size": crop, "crop_size": crop, "patch_size": patch, "image_token_id": TOKEN_IDS[MARKER]}
    config = transformers.Phi4MultimodalConfig(
        **TEXT,
        rope_parameters=dict(ROPE),
        tie_word_embeddings=True,
        vision_config=LAYERS | {"num_hidden_layers": 3} | own | vision,
        audio_config=_AUDIO,
        attn_implementation="eager",
    )
    model = transformers.Phi4MultimodalForCausalLM(config)
    randomize(model)
    return model.eval()


def adapted(model, seed=0, targets=_ADAPTED):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**LORA, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


def save_converted(folder, model, with_lora):
    """As `transformers` holds it, with a PEFT folder and a template that takes parts."""
    model.save_pretrained(folder)
    with_lora.save_pretrained(folder / "vision-lora")
    save_tokenizer(folder, "gemma4")  # It has the same marker.
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "image_token": "<|image|>"})
    vision = model.config.vision_config
    size = dict.fromkeys(("height", "width"), vision.image_size)
    settings = {"size": size, "patch_size": vision.patch_size, "dynamic_hd": MOST_CROPS, "resample": 3}
    write_json(folder / "processor_config.json", {"image_processor": settings})
    return folder


def save_published(folder, model):
    """As Microsoft's code saves it: with its adapters if `model` is PEFT's, or else as merged."""
    tensors = {}
    for name, values in model.state_dict().items():
        name = re.sub("|".join(_PUBLISHED_NAMES), lambda found: _PUBLISHED_NAMES[found[0]], name)
        name = name.removeprefix("base_model.model.")
        tensors[name.replace(".default.", ".vision.")] = values.clone()
        if ".default." in name:
            tensors[name.replace(".default.", ".speech.")] = values + 1
    del tensors["lm_head.weight"]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads(model.config.to_json_string(use_diff=False))
    rope = config.pop("rope_parameters")
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    config |= {
        "model_type": "phi4mm",
        "architectures": ["Phi4MMForCausalLM"],
        "rope_scaling": {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")},
        "sliding_window": 262144,
        "embd_layer": {
            "image_embd_layer": PHI_4_IMAGES | {"crop_size": config["vision_config"]["crop_size"]}
        },
        "img_processor": None,
        "vision_lora": LORA,
        "speech_lora": LORA,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", {"dynamic_hd": MOST_CROPS})
    save_tokenizer(folder, "phi4")
    write_json(folder / "chat_template.json", {"chat_template": PHI_4_TEMPLATE})
    return folder


def _resize(image, size):
    resized = Image.fromarray(image.permute(1, 2, 0).numpy()).resize(size[::-1], Image.Resampling.BILINEAR)
    return as_tensor(resized)


def _pad(image, edges, fill):
    left, top, right, bottom = edges
    return torch.nn.functional.pad(image, (left, right, top, bottom), value=fill[0])


def as_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@functools.cache
def image_processor():
    """That of `transformers`. It needs torchvision, whose calls become those that Microsoft's ends in."""
    importlib.import_module("transformers.image_processing_backends")
    with pytest.MonkeyPatch.context() as patch:
        calls = SimpleNamespace(functional=SimpleNamespace(resize=_resize, pad=_pad))
        patch.setitem(sys.modules, "torchvision.transforms.v2", calls)
        module = importlib.import_module(
            "transformers.models.phi4_multimodal.image_processing_phi4_multimodal"
        )

    class WithoutTorchvision(module.Phi4MultimodalImageProcessor):
        def __init__(self):
            pass

        def rescale_and_normalize(self, image, *settings):
            return (image / 255 - 0.5) / 0.5

        def resize(self, image, size, resample, antialias):
            shape = size.height, size.width
            return torch.nn.functional.interpolate(image[None], shape, mode="bicubic", antialias=antialias)[0]

    return WithoutTorchvision()


def processed(images, crop=CROP, patch=PATCH, most_crops=MOST_CROPS):
    """The oracle's inputs for some images, and how many tokens each takes."""
    unused = (
        "do_resize",
        "resample",
        "do_rescale",
        "rescale_factor",
        "do_normalize",
        "image_mean",
        "image_std",
    )
    inputs = image_processor()._preprocess(
        [*map(as_tensor, images)],
        size=SizeDict(height=crop, width=crop),
        patch_size=patch,
        dynamic_hd=most_crops,
        return_tensors="pt",
        **dict.fromkeys(unused),
    )
    side = crop // patch // 2  # It counts the global view as if that were always 16.
    return dict(inputs), (inputs.pop("num_img_tokens") - 16 * 17 + side * (side + 1)).tolist()


def expected_logprobs(oracle, ids, images=(), **geometry):
    """`ids` may have either layout's marker."""
    inputs = processed(images, **geometry)[0] if images else {}
    inputs.pop("num_img_tokens", None)
    ids = [TOKEN_IDS[MARKER] if id == TOKEN_IDS["<|image|>"] else id for id in ids]
    return oracle_logprobs(oracle, inputs | {"input_ids": torch.tensor([ids])})
