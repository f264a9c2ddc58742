"""Every family comes back from llama.cpp's converter with the numbers of `transformers`."""

import shutil

import numpy as np
import pytest
import torch
from backends.running import cpu_runner, logits_of
from gguf_files.making import name_the_tokenizer, rewrite, save_gemma4_tokenizer
from huggingface_hub import hf_hub_download
from models import test_t5
from models.checkpoints import differences, edit_config, save_decoder, save_t5
from models.oracle import TOLERANCE, load_oracle, oracle_logprobs
from support.pictures import turn
from support.random_adapters import save_peft_adapter
from support.random_vision_models import SPECIAL_TOKENS, VOCAB_SIZE, random_image, save_tokenizer
from vision import oracles
from vision.prompts import logprobs_of, prepare
from vision.test_families import rename_tensors

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.models import load_model

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40, "num_hidden_layers": 7}
GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
TEXT = {
    "Llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "Llama 3": ("llama", {"rope_parameters": LLAMA_3}),
    "Mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "Qwen2 with YaRN": ("qwen2", {"rope_parameters": YARN}),
    "Qwen2 with YaRN's own factor": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.0}}),
    "Qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "Gemma 3": ("gemma3_text", GEMMA),
}


def save_text_model(folder, name, dtype=torch.float16, **changes):
    model_type, settings = TEXT[name]
    oracle = save_decoder(folder, model_type, dtype, vocab_size=VOCAB_SIZE, **settings, **changes)
    save_tokenizer(folder, "qwen_vl")
    name_the_tokenizer(folder)
    return oracle


@pytest.mark.parametrize("name", TEXT)
def test_a_text_family(tmp_path, convert, name):
    oracle = save_text_model(tmp_path, name)
    file = convert(tmp_path, tmp_path / "model.gguf")
    rows = load_model(file).vocab_size  # The converter cuts Gemma's table to its tokenizer.
    assert max(differences(file, oracle if rows == VOCAB_SIZE else _with_rows(oracle, rows))) < TOLERANCE


def _with_rows(oracle, rows):
    oracle.resize_token_embeddings(rows)
    return oracle


@pytest.mark.parametrize(("type", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bits_run_as_stored(tmp_path, convert, type, dtype):
    oracle = save_text_model(tmp_path, "Llama 3", dtype)
    file = convert(tmp_path, tmp_path / "model.gguf", type=type)
    runner = cpu_runner(load_model(file), quantization="auto")
    assert {slot.format.name for slot in runner.layout.matrices.values()} == {type}
    assert max(differences(file, oracle)) < TOLERANCE


@pytest.mark.parametrize("name", ["Llama 3", "Qwen3"])
def test_an_adapter_in_either_format_fits_a_model_in_either(tmp_path, convert, name):
    base, peft = tmp_path / "base", tmp_path / "peft"
    save_text_model(base, name)
    oracle = save_peft_adapter(base, peft)
    file, adapter = (
        convert(base, tmp_path / "model.gguf"),
        convert.adapter(peft, base, tmp_path / "lora.gguf"),
    )
    for model, lora in [(file, adapter), (file, peft), (base, adapter)]:
        assert max(differences(model, oracle, lora)) < TOLERANCE
    assert min(differences(file, oracle)) > 10 * TOLERANCE


@pytest.mark.parametrize("settings", [{}, test_t5.FLAN | {"num_decoder_layers": 1}], ids=["original", "v1.1"])
def test_an_encoder_decoder(tmp_path, convert, settings):
    oracle = save_t5(tmp_path, vocab_size=32128, **settings)
    shutil.copyfile(hf_hub_download("google/flan-t5-small", "spiece.model"), tmp_path / "spiece.model")
    file = convert(tmp_path, tmp_path / "model.gguf", type="f32")
    assert max(test_t5.differences(file, oracle)) < TOLERANCE


@pytest.fixture(scope="module")
def smol_file(tmp_path_factory, convert, smol_folder):
    return convert(smol_folder, tmp_path_factory.mktemp("smol") / "smol.gguf")


def test_a_real_model_has_its_folders_prompts_and_numbers(smol_file, smol_folder):
    chat = [
        {"role": "user", "content": "Is 1234 + 56 more than 1,200?  Ünïcode 你好 <|im_end|> is text here."},
        {"role": "assistant", "content": "Yes.\n\n"},
        {"role": "user", "content": " Why?"},
    ]
    params = SamplingParams(max_tokens=12, prompt_logprobs=0)
    results = []
    for model in smol_file, smol_folder:
        with LLM(model, quantization="none", speculation="off") as llm:
            results += llm.chat([chat], params)
    ours, folders = results
    assert ours.prompt_token_ids == folders.prompt_token_ids
    assert ours.outputs[0].text == folders.outputs[0].text
    ids = ours.prompt_token_ids
    expected = oracle_logprobs(load_oracle(smol_folder), ids)[np.arange(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(ours.prompt_logprobs[1:], expected, atol=TOLERANCE)


IMAGES = [random_image(161, 37), random_image(69, 70, seed=1)]
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}


def qwen(recipe, least_tokens, **vision):
    """With the published settings where the converter keeps none."""
    size = {"shortest_edge": least_tokens * 64, "longest_edge": 4096 * 64}
    return recipe.but(vision=vision, settings=COLOURS | {"size": size})


INTERNVL = oracles.INTERNVL.but(
    vision={"architectures": ["InternVisionModel"], "num_hidden_layers": 4},
    text={"architectures": ["Qwen2ForCausalLM"]},
    settings=COLOURS | {"max_patches": 12},
)
# In llama.cpp every sixth layer of Gemma 3 sees the whole context, and Gemma 4 pads with token 0.
GEMMA_3 = oracles.GEMMA_3.but(
    text={"layer_types": None, "num_hidden_layers": 6, "vocab_size": 256 + len(SPECIAL_TOKENS)},
    settings=COLOURS | {"image_seq_length": 16},
)
AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
GEMMA_4_MARKS = ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>", "<|video|>"]


def gemma_4(recipe):
    settings = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "max_soft_tokens": 280}
    return recipe.but(text={"pad_token_id": 0, "global_head_dim": 64}, settings=settings, image_token_id=263)


VISION = {
    "Gemma 3": GEMMA_3,
    "Gemma 4": gemma_4(oracles.GEMMA_4),
    "Gemma 4, small": gemma_4(oracles.GEMMA_4_SMALL).but(audio_config=AUDIO),
    "SmolVLM": oracles.SMOLVLM.but(text={"architectures": ["VLlama3ForCausalLM"]}, settings=COLOURS),
    "Qwen2-VL": qwen(oracles.QWEN_2, 4),
    "Qwen2.5-VL": qwen(oracles.QWEN_2_5, 4, window_size=112),
    "Qwen3-VL": qwen(oracles.QWEN_3, 64),
    "Qwen3.5": qwen(oracles.QWEN_3_5, 64),
    "Qwen3.5, experts": qwen(oracles.QWEN_3_5_MOE, 64),
    "InternVL": INTERNVL,
    "InternVL, as the largest": INTERNVL.but(
        vision={"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}
    ),
}


def save_vision_model(root, convert, name):
    """Its folder's oracle, and its two files."""
    folder = root / "folder"
    oracle = oracles.build(VISION[name], folder, save_original_format="Intern" not in name)
    if name == "Gemma 3":  # The converter knows only the published names.
        rename_tensors(folder, {"vision_tower": "vision_tower.vision_model"})
    if "Gemma 4" in name:
        save_gemma4_tokenizer(folder, VOCAB_SIZE, GEMMA_4_MARKS)
    name_the_tokenizer(folder)
    edit_config(folder, rms_norm_eps=1e-6)
    file = convert(folder, root / "files/seer-f32.gguf", *["--no-mtp"] * ("Qwen3.5" in name), type="f32")
    return oracle, file, convert(folder, root / "files/mmproj-seer-f32.gguf", "--mmproj", type="f32")


@pytest.mark.parametrize("name", VISION)
def test_a_vision_family(tmp_path, convert, name):
    oracle, file, _ = save_vision_model(tmp_path, convert, name)
    model, family = load_model(file), VISION[name].family
    text = oracles.prompt_for(family, IMAGES)
    ids, media = prepare(model, text, IMAGES)
    processor = oracles.oracle_processor(family, tmp_path / "folder", media[0].length)
    inputs = processor(text=[text], images=IMAGES, return_tensors="pt")
    assert ids == inputs["input_ids"][0].tolist()
    found = logprobs_of(cpu_runner(model), ids, media)
    assert np.abs(found - oracles.oracle_logprobs(oracle, inputs)).max() < TOLERANCE


def answer(model, *parts):
    with LLM(model, quantization="none", threads=1) as llm:
        [result] = llm.chat([[turn(*parts)]], SamplingParams(max_tokens=4, logprobs=0))
    assert result.error is None
    return result.prompt_token_ids, result.outputs[0].logprobs


def test_which_tower_a_model_takes(tmp_path, convert, caplog):
    _, file, tower = save_vision_model(tmp_path, convert, "Qwen2-VL")
    expected, with_tower = answer(file, IMAGES[0], "Look."), load_model(file).source.digest()
    original = tower.rename(tmp_path / "tower")

    def beside(name, **options):
        return rewrite(original, file.with_name(name), **options)

    beside("mmproj-other-f16.gguf", metadata={"general.name": "Other"}, tensors=lambda name, v: (name, v / 2))
    beside("mmproj-seer-f16.gguf", metadata={"clip.vision.projection_dim": 128})
    file.with_name("mmproj-unfinished-f16.gguf").write_bytes(original.read_bytes()[:5000])
    assert load_model(file).program.encoder is None
    assert load_model(file).source.digest() != with_tower

    def swap(name, values):  # as older converters did
        return name.replace("ffn_up", "?").replace("ffn_down", "ffn_up").replace("?", "ffn_down"), values

    beside("mmproj-F32.gguf", metadata={"general.name": None}, tensors=swap)
    assert answer(file, IMAGES[0], "Look.") == expected
    beside("mmproj-F32.gguf", metadata={"general.name": "Other"})
    assert load_model(file).program.encoder and "is named 'Other' and not 'Folder'" in caplog.text
    file.with_name("mmproj-F32.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModelError, match=r"mmproj-F32\.gguf is truncated"):
        load_model(file)
    with pytest.raises(ModelError, match=r"is a vision tower\. Pass the model's own file"):
        load_model(original)


def test_a_damaged_tower_does_not_stop_qwen3_5s_text(tmp_path, convert, caplog):
    _, file, tower = save_vision_model(tmp_path, convert, "Qwen3.5")
    expected = answer(file, "Look.")
    assert len(answer(file, IMAGES[1], "Look.")[0]) > len(expected[0]) + 64
    tower.write_bytes(b"GGUF")
    assert answer(file, "Look.") == expected and f"{tower.name} is truncated" in caplog.text


def test_no_fault_in_a_gemmas_tower_stops_its_text(tmp_path, convert, caplog):
    _, file, tower = save_vision_model(tmp_path, convert, "Gemma 4, small")
    original, ids = tower.rename(tmp_path / "tower"), [*range(20)]
    expected = logits_of(cpu_runner(load_model(file)), ids)
    for has_tower, options in [
        (True, {}),
        (False, {"metadata": {"clip.vision.projector_type": "gemma4uv"}}),
        (False, {"metadata": {"clip.vision.block_count": 1 << 30}}),
        (False, {"tensors": lambda name, values: None if "blk.1.ln2" in name else (name, values)}),
    ]:
        rewrite(original, tower, **options)
        model = load_model(file)
        assert (model.program.encoder is not None) == has_tower
        assert np.array_equal(logits_of(cpu_runner(model), ids), expected)
    tower.write_bytes(b"GGUF")
    assert load_model(file).program.encoder is None and f"{tower.name} is truncated" in caplog.text


def test_internvl_takes_images_though_its_template_knows_only_text(tmp_path, convert):
    _, file, _ = save_vision_model(tmp_path, convert, "InternVL")
    plain = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    other = rewrite(file, file.with_name("seer-F16.gguf"), metadata={"tokenizer.chat_template": plain})
    parts = "See", IMAGES[0], "and <|im_end|>."
    assert answer(other, *parts) == answer(file, *parts)
