"""SmolVLM-256M-Instruct, on its real weights."""

import pytest
import transformers
from models.oracle import TOLERANCE, load_oracle
from support.pictures import sign, turn
from support.random_vision_models import random_image, write_json
from vision.prompts import assert_as_the_oracle, chat_differences

from fleetwing.models import load_model
from fleetwing.sources import open_source
from fleetwing.sources.config import read_json


@pytest.fixture(scope="module")
def folder():
    return open_source("HuggingFaceTB/SmolVLM-256M-Instruct").path


def test_ids_and_pixels_at_the_published_settings(folder):
    assert_as_the_oracle(load_model(folder), "smolvlm", [random_image(701, 290)])


def test_log_probabilities_of_one_tile(folder, tmp_path):
    for file in folder.iterdir():
        if file.name != "preprocessor_config.json":
            (tmp_path / file.name).symlink_to(file)
    settings = read_json(folder / "preprocessor_config.json") | {"size": {"longest_edge": 512}}
    write_json(tmp_path / "preprocessor_config.json", settings)
    image = sign("HARBOUR", (431, 297))
    oracle = load_oracle(tmp_path, transformers.Idefics3ForConditionalGeneration)
    chat = [turn(image, "What does the sign say?")]
    output, differences = chat_differences(tmp_path, "smolvlm", oracle, chat, [image], 12)
    assert "harbour" in output.text.lower()
    assert max(differences) < TOLERANCE
