"""sentence-transformers' files: what is refused, what is downloaded, and what counts in a model's digest."""

import json
import shutil

import pytest
from huggingface_hub import constants
from support.hub import REPO, mock_hub
from support.random_embedders import (
    NORMALIZE,
    WIDTH,
    dense,
    edit_json,
    pooling,
    save_model,
    save_modules,
    write_json,
)
from support.random_models import save_random_llama

from fleetwing import ModelError
from fleetwing.models import load_model
from fleetwing.sources import open_source
from fleetwing.sources.digest import model_digest

SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_modules(
        save_model(tmp_path_factory.mktemp("bert")), pooling("cls"), dense(WIDTH, 32), NORMALIZE
    )


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (SETTINGS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (SETTINGS, {"model_type": "MultiVectorEncoder"}, "MultiVectorEncoder"),
        (SETTINGS, {"model_type": "CrossEncoder"}, "no single score"),
        (SETTINGS, {"prompts": {"query": "q"}, "default_prompt_name": "other"}, "default_prompt_name"),
        (SETTINGS, {"prompts": ["q"]}, "prompts"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (TRANSFORMER, {"query_length": 32}, "query_length"),
        (TRANSFORMER, {"config_args": {"num_hidden_layers": 1}}, "config_args"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (
            TRANSFORMER,
            {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}},
            "pooler_output",
        ),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "median"]}, "1_Pooling/config.json.*median"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/config.json", {"out_features": 16}, "2_Dense.linear.weight has shape"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"model_type": "nomic_bert", "architectures": None, "moe_every_n_layers": 2}, "moe_"),
    ],
)
def test_settings_that_would_be_run_wrongly_are_refused(folder, file, change, message):
    edit_json(folder / file, **change)
    with pytest.raises(ModelError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, {"type": "sentence_transformers.models.Router"}, "models.Router"),
        (0, {"path": "0_Transformer"}, "subfolder"),
        (1, {"type": "custom_st.Pooling"}, "custom_st.Pooling"),
        (1, {"type": "sentence_transformers.models.Dense"}, "Dense, Dense, Normalize after"),
        (1, {"path": "elsewhere"}, "no elsewhere/config.json"),
        *(
            (1, {"path": path}, "not a folder inside")
            for path in ("../model/1_Pooling", "/1_Pooling", "a\\..", 1)
        ),
    ],
)
def test_modules_that_cannot_run_are_refused(folder, index, change, message):
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= change
    write_json(folder / "modules.json", modules)
    with pytest.raises(ModelError, match=message):
        load_model(folder)


def test_pickled_dense_weights_are_refused(folder):
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(ModelError, match=r"no 2_Dense/model.safetensors, and pickled"):
        load_model(folder)


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"BertForSequenceClassification.*3 labels"):
        load_model(save_model(tmp_path, "bert", "classifier", num_labels=3))


def test_the_limit_is_the_modules_or_else_the_tokenizers_and_may_be_raised(folder):
    edit_json(folder / "tokenizer_config.json", model_max_length=100)
    assert [load_model(folder, max_model_len=n).trained_context for n in (None, 220, 999)] == [200, 220, 256]
    write_json(folder / TRANSFORMER, {})
    assert load_model(folder).trained_context == 100


@pytest.mark.parametrize(
    ("modules", "config", "named"),
    [
        ([("WeightedLayerPooling", {})], {}, "WeightedLayerPooling"),
        ([pooling(), dense(WIDTH, 8)], {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ],
)
def test_a_model_with_a_head_generates_though_it_cannot_pool(tmp_path, caplog, modules, config, named):
    program = load_model(save_modules(save_random_llama(tmp_path, **config), *modules)).program
    assert program.head and not program.pooling
    assert "cannot embed or rerank" in caplog.text and named in caplog.text


def test_a_module_with_broken_weights_stops_only_the_pooling(folder, tmp_path, caplog):
    both = save_modules(save_random_llama(tmp_path / "both"), pooling(), dense(WIDTH, 8))
    for each in (folder, both):
        (each / "2_Dense/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert load_model(both).program.head and "Git LFS pointer" in caplog.text
    with pytest.raises(ModelError, match="Git LFS pointer"):
        load_model(folder)


def test_each_file_counts_in_the_digests_and_only_with_a_list_of_modules(folder):
    def digests():
        source = open_source(folder)
        return source.digest(), source.checkpoint().digest()

    seen = [digests()]
    for name in ("modules.json", SETTINGS, TRANSFORMER, "1_Pooling/config.json", "2_Dense/config.json"):
        (folder / name).write_text((folder / name).read_text() + " ")
        seen.append(digests())
    weights = folder / "2_Dense/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    seen.append(digests())
    assert len({digest for pair in seen for digest in pair}) == 2 * len(seen)
    (folder / "modules.json").unlink()
    assert digests()[1] == model_digest([folder / "config.json"], [folder / "model.safetensors"])


def served(folder, tmp_path, monkeypatch):
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return mock_hub(
        files | {"2_Dense/pytorch_model.bin": "", "onnx/config.json": ""}, tmp_path / "hub", monkeypatch
    )


def forget(snapshot, *names):
    """Leaves a snapshot as a tool would that never asked for these files."""
    for name in names:
        for part in ("snapshots", ".no_exist"):
            (snapshot.parents[1] / part / snapshot.name / name).unlink(missing_ok=True)


@pytest.mark.parametrize(
    "name", ["modules.json", SETTINGS, "1_Pooling/config.json", "2_Dense/model.safetensors"]
)
def test_a_snapshot_gets_its_files_or_does_not_run(folder, tmp_path, monkeypatch, name):
    with served(folder, tmp_path, monkeypatch) as hub:
        source = load_model(REPO).source
        assert source.digest() == open_source(folder).digest()
        assert not any(path.endswith(".bin") or "onnx" in path for _, path in hub.requests)
        forget(source.path, name)
        with monkeypatch.context() as patch, pytest.raises(ModelError, match=f"without any {name}"):
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            load_model(REPO)
        assert load_model(REPO).source.pooling() == source.pooling()
        hub.requests.clear()
        assert load_model(REPO).program.pooling.width == 32 and hub.requests == []


@pytest.mark.parametrize("head", ["causal", None])
def test_only_a_decoder_without_a_head_asks_for_the_files(tmp_path, monkeypatch, head):
    """The last release cached both kinds without them."""
    folder = save_model(tmp_path / "model", "qwen3", head)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    with served(folder if head else save_modules(folder, pooling("lasttoken")), tmp_path, monkeypatch) as hub:
        forget(load_model(REPO).source.path, "modules.json", SETTINGS, TRANSFORMER)
        hub.requests.clear()
        program = load_model(REPO).program
        assert bool(hub.requests) == bool(program.pooling) == (head is None)
