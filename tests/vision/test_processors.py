"""Prompts get the token ids and the pixels that the processors of `transformers` give them."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.random_models import save_random_llama
from support.random_vision_models import (
    random_image,
    save_random_qwen_vl,
    save_random_smolvlm,
    write_json,
)
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from vision.oracles import GEMMA_3, GEMMA_4, INTERNVL, QWEN_2_5, SMOLVLM, build, oracle_processor
from vision.prompts import assert_as_the_oracle, prepare

from fleetwing import LLM
from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.vision import load_processor
from fleetwing.frontend.vision.images import ImageHandle, load_image
from fleetwing.models import load_model
from fleetwing.sources.huggingface import HuggingFaceSource

SIZES = [(1, 1), (3, 2), (32, 32), (33, 32), (61, 37), (97, 96), (29, 170), (400, 2), (1, 199), (1201, 903)]
IMAGES = [random_image(*size, seed=seed) for seed, size in enumerate(SIZES)]
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "resample": 2}
QWEN_PATCHES = {"patch_size": 4, "merge_size": 2}
SETTINGS = {
    "smolvlm": [
        SMOLVLM.settings,
        SMOLVLM.settings | COLOURS | {"size": {"longest_edge": 75}},
        SMOLVLM.settings | {"size": {"longest_edge": 32}, "do_normalize": False},
        SMOLVLM.settings | {"size": {"height": 40, "width": 70}, "image_mean": 0.3, "image_std": 0.4},
        SMOLVLM.settings | {"do_image_splitting": False, "rescale_factor": 0.01},
        SMOLVLM.settings | {"do_image_splitting": False, "do_resize": False},
    ],
    "qwen_vl": [
        QWEN_2_5.settings,
        QWEN_PATCHES | {"min_pixels": 1000, "max_pixels": 3000, "do_rescale": False} | COLOURS,
        QWEN_2_5.settings | {"min_pixels": 64, "max_pixels": 2000},
        QWEN_2_5.settings | {"min_pixels": None, "max_pixels": None},
    ],
    "internvl": [
        INTERNVL.settings,
        INTERNVL.settings | COLOURS | {"min_patches": 2, "max_patches": 12, "crop_to_patches": True},
        INTERNVL.settings | {"max_patches": 1},
    ],
    "gemma3": [
        GEMMA_3.settings | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 2},
        GEMMA_3.settings | {"do_pan_and_scan": None, "pan_and_scan_max_num_crops": None},
        GEMMA_3.settings | COLOURS | {"do_pan_and_scan": True, "resample": 3},
        GEMMA_3.settings
        | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 25, "pan_and_scan_max_num_crops": 7}
        | {"pan_and_scan_min_ratio_to_activate": 1.01},
    ],
    "gemma4": [
        GEMMA_4.settings | {"max_soft_tokens": 280},
        GEMMA_4.settings | COLOURS | {"do_normalize": True},
    ],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    recipes = (SMOLVLM, QWEN_2_5, INTERNVL, GEMMA_3, GEMMA_4)
    folders = {recipe.family: tmp_path_factory.mktemp("model") for recipe in recipes}
    for recipe in recipes:
        build(recipe, folders[recipe.family])
    return {family: load_model(folder) for family, folder in folders.items()}


def with_settings(model, settings):
    write_json(model.source.path / "preprocessor_config.json", settings)
    return model


@pytest.mark.parametrize(("family", "settings"), [(f, each) for f in SETTINGS for each in SETTINGS[f]])
def test_ids_and_pixels(models, family, settings):
    assert_as_the_oracle(with_settings(models[family], settings), family, IMAGES)


def test_layouts_at_the_published_sizes(models):
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(0, 9, (1500, 2))).astype(int).tolist()
    sizes += (rng.integers(1, 9, (500, 2)) * rng.choice([14, 112, 256, 448], (500, 1))).tolist()
    smolvlm = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    qwen = QWEN_PATCHES | {"min_pixels": 3136, "max_pixels": 1_003_520}
    published = {"smolvlm": smolvlm, "qwen_vl": qwen, "internvl": INTERNVL.settings | {"max_patches": 12}}
    published["gemma4"] = SETTINGS["gemma4"][0]
    ours = {family: load_processor(with_settings(models[family], published[family])) for family in published}
    tiler = oracle_processor("smolvlm", models["smolvlm"].source.path, 64).image_processor
    for width, height in sizes:
        handle = ImageHandle(width, height, b"", b"")
        _, rows, columns = tiler.get_number_of_image_patches(height, width)
        assert ours["smolvlm"].lay_out(handle).sizes[-1] == (512 * columns, 512 * rows)
        if max(width, height) <= 200 * min(width, height):
            assert ours["qwen_vl"].lay_out(handle).sizes[0][::-1] == smart_resize(
                height, width, 8, 3136, 1_003_520
            )
        assert ours["gemma4"].lay_out(handle).sizes[0][::-1] == get_aspect_ratio_preserving_size(
            height, width, 4, 280 * 9, 3
        )
        small = ImageHandle(
            -(-width // 19), -(-height // 19), b"", b""
        )  # This tower's tiles are 24 pixels, not 448.
        columns, rows = get_optimal_tiled_canvas((small.height, small.width), (24, 24), 1, 12)
        assert ours["internvl"].lay_out(small).sizes[0] == (24 * columns, 24 * rows)


@pytest.mark.parametrize("family", SETTINGS)
def test_max_image_tokens_shrinks_only_the_images_that_exceed_it(models, family):
    model = with_settings(models[family], SETTINGS[family][0])
    free, shrunk = load_processor(model), 0

    def tokens(layout):
        return layout.tokens * layout.text.count(free.marker)

    for parts in (1, 2, 3, 5):
        most = parts * getattr(free, "tokens", 3)
        capped = load_processor(model, most)
        for handle in map(load_image, IMAGES):
            layout, whole = capped.lay_out(handle), free.lay_out(handle)
            assert 0 < tokens(layout) <= most
            assert layout == whole or tokens(whole) > most
            assert capped.encoder_input(capped.resize(handle, layout), layout, 0).rows >= layout.tokens
            shrunk += layout != whole
    assert shrunk


@pytest.mark.parametrize("family", SETTINGS)
def test_low_detail_is_one_tile_or_the_area_of_512_squared(models, family):
    roomy = {"max_pixels": 1 << 21} if family == "qwen_vl" else {}
    processor = load_processor(with_settings(models[family], SETTINGS[family][0] | roomy))
    handle = load_image(IMAGES[-1])
    whole, low = (processor.lay_out(replace(handle, low_detail=low)) for low in (False, True))
    assert low.text.count(processor.marker) == 1
    whole_area = sum(map(np.prod, whole.sizes)) if whole.boxes else np.prod(whole.sizes[-1])
    assert np.prod(low.sizes[-1]) <= min(512 * 512, whole_area / 2)


def test_a_max_image_tokens_that_cannot_hold_is_refused(tmp_path, tiny_folder):
    with pytest.raises(ConfigError, match="max_image_tokens is 15, but one tile takes 16"):
        LLM(save_random_smolvlm(tmp_path), max_image_tokens=15)
    with pytest.raises(ConfigError, match="reads only text"):
        LLM(tiny_folder, max_image_tokens=64)


def test_settings_as_each_version_saves_them(tmp_path):
    model = load_model(save_random_qwen_vl(tmp_path))

    def grid():
        return prepare(model, "<|image_pad|>", [IMAGES[-1]])[1][0].grid

    with_settings(model, QWEN_PATCHES | {"size": {"min_pixels": 64, "max_pixels": 12 * 64}})
    assert grid() == (3, 3)
    with_settings(model, QWEN_PATCHES | {"size": {"shortest_edge": 64, "longest_edge": 50 * 64}})
    saved = oracle_processor("qwen_vl", tmp_path).image_processor.to_json_string()
    write_json(tmp_path / "processor_config.json", {"image_processor": json.loads(saved)})
    with_settings(model, QWEN_PATCHES)  # left over from the base model
    assert grid() == (6, 8)


def test_the_processors_chat_template_comes_before_the_tokenizers(tmp_path):
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": "tokenizer"})
    for name in ("processor_config.json", "chat_template.json", "chat_template.jinja"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}) if name.endswith("json") else name)
        assert ChatTemplate(HuggingFaceSource(tmp_path)).render([{"role": "user", "content": "Hi"}]) == name


def test_digests_follow_all_that_a_tower_sees(tmp_path):
    model, image = load_model(save_random_smolvlm(tmp_path)), IMAGES[4]
    base = json.loads((tmp_path / "preprocessor_config.json").read_text())

    def digests(image, text="<image>", **settings):
        return [piece.digest for piece in prepare(with_settings(model, base | settings), text, [image])[1]]

    assert digests(image) == digests(image.copy(), "Elsewhere: <image>")
    others = [digests(image, **{key: value}) for key, value in COLOURS.items()]
    others += [digests(image, size={"longest_edge": 63}), digests(image.rotate(180)), digests(image)]
    assert len({digest for each in others for digest in each}) == sum(map(len, others))


def test_an_image_is_decoded_only_on_demand_and_once_for_all_tiles(tmp_path, monkeypatch):
    model, decoded, resized = load_model(save_random_smolvlm(tmp_path)), [], ImageHandle.resized
    monkeypatch.setattr(ImageHandle, "resized", lambda *given: decoded.append(given) or resized(*given))
    _, media = prepare(model, "<image>", [IMAGES[2]])
    assert (len(media), decoded) == (5, [])
    assert len({piece.load().features.tobytes() for piece in media}) == 5
    assert len(decoded) == 1


def test_bad_prompts(tmp_path):
    model = load_model(save_random_qwen_vl(tmp_path))
    for text, images, cause in [
        ("What is <|image_pad|>?", [], "1 image marker.* 0 image.*Text may not hold"),
        ("<|image_pad|><|image_pad|>", IMAGES[:1], "2 image marker.* 1 image"),
        ("Nothing", IMAGES[:1], "left an image out"),
        ("<|image_pad|>", [Image.new("RGB", (603, 3))], "603 x 3.*200 times"),
    ]:
        with pytest.raises(RequestError, match=cause):
            prepare(model, text, images)
    with_settings(model, QWEN_PATCHES | {"do_resize": False})
    assert prepare(model, "<|image_pad|>", [Image.new("RGB", (16, 8))])[1][0].grid == (1, 2)
    with pytest.raises(RequestError, match="multiple of 8"):
        prepare(model, "<|image_pad|>", [Image.new("RGB", (17, 8))])


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("smolvlm", {"max_image_size": {"longest_edge": 40}}),
        ("smolvlm", {"resample": 9}),
        ("smolvlm", {"image_std": [1, 0, 1]}),
        ("qwen_vl", {"image_mean": [0.5, 0.5]}),
        ("qwen_vl", {"patch_size": 14}),
        ("internvl", {"size": {"height": 48, "width": 48}}),
        ("internvl", {"min_patches": 7}),
        ("gemma3", {"size": {"height": 64, "width": 64}}),
        ("gemma3", {"do_resize": False}),
        ("gemma4", {"max_soft_tokens": 100}),
        ("gemma4", {"max_soft_tokens": 560}),
        ("gemma4", {"pooling_kernel_size": 2}),
    ],
)
def test_bad_settings_are_named(models, family, change):
    with pytest.raises(ModelError, match=f"preprocessor_config.json has {next(iter(change))} = "):
        load_processor(with_settings(models[family], SETTINGS[family][0] | change))


def test_a_folder_that_lacks_what_images_need(tmp_path):
    model = load_model(save_random_smolvlm(tmp_path))
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<image>", "<other>"))
    with pytest.raises(ModelError, match="does not read <image> as one token"):
        prepare(model, "<image>", IMAGES[:1])
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match=r"has no preprocessor_config\.json"):
        load_processor(model)


def test_a_text_model_has_no_processor_and_imports_no_pillow(tmp_path):
    code = (
        "import pathlib, sys; from fleetwing.models import load_model;"
        "from fleetwing.frontend.vision import load_processor;"
        "print(load_processor(load_model(pathlib.Path(sys.argv[1]))), 'PIL' in sys.modules)"
    )
    command = [sys.executable, "-c", code, save_random_llama(tmp_path)]
    assert subprocess.check_output(command, text=True).split() == ["None", "False"]
