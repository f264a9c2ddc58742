"""A picture that goes through the tower whole is paid for from the memory budget."""

import re

import pytest
from speculation.drafts import save_random_head
from support.pictures import turn
from support.random_models import save_random_llama
from support.random_vision_models import VOCAB_SIZE, random_image, save_random_qwen_vl, write_json

from fleetwing import LLM, SamplingParams, system
from fleetwing.engine.memory import INTERPRETER_BYTES
from fleetwing.weights.json_files import read_json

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


def test_the_cache_leaves_room_for_a_large_picture_and_a_larger_one_fails_alone(folder):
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


def test_a_picture_is_paid_for_beside_an_eagle_head_too(folder, tmp_path, monkeypatch):
    twin = save_random_llama(tmp_path / "twin", vocab_size=VOCAB_SIZE)
    head = save_random_head(tmp_path / "head", twin, range(10))
    with start(folder, speculation="eagle", draft_model=head) as llm:
        monkeypatch.setattr(system, "available_memory", lambda: 1 << 20)
        [large] = llm.chat(LARGE, ONE)
    assert "the machine has 1.0 MiB to spare" in large.error
