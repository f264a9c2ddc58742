"""Random vision models that `transformers` builds and saves give its numbers on every back end."""

import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from backends.running import cpu_runner
from models.oracle import TOLERANCE
from safetensors.numpy import load_file, save_file
from support.pictures import turn
from support.random_vision_models import random_image, write_json
from vision.oracles import (
    GEMMA_3,
    GEMMA_4,
    GEMMA_4_SMALL,
    GEMMA_4_UNIFIED,
    INTERNVL,
    QWEN_2,
    QWEN_2_5,
    QWEN_3,
    QWEN_3_5,
    QWEN_3_5_MOE,
    SMOLVLM,
    build,
    oracle_logprobs,
    oracle_processor,
    prompt_for,
)
from vision.prompts import chat_differences, logprobs_of, prepare

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.errors import ModelError
from fleetwing.ir.ops import Attention
from fleetwing.models import load_model
from fleetwing.models.adapters import read_adapter

IMAGES = [random_image(61, 37), random_image(29, 70, seed=1)]
FAMILIES = {
    "SmolVLM": SMOLVLM,
    "Qwen2-VL": QWEN_2,
    "Qwen2.5-VL": QWEN_2_5,
    "Qwen3-VL": QWEN_3,
    "Qwen3.5": QWEN_3_5,
    "InternVL": INTERNVL,
    "Gemma 3": GEMMA_3,
    "Gemma 4": GEMMA_4,
    "Gemma 4, small": GEMMA_4_SMALL,
    "Gemma 4, unified": GEMMA_4_UNIFIED,
}
VARIANTS = FAMILIES | {
    # As in SmolVLM2-2.2B, the patches do not fill the tile.
    "SmolVLM2": SMOLVLM._replace(name="SmolVLM").but(
        vision={"image_size": 38}, scale_factor=3, settings={"max_image_size": {"longest_edge": 38}}
    ),
    "SmolVLM, smaller tiles": SMOLVLM.but(settings={"max_image_size": {"longest_edge": 16}}),
    "Gemma 3, panning, with SigLIP's head": GEMMA_3.but(
        vision={"vision_use_head": True}, settings={"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    ),
    "Gemma 4, both ways over shared keys": GEMMA_4_SMALL.but(
        text={"use_bidirectional_attention": "vision", "sliding_window": 100},
        vision={"num_key_value_heads": 1},
    ),
    "Qwen2-VL, tied": QWEN_2.but(tie_word_embeddings=True),
    "Qwen3-VL, tied, merging 3": QWEN_3.but(
        vision={"spatial_merge_size": 3}, settings={"merge_size": 3}, tie_word_embeddings=True
    ),
    "Qwen3.5, experts, tied": QWEN_3_5_MOE.but(tie_word_embeddings=True),
    "InternVL, as the largest": INTERNVL.but(
        vision={"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}
    ),
    "InternVL 3.5, tied, last norm": INTERNVL.but(
        vision={"use_mean_pooling": False, "use_mask_token": True},
        text={"model_type": "qwen3", "head_dim": 16},
        tie_word_embeddings=True,
    ),
}


class Case:
    def __init__(self, recipe, folder, **saving):
        self.folder, self.oracle = folder, build(recipe, folder, **saving)
        self.model, self.text = load_model(folder), prompt_for(recipe.family, IMAGES)
        self.ids, self.media = prepare(self.model, self.text, IMAGES)
        processor = oracle_processor(recipe.family, folder, self.media[0].length)
        self.inputs = processor(text=[self.text], images=IMAGES, return_tensors="pt")
        assert self.ids == self.inputs["input_ids"][0].tolist()
        self.expected = oracle_logprobs(self.oracle, self.inputs)

    def error(self, runner, media=None, **options):
        return np.abs(logprobs_of(runner, self.ids, media or self.media, **options) - self.expected).max()

    def error_after_reloading(self):
        model = load_model(self.folder)
        return self.error(ReferenceRunner(model), prepare(model, self.text, IMAGES)[1])


@pytest.mark.interpreted({"name": "Qwen3-VL"}, {"name": "Gemma 3"})
@pytest.mark.parametrize("name", VARIANTS)
def test_log_probabilities(name, tmp_path, target):
    case = Case(VARIANTS[name], tmp_path)
    assert case.error(ReferenceRunner(case.model)) < TOLERANCE
    assert case.error(target.open(case.model, threads=1)) < TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_with_an_image_in_each_turn(name, tmp_path):
    recipe = FAMILIES[name]
    chat = [
        turn(IMAGES[0], "Look."),
        {"role": "assistant", "content": "Yes?"},
        turn("And", IMAGES[1], "now?"),
    ]
    output, differences = chat_differences(tmp_path, recipe.family, build(recipe, tmp_path), chat, IMAGES, 12)
    assert len(output.token_ids) == 12
    assert max(differences) < TOLERANCE


def with_inputs(case, change):
    return [replace(piece, load=lambda piece=piece: change(piece.load())) for piece in case.media]


def test_the_weights_are_large_enough_to_show_a_fault(tmp_path):
    case = Case(QWEN_2_5, tmp_path)
    faults = {
        "no windows": with_inputs(case, lambda rows: replace(rows, segments=[0, rows.rows])),
        "left in window order": with_inputs(case, lambda rows: replace(rows, order=None)),
        "rows for columns": with_inputs(
            case, lambda rows: replace(rows, positions=rows.positions[:, [0, 2, 1]])
        ),
        "one axis in the text": [replace(piece, grid=None) for piece in case.media],
        "grid on its side": [replace(piece, grid=piece.grid[::-1]) for piece in case.media],
    }
    errors = {name: case.error(ReferenceRunner(case.model), media) for name, media in faults.items()}
    program = case.model.program
    body = [replace(op, axes=op.axes[::-1]) if isinstance(op, Attention) else op for op in program.body]
    turned = replace(case.model, program=replace(program, body=tuple(body)))
    errors["axes reversed"] = case.error(ReferenceRunner(turned))
    assert min(errors.values()) > 10 * TOLERANCE, errors


def rename_tensors(folder, renames):
    tensors = load_file(folder / "model.safetensors")
    for old, new in renames.items():
        assert any(name.startswith(old) for name in tensors)
        tensors = {new + n.removeprefix(old) if n.startswith(old) else n: t for n, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    write_json(folder / "config.json", config)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "Gemma" not in name])
def test_the_spellings_of_each_version(name, tmp_path):
    case = Case(FAMILIES[name], tmp_path, save_original_format=False)
    assert case.error(ReferenceRunner(case.model)) < TOLERANCE

    def as_published(config):
        text = config["text_config"]
        rope = text.pop("rope_parameters")
        text["rope_theta"] = rope.pop("rope_theta")
        config["vision_config"].pop("rope_parameters", None)
        if name.startswith("Qwen3"):
            text["rope_scaling"] = rope | {"mrope_interleaved": True}
        elif "Qwen" in name:
            text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
            del text["model_type"], text["layer_types"], config["vision_config"]["hidden_act"]
            config.update(config.pop("text_config"))

    edit_config(tmp_path, as_published)
    if name == "InternVL":
        moved = {f"model.{part}": part for part in ("vision_tower", "multi_modal_projector")}
        text = {"model.language_model": "language_model.model", "lm_head": "language_model.lm_head"}
        rename_tensors(tmp_path, moved | text)
    elif name.startswith("Qwen2"):
        rename_tensors(tmp_path, {"model.visual": "visual", "model.language_model": "model"})
    assert case.error_after_reloading() < TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_adapters_on_the_tower_and_the_text(name, tmp_path):
    """PEFT names layers by today's modules, while the weights are saved under their older names."""
    case = Case(FAMILIES[name], tmp_path / "model")
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(case.oracle, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    case.expected = oracle_logprobs(adapted, case.inputs)
    adapter = read_adapter(tmp_path / "adapter", case.model)
    assert sum("vis" in layer for layer in adapter.layers) >= (2 if "unified" in name else 12)
    for runner in (ReferenceRunner(case.model), cpu_runner(case.model, threads=1)):
        assert case.error(runner, adapter=runner.load_adapter(adapter)) < TOLERANCE
    assert case.error(runner) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "section", "change", "message"),
    [
        (INTERNVL, None, {"model_type": "internvl_chat"}, "OpenGVLab/InternVL3-1B-hf"),
        (INTERNVL, None, {"vision_feature_layer": -2}, "vision_feature_layer = -2"),
        (INTERNVL, None, {"downsample_ratio": 0.25}, "downsample_ratio = 0.25"),
        (INTERNVL, "vision_config", {"image_size": [24, 48]}, "vision_config.image_size"),
        (INTERNVL, "text_config", {"model_type": "internlm2"}, "text_config.model_type"),
        (SMOLVLM, "vision_config", {"hidden_act": "mish"}, "vision_config.hidden_act"),
        (SMOLVLM, "vision_config", {"num_hidden_layers": 1}, "encoder.layers.1.* no place for"),
        (QWEN_3, "vision_config", {"num_heads": 16}, "vision_config.num_heads"),
        (QWEN_3, "vision_config", {"patch_size": 8}, "patch_embed.proj.weight has shape"),
    ],
)
def test_what_cannot_run_is_refused_by_name(recipe, section, change, message, tmp_path):
    build(recipe, tmp_path)
    edit_config(tmp_path, lambda config: (config[section] if section else config).update(change))
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path)
