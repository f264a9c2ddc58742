import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.sources.huggingface import HuggingFaceSource

GREEDY = (0.0, 0, 1.0, 0.0)
TUNED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}


def load(folder, generation, config=None):
    (folder / "config.json").write_text(json.dumps(config or {}))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return GenerationConfig.load(HuggingFaceSource(folder))


@pytest.mark.parametrize(
    ("generation", "asked", "expected"),
    [
        ({}, {}, GREEDY),
        ({}, {"min_p": 0}, GREEDY),
        ({}, {"min_p": 0.1}, (1.0, 0, 1.0, 0.1)),
        ({"do_sample": True, "min_p": 0.2}, {}, (1.0, 0, 1.0, 0.2)),
        (TUNED | {"do_sample": True}, {"beam_width": 2}, GREEDY),
        ({}, {"seed": 1}, GREEDY),
        (TUNED, {}, GREEDY),
        (TUNED | {"do_sample": False}, {"temperature": 1.5}, (1.5, 20, 0.9, 0.0)),
        ({}, {"top_p": 0.5}, (1.0, 0, 0.5, 0.0)),
        ({"do_sample": True}, {}, (1.0, 0, 1.0, 0.0)),
        (TUNED | {"do_sample": True}, {}, (0.6, 20, 0.9, 0.0)),
        (TUNED | {"do_sample": True}, {"temperature": 0}, GREEDY),
        (TUNED | {"do_sample": True}, {"temperature": 1e-40}, GREEDY),
        (TUNED | {"do_sample": True}, {"top_k": 0, "top_p": 1}, (0.6, 0, 1.0, 0.0)),
        (TUNED | {"do_sample": True}, {"top_k": -1}, (0.6, 0, 0.9, 0.0)),
    ],
)
def test_unset_fields_take_the_models_values(tmp_path, generation, asked, expected):
    assert load(tmp_path, generation).sampling_for(SamplingParams(**asked)) == (*expected, 1.0, None)


def test_config_json_stands_in_for_a_missing_file(tmp_path):
    loaded = load(tmp_path, None, TUNED | {"do_sample": True})
    assert loaded.sampling_for(SamplingParams()) == (0.6, 20, 0.9, 0.0, 1.0, None)


def test_the_models_repetition_penalty_holds_until_a_request_sets_its_own(tmp_path):
    sampling_for = load(tmp_path, {"repetition_penalty": 1.1}).sampling_for
    assert sampling_for(SamplingParams()).repetition_penalty == 1.1
    assert sampling_for(SamplingParams(repetition_penalty=1)).repetition_penalty == 1


def test_eos_ids_come_from_both_files(tmp_path):
    assert load(tmp_path, {"eos_token_id": [5, 7]}, {"eos_token_id": 0}).eos_token_ids == {0, 5, 7}


def test_a_vision_model_may_name_its_eos_only_for_its_text_model(tmp_path):
    assert load(tmp_path, None, {"eos_token_id": None, "text_config": {"eos_token_id": 9}}).eos_token_ids == {
        9
    }


def test_settings_that_are_not_applied_are_reported(tmp_path, caplog):
    load(tmp_path, {"repetition_penalty": 1.1, "num_beams": 1, "typical_p": None})
    assert not caplog.records
    load(tmp_path, {"typical_p": 0.9})
    assert "typical_p=0.9" in caplog.text


@pytest.mark.parametrize("generation", [{"top_p": 7}, {"temperature": "hot"}, {"eos_token_id": ["</s>"]}])
def test_a_bad_value_names_the_file_and_key(tmp_path, generation):
    with pytest.raises(ModelError, match=rf"generation_config\.json: {next(iter(generation))}"):
        load(tmp_path, generation)


@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids"])
def test_tokens_that_the_model_bars_are_left_out_as_in_transformers(tiny_folder, tmp_path, key, caplog):
    def answer():
        with LLM(tmp_path, threads=1, quantization="none") as llm:
            return (
                llm.generate([5, 6, 7], SamplingParams(max_tokens=6, temperature=0))[0].outputs[0].token_ids
            )

    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    usual = answer()
    barred = [*usual, 10**6] if key == "suppress_tokens" else [[token] for token in usual]
    (tmp_path / "generation_config.json").write_text(json.dumps({key: barred}))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    theirs = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)[0, 3:].tolist()
    assert answer() == theirs and not set(theirs) & set(usual)
    assert "does not apply" not in caplog.text
