"""Phi-4-multimodal gives the numbers of `transformers` in each layout, with its vision LoRA."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models.oracle import TOLERANCE
from safetensors.torch import load_file, save_file
from support.pictures import turn
from support.random_vision_models import TOKEN_IDS, random_image, save_random_phi4
from vision import phi4
from vision.phi4 import MARKER, expected_logprobs
from vision.prompts import logprobs_of, prepare
from vision.test_families import edit_config

from fleetwing import LLM, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError, ModelError
from fleetwing.frontend.vision import load_processor
from fleetwing.frontend.vision.images import ImageHandle, load_image
from fleetwing.loader import check_fit
from fleetwing.models import load_model
from fleetwing.models.adapters import read_vision_lora
from fleetwing.sources.huggingface import HuggingFaceSource, RepoFiles

# Whole crops; padding to the right or below, in an even or odd number of patches; more crops than allowed.
SIZES = [(32, 32), (64, 32), (61, 37), (29, 70), (45, 64), (64, 43), (5, 3), (230, 150), (40, 300)]
IMAGES = [random_image(*size, seed=seed) for seed, size in enumerate(SIZES)]
CHAT = [turn(IMAGES[2], "Look."), {"role": "assistant", "content": "Yes?"}, turn("And", IMAGES[3], "now?")]
WORDS = [{"role": "user", "content": "Only words."}]
NO_MARKERS = {TOKEN_IDS[MARKER]: -100, TOKEN_IDS["<|image|>"]: -100}
SCORED = SamplingParams(max_tokens=6, temperature=0, logprobs=20, prompt_logprobs=20, logit_bias=NO_MARKERS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, plain = tmp_path_factory.mktemp("phi4"), phi4.build()
    seeing, merged = phi4.adapted(plain), phi4.adapted(plain).merge_and_unload()
    phi4.save_published(root / "published", seeing)
    phi4.save_converted(root / "converted", plain, seeing)
    phi4.save_published(root / "merged", merged)
    return SimpleNamespace(root=root, plain=plain, seeing=seeing, merged=merged)


def open_llm(folder, **options):
    return LLM(folder, quantization="none", threads=1, **options)


def copy_of(saved, layout, tmp_path):
    return shutil.copytree(saved.root / layout, tmp_path / layout)


def error_of(result, oracle, images=()):
    """How far the tokens of a prompt and its answer, and their rivals, are off at most."""
    assert result.error is None
    [output] = result.outputs
    rows = expected_logprobs(oracle, result.prompt_token_ids + output.token_ids, images)[:-1]
    tops = zip(rows, result.prompt_top_logprobs[1:] + output.top_logprobs, strict=True)
    return max(abs(row[token] - logprob) for row, top in tops for token, logprob in top.items())


def runner_error(runner, model, oracle, images, **geometry):
    ids, media = prepare(model, "Look:" + "".join(f"{MARKER}No. {n}" for n in range(len(images))), images)
    assert ids.count(TOKEN_IDS[MARKER]) == sum(phi4.processed(images, **geometry)[1])
    slot = runner.load_adapter(read_vision_lora(model)) if model.vision_lora else None
    ours = logprobs_of(runner, ids, media, adapter=slot)
    return np.abs(ours - expected_logprobs(oracle, ids, images, **geometry)).max()


def test_log_probabilities(saved, target):
    model, images = load_model(saved.root / "published"), target.sized(IMAGES, [random_image(32, 19)])
    assert runner_error(target.open(model, threads=1), model, saved.seeing, images) < TOLERANCE


@pytest.mark.parametrize("image", IMAGES, ids=map(str, SIZES))
def test_each_shape_alone_on_the_reference(saved, image):
    model = load_model(saved.root / "published")
    assert runner_error(ReferenceRunner(model), model, saved.seeing, [image]) < TOLERANCE


def test_the_published_sizes_of_crops_and_patches(tmp_path):
    oracle, sizes = phi4.build(448, 14, num_hidden_layers=2), {"crop": 448, "patch": 14}
    model = load_model(phi4.save_published(tmp_path, oracle))
    assert runner_error(ReferenceRunner(model), model, oracle, [random_image(300, 179)], **sizes) < TOLERANCE

    (tmp_path / "preprocessor_config.json").write_text("{}")
    ours, theirs, rng = load_processor(model), phi4.image_processor(), np.random.default_rng(0)
    shapes = np.exp(rng.uniform(4, 9, (200, 2))).astype(int).tolist()
    for width, height in shapes + (rng.integers(1, 12, (100, 2)) * 448).tolist():
        if max(width, height) < 40 * min(width, height):  # It refuses some that are longer.
            grid, scaled, padding = theirs._get_crop_layout(height, width, 448)
            layout = ours.lay_out(ImageHandle(width, height, b"", b""))
            assert layout.sizes == (scaled, (448 * grid[0], 448 * grid[1]))
            mask = theirs._get_crop_attention_mask(grid, padding, 14, 32)
            assert ours.count_tokens(layout) == theirs._get_num_image_tokens(mask, 32)

    embeddings, chosen = oracle.model.embed_tokens_extend.image_embed.img_processor.embeddings, []
    embeddings.position_embedding.register_forward_pre_hook(lambda _, given: chosen.append(given[0][0]))
    for count in range(1, 33):
        embeddings(torch.zeros(1, 3, 448, 448), (torch.arange(32) < count).repeat(1, 32, 1))
        assert ours._stretched(np.arange(count), count).tolist() == chosen[-1][:count].tolist()


@pytest.mark.parametrize("image", IMAGES[2:], ids=map(str, SIZES[2:]))
def test_pixels(saved, image):
    """The rows that each crop's attention sees are the oracle's unmasked patches, in some order."""
    inputs, _ = phi4.processed([image])
    crops = inputs["image_pixel_values"][0].roll(-1, 0).unfold(2, 4, 4).unfold(3, 4, 4)
    masks = inputs["image_attention_mask"][0].roll(-1, 0).bool()
    _, media = prepare(load_model(saved.root / "published"), MARKER, [image])
    runs = [run() for span in media for run in span.load().runs[1:]]
    for run, crop, mask in zip(runs, crops.permute(0, 2, 3, 4, 5, 1).flatten(3), masks, strict=True):
        distances = np.abs(run.features[: run.keys, None, :48] - crop[mask].numpy()).max(axis=2)
        assert run.keys == mask.sum()
        assert max(distances.min(axis=0).max(), distances.min(axis=1).max()) < 1e-4


@pytest.mark.parametrize("layout", ["published", "converted", "merged"])
def test_the_vision_lora_applies_to_the_requests_that_have_an_image(saved, layout):
    with open_llm(saved.root / layout) as llm:
        seen, read = llm.chat([CHAT, WORDS], SCORED)
    assert error_of(seen, saved.seeing, IMAGES[2:4]) < TOLERANCE
    assert error_of(seen, saved.plain, IMAGES[2:4]) > 10 * TOLERANCE
    right, wrong = (saved.merged, saved.plain)[:: 1 if layout == "merged" else -1]
    assert error_of(read, right) < TOLERANCE < error_of(read, wrong) / 10


def test_an_image_reuses_no_prefix_that_text_left(saved):
    system = {"role": "system", "content": "Be brief. " * 8}
    params, chat = replace(SCORED, prompt_logprobs=None), [system, CHAT[0]]
    with open_llm(saved.root / "published") as llm:
        llm.chat([[system, *WORDS]], params)
        first, second = (llm.chat([chat], params)[0] for _ in range(2))
    assert first.num_cached_tokens == 0 < second.num_cached_tokens
    assert first.outputs == second.outputs


def test_a_system_prompt_can_be_pinned_for_requests_with_images(saved):
    system = {"role": "system", "content": "Be brief. " * 8}
    with open_llm(saved.root / "published") as llm:
        runtime = llm._runtime
        runtime.pin(runtime.renderer.prefix([system]), for_images=True).result()
        seen, read = llm.chat([[system, CHAT[0]], [system, *WORDS]], SamplingParams(max_tokens=1))
    assert read.num_cached_tokens == 0 < seen.num_cached_tokens


def test_an_adapter_adds_to_the_vision_lora_unless_it_was_trained_on_from_it(saved, tmp_path):
    other = phi4.adapted(saved.plain, 1, r".*(layers.\d.self_attn.(qkv|o|v)_proj|img_projection_up)")
    both = phi4.adapted(saved.merged, 1, other.peft_config["default"].target_modules)
    twin, tuned = phi4.adapted(saved.plain, 2), phi4.adapted(saved.plain)
    for name, weight in tuned.named_parameters():
        weight.data += 0.03 * torch.randn_like(weight) * ("lora" in name)
    cases = {"other": (other, both), "twin": (twin, phi4.adapted(saved.merged, 2)), "tuned": (tuned, tuned)}
    with open_llm(saved.root / "published") as llm:
        for name, (for_text, for_images) in cases.items():
            for_text.save_pretrained(tmp_path / name)
            llm.load_adapter("own", tmp_path / name)
            seen, read = llm.chat([CHAT[:1], WORDS], replace(SCORED, adapter="own"))
            assert error_of(seen, for_images, IMAGES[2:3]) < TOLERANCE, name
            assert error_of(read, for_text) < TOLERANCE, name
        llm.unload_adapter("own")
        assert error_of(llm.chat([CHAT[:1]], SCORED)[0], saved.seeing, IMAGES[2:3]) < TOLERANCE
        assert len(llm._runtime.engine._adapters._sizes) == 1


def test_images_go_where_the_text_refers_to_them(saved):
    def prompt(*parts):
        return llm.chat([[turn(*parts)]], SamplingParams(max_tokens=1))[0].prompt_token_ids

    one, two = IMAGES[:2]
    for layout in ("published", "converted"):
        with open_llm(saved.root / layout) as llm:
            assert prompt(one, two, "Is <|image_1|> like <|image_2|>?") == prompt(
                "Is ", one, " like ", two, "?"
            )
            spelled = f"<|image_1|>, <|image_2|>, {MARKER} or <|image|>"
            assert len(prompt(one, spelled)) == len(prompt(one)) + len(spelled)


def test_audio_is_refused(saved):
    chat = [{"role": "user", "content": [{"type": "audio", "audio": "speech.wav"}]}]
    with open_llm(saved.root / "published") as llm:
        assert "audio is not supported" in llm.chat([chat, WORDS], SCORED)[0].error


def without_tensors(folder, part):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if part not in name}, folder / "model.safetensors"
    )


@pytest.mark.parametrize("layout", ["published", "converted"])
def test_without_its_vision_lora_it_refuses_images(saved, layout, tmp_path):
    folder = copy_of(saved, layout, tmp_path)
    shutil.rmtree(folder / "vision-lora", ignore_errors=True)
    without_tensors(folder, ".vision.")
    with open_llm(folder) as llm:
        seen, read = llm.chat([CHAT, WORDS], SCORED)
    assert "has no vision-lora/adapter_config.json" in seen.error
    assert error_of(read, saved.plain) < TOLERANCE

    shutil.copytree(saved.root / "converted/vision-lora", folder / "vision-lora")
    assert (
        read_vision_lora(load_model(folder)).digest
        == read_vision_lora(load_model(saved.root / layout)).digest
    )
    edit_config(folder, lambda config: config.update(vision_lora=None))
    model = load_model(folder)
    assert model.program.encoder and model.vision_lora is None


def test_the_folder_of_the_vision_lora_is_part_of_the_model(saved, tmp_path):
    folder = copy_of(saved, "converted", tmp_path)
    before = HuggingFaceSource(folder).digest()
    phi4.adapted(saved.plain, 1).save_pretrained(folder / "vision-lora")
    assert HuggingFaceSource(folder).digest() != before
    for layout in ("published", "converted"):
        names = RepoFiles(False).optional_files(saved.root / layout)
        assert ("vision-lora/adapter_model.safetensors" in names) == (layout == "converted")


@pytest.mark.parametrize("layout", ["published", "converted"])
def test_the_budget_pays_for_the_vision_lora(saved, layout):
    model, config = load_model(saved.root / layout), EngineConfig.resolve(device="cpu")
    held = sum(each.nbytes // 2 for layer in read_vision_lora(model).layers.values() for each in layer)
    assert check_fit(model, None, config).parts["vision LoRA"] == held
    assert "vision LoRA" not in check_fit(model.without_tower("unwanted"), None, config).parts


def test_quantized_layers_stay_so_under_their_wrappers(saved, tmp_path):
    folder = copy_of(saved, "published", tmp_path)
    tensors, oracle = load_file(folder / "model.safetensors"), phi4.adapted(saved.plain)
    for name in [name for name in tensors if "base_layer" in name]:
        scale = tensors[f"{name}_scale"] = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        oracle.base_model.model.get_parameter(name).data = tensors[name].float() * scale
    save_file(tensors, folder / "model.safetensors")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert "model.layers.0.mlp.down_proj.weight" in load_model(folder).checkpoint.quantized
    with open_llm(folder) as llm:
        assert error_of(llm.chat([CHAT[:1]], SCORED)[0], oracle, IMAGES[2:3]) < TOLERANCE


def test_fewer_crops_for_max_image_tokens_or_low_detail(tmp_path):
    model = load_model(save_random_phi4(tmp_path))
    free, capped = load_processor(model), load_processor(model, 50)
    for image in map(load_image, [*IMAGES, random_image(900, 1)]):
        whole, layout = free.lay_out(image), capped.lay_out(image)
        assert capped.count_tokens(layout) <= 50
        assert (layout == whole) == (free.count_tokens(whole) <= 50)
        assert len(capped.encoder_input(capped.resize(image, layout), layout, 0).order) == layout.lengths[0]
        assert free.lay_out(replace(image, low_detail=True)).sizes[1] == (32, 32)
    with pytest.raises(ConfigError, match="max_image_tokens is 40, but a crop and the global view take 41"):
        load_processor(model, 40)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("embd_layer.image_embd_layer.hd_transform_order", "glb_sub"),
        ("embd_layer.image_embd_layer.crop_size", 336),
        ("img_processor.type_feature", "cls_patch"),
        ("vision_config.image_size", 36),
        ("vision_lora.lora_alpha", "many"),
    ],
)
def test_what_cannot_run_is_named(path, value, tmp_path):
    def edit(config):
        *sections, key = path.split(".")
        for section in sections:
            config = config.setdefault(section, {})
        config[key] = value

    edit_config(save_random_phi4(tmp_path), edit)
    model = load_model(tmp_path)
    assert model.program.encoder is None
    assert f"has {path} = " in model.why_no_images


@pytest.mark.parametrize("change", [{"size": {"height": 64}}, {"patch_size": 14}, {"resample": 2}])
def test_bad_settings_are_named(change, tmp_path):
    (save_random_phi4(tmp_path) / "preprocessor_config.json").write_text(json.dumps(change))
    with pytest.raises(ModelError, match=f"preprocessor_config.json has {next(iter(change))} = "):
        load_processor(load_model(tmp_path))
