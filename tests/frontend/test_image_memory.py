"""Decoding an image, and a tower that takes it whole, are paid for from the memory budget."""

import json
import re
import subprocess
import sys

import pytest
from PIL import Image
from speculation.drafts import save_random_head
from support.pictures import file_bytes, turn
from support.random_models import save_random_llama
from support.random_vision_models import (
    VOCAB_SIZE,
    random_image,
    save_random_qwen_vl,
    save_random_smolvlm,
    write_json,
)

from fleetwing import LLM, SamplingParams, system
from fleetwing.engine.memory import INTERPRETER_BYTES
from fleetwing.sources.config import read_json

SMALL, LARGE, HUGE = ([turn(random_image(side, side))] for side in (48, 200, 1280))  # a token for 8 x 8
ONE = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_random_qwen_vl(tmp_path_factory.mktemp("qwen"), max_tokens=1 << 16)
    config = read_json(folder / "config.json")
    config["text_config"]["max_position_embeddings"] = 1 << 15
    write_json(folder / "config.json", config)
    return folder


def start(folder, **options):
    return LLM(folder, threads=1, memory=INTERPRETER_BYTES + (144 << 20), **{"speculation": "off"} | options)


def test_the_cache_leaves_room_for_a_large_image_and_a_larger_one_fails_alone(folder):
    with start(folder) as llm:
        huge, large = llm.chat([HUGE, LARGE], ONE)
    assert large.error is None
    found = re.search(r"25600 tokens needs .* memory budget .* max_image_tokens to (\d+)", huge.error)
    assert 625 < int(found[1]) < 25600


def test_memory_that_others_have_taken_since_the_start_counts_too(folder, monkeypatch):
    with start(folder) as llm, start(folder, max_image_tokens=512) as shrinking:
        monkeypatch.setattr(system, "available_memory", lambda: 1 << 20)
        large, small = llm.chat([LARGE, SMALL], ONE)
        assert "the machine has 1.0 MiB to spare. Set max_image_tokens to 512" in large.error
        assert small.error is shrinking.chat(LARGE, ONE)[0].error is None


def test_an_image_is_paid_for_beside_an_eagle_head_too(folder, tmp_path, monkeypatch):
    twin = save_random_llama(tmp_path / "twin", vocab_size=VOCAB_SIZE)
    head = save_random_head(tmp_path / "head", twin, range(10))
    with start(folder, speculation="eagle", draft_model=head) as llm:
        monkeypatch.setattr(system, "available_memory", lambda: 1 << 20)
        [large] = llm.chat(LARGE, ONE)
    assert "the machine has 1.0 MiB to spare" in large.error


AT_ONCE = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
from fleetwing import LLM, SamplingParams

folder, memory, *paths = sys.argv[1:]
chats = [[{"role": "user", "content": [{"type": "image", "image": each}]}] for each in paths]
chats[0][0]["content"][0]["image"] = Image.open(paths[0])
with LLM(folder, threads=1, memory=int(memory)) as llm, ThreadPoolExecutor(len(chats)) as pool:
    results = list(pool.map(lambda chat: llm.chat(chat, SamplingParams(max_tokens=1))[0], chats))
    print(json.dumps([[each.error for each in results], llm.profile()["peak_cpu_memory_bytes"]]))
"""


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    return save_random_smolvlm(tmp_path_factory.mktemp("smolvlm"))


def test_the_largest_photos_at_once_stay_inside_the_budget(tiled, tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new("RGB", (8000, 6000), "red").save(tmp_path / "48.jpg", exif=sideways)
    Image.new("RGBA", (8000, 6000), (0, 0, 255, 128)).save(tmp_path / "48.png", compress_level=1)
    Image.new("L", (12000, 9000), 99).save(tmp_path / "108.jpg")
    memory, paths = 720 << 20, [tmp_path / name for name in ("48.jpg", "48.png", "108.jpg")]
    errors, peak = json.loads(
        subprocess.check_output([sys.executable, "-c", AT_ONCE, tiled, str(memory), *paths])
    )
    assert peak < memory
    assert errors == [None] * len(paths)


def test_the_budget_may_refuse_an_image_but_never_changes_its_answer(tiled, tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(file_bytes(random_image(900, 700), "JPEG"))
    # More copies of it than a small budget keeps while they wait
    chats = [[turn(each)] for each in [path, Image.open(path), *[Image.open(path).convert("RGB")] * 8]]
    chats.append([turn(file_bytes(Image.new("RGB", (4000, 3000)), "JPEG"))])
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0)
    with LLM(tiled, threads=1, memory=INTERPRETER_BYTES + (48 << 20), prefix_caching=False) as tight:
        *results, refused = tight.chat(chats, params)
    with LLM(tiled, threads=1) as roomy:
        expected, answered = roomy.chat([chats[0], chats[-1]], params)
    assert [each.outputs for each in results] == [expected.outputs] * len(results)
    assert answered.error is None
    assert re.search(r"4000 x 3000 needs .* memory budget has", refused.error or "")
