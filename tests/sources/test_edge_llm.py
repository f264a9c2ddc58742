"""The advice for TensorRT Edge-LLM's folders, which are laid out here as its exporters and guides do."""

import json
from pathlib import Path

import pytest

from fleetwing import LLM, ModelError
from fleetwing.sources import open_source

SIZES = {"vocab_size": 151936, "hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16}
FIRST = SIZES | {"model": "qwen3", "model_type": "llm", "edgellm_version": "0.4.0"}
LATER = SIZES | {
    "model": "qwen3",
    "engine_role": "llm",
    "spec_decode_type": "none",
    "edgellm_version": "0.11.0",
}
HEAD = {"hidden_size": 1024, "num_hidden_layers": 1, "draft_vocab_size": 32000}
TOWER = {"model_type": "qwen3_vl", "vision_config": {"depth": 24, "hidden_size": 768}}
GUESS = "going by its place and sizes alone"


@pytest.fixture(autouse=True)
def _in_a_workspace(tmp_path, monkeypatch):
    (workspace := tmp_path / "home/user/workspace").mkdir(parents=True)
    monkeypatch.chdir(workspace)


def save(folder, *empty, **configs):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for name in empty:
        (folder / name).touch()
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder.absolute()


def checkpoint(folder, *more, **sizes):
    return save(folder, "model.safetensors", *more, config=SIZES | sizes)


def made_from(source, folder="engines/small", file="llm.engine", **config):
    return save(folder, file, config=FIRST | config, processed_chat_template={"model_path": source})


def advice(path, **options):
    with pytest.raises(ModelError) as caught:
        open_source(path, **options)
    return str(caught.value)


@pytest.mark.parametrize(("file", "kind"), [("llm.engine", "TensorRT engine"), ("model.onnx", "ONNX export")])
@pytest.mark.parametrize("source", ["Some/Model-1B", "/home/me/hub/models--Some--Model-1B/snapshots/0a1b"])
def test_a_recorded_hub_id_is_named_for_the_folder_its_file_and_its_workspace(file, kind, source):
    folder = made_from(source, file=file)
    for path in (folder, folder / file, folder.parent, "."):
        assert kind in advice(path)
        assert "Pass Some/Model-1B, which its processed_chat_template.json records" in advice(path)
    with pytest.raises(ModelError, match="Pass Some/Model-1B"):
        LLM(folder)


def test_a_recorded_folder_is_found_from_where_the_exporter_ran(monkeypatch, tmp_path):
    source, folder = checkpoint("tuned/small"), made_from("./tuned/small")
    monkeypatch.chdir(tmp_path)
    assert f"Pass {source}, which" in advice(folder)


@pytest.mark.parametrize("source", ["quantized/small", "/elsewhere/model", "tuned/small"])
def test_a_recorded_folder_that_is_gone_or_changed_is_not_offered(source):
    checkpoint("tuned/small", hidden_size=2048)
    text = advice(made_from(source))
    assert f"records the source {source}, which is no usable checkpoint here" in text
    assert "family 'qwen3', layers 28, hidden size 1,024, vocabulary 151,936" in text


def test_the_name_in_a_stock_template_is_no_source():
    assert "records" not in advice(made_from("phi4mm", model="phi4mm"))


def test_a_direct_build_records_its_checkpoint():
    source = checkpoint("anywhere")
    folder = save("engines", "llm.engine", config=LATER | {"checkpoint_dir": str(source)})
    assert f"Pass {source}, which its config.json records" in advice(folder)


@pytest.mark.parametrize(
    ("export", "source"),
    [
        ("engines/small", "quantized/small"),
        ("onnx_models/small/visual_enc_onnx", "quantized/small"),
        ("Small/engines/llm", "Small/quantized"),
        ("Small/onnx/llm", "Small/hf"),
        ("Small/base-export/llm", "Small/checkpoints/base"),
    ],
)
def test_a_checkpoint_beside_it_is_offered_as_a_guess(export, source):
    folder, source = save(export, "model.onnx", config=LATER), checkpoint(source)
    checkpoint("quantized/other")
    checkpoint("Small/checkpoints/larger", num_hidden_layers=36)
    for path in (folder, "."):
        assert f"That may be {source}, {GUESS}" in advice(path)
    checkpoint(source, vocab_size=32000)
    assert GUESS not in advice(folder)


def test_a_tower_names_its_model_or_matches_one():
    named = save("visual_engines/a", "visual.engine", config=TOWER | {"_name_or_path": "Some/Model-VL"})
    assert "Pass Some/Model-VL, which its config.json records" in advice(named)
    save("B/engines/visual", "visual.engine", config=TOWER | {"builder_config": {}})
    checkpoint("B/hf")
    source = checkpoint("B/quantized", **TOWER)
    assert f"That may be {source}, {GUESS}" in advice("B/engines")


def test_a_base_and_its_draft_each_get_their_checkpoint():
    draft = HEAD | {"model_type": "eagle3_draft", "edgellm_version": "0.4.0"}
    folder = save("A/engines", "eagle_base.engine", base_config=FIRST, draft_config=draft)
    base = checkpoint("A/checkpoints/base")
    head = save("A/checkpoints/draft", "pytorch_model.bin", config=HEAD)
    for_base, for_draft = advice(folder).split("For the draft:")
    assert f"may be {base}, " in for_base and f"may be {head}, " in for_draft
    assert str(head) in advice(folder, is_draft=True) and str(base) not in advice(folder, is_draft=True)
    assert "pass its base model" in advice(save("A/onnx/draft", "model.onnx", config=draft))


@pytest.mark.parametrize(
    ("method", "words"), [("mtp", 'speculation="mtp"'), ("dflash", "no drafts of the kind")]
)
def test_other_kinds_of_draft(method, words):
    draft = LATER | {"spec_decode_type": method, "engine_role": "draft"}
    assert words in advice(save("engines", "spec_base.engine", base_config=LATER, draft_config=draft))


def test_a_reduced_vocabulary_is_carried_over():
    folder = made_from("Some/Model", reduced_vocab_size=8000)
    assert f"vocab_map={str(folder / 'vocab_map.safetensors')!r}" in advice(folder)


def test_a_workspace_lists_each_model_once():
    for name in "ab":
        made_from(f"Some/{name}", f"engines/{name}")
        made_from(f"Some/{name}", f"onnx_models/{name}", "model.onnx")
    assert [advice(".").count(f"Pass Some/{name},") for name in "ab"] == [1, 1]
    for name in "cdef":
        made_from(f"Some/{name}", f"engines/{name}")
    assert advice(".").count("Pass Some/") == 4 and "It holds more" in advice(".")


@pytest.mark.parametrize("text", ["{", "[]", '{"model": 3, "hidden_size": "x", "text_config": 1}'])
def test_broken_records_leave_the_general_advice(text):
    folder = save("engines/a", "llm.engine")
    checkpoint("quantized/a")
    for name in ("config.json", "processed_chat_template.json"):
        (folder / name).write_text(text)
    assert advice(folder).endswith("that it was made from, as a hub id or a folder of safetensors.")


def test_other_folders_are_not_taken_for_its_own():
    save("projects/detector", "model.onnx", config={"hidden_size": 8})
    assert "has no model.safetensors" in advice("projects")
    assert "Convert them" in advice(save("pickled", "model.onnx", "pytorch_model.bin", config=SIZES))
    assert open_source(checkpoint("both", "llm.engine")).config.count("hidden_size") == 1024
