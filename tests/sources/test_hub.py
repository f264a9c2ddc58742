import io
import json
import shutil
import time

import pytest
from huggingface_hub import constants, try_to_load_from_cache
from support.hub import COMMITS, DRAFT, REPO, Hub, mock_hub
from support.random_models import CONFIG

from fleetwing import LLM, ConfigError, ModelError
from fleetwing.cli.main import main
from fleetwing.sources import open_source
from fleetwing.sources.huggingface import HuggingFaceSource

NEEDED = {
    "config.json": "{}",
    "generation_config.json": "{}",
    "tokenizer.json": "{}",
    "tokenizer_config.json": "{}",
    "chat_template.jinja": "hello",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}),
    "1.safetensors": "first",
    "2.safetensors": "second",
}
UNNEEDED = [
    "consolidated.safetensors",
    "original/config.json",
    "onnx/model.onnx",
    "pytorch_model.bin",
    "run.py",
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(NEEDED | dict.fromkeys(UNNEEDED, "unneeded"), tmp_path / "cache", monkeypatch) as server:
        yield server


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_only_needed_files_are_downloaded_and_only_once(hub, tmp_path):
    folder = open_source(REPO).path
    assert contents(folder) == NEEDED
    assert try_to_load_from_cache(REPO, "config.json", tmp_path / "cache") == str(folder / "config.json")
    hub.requests.clear()
    assert open_source(REPO).path == open_source(REPO, COMMITS["main"]).path == folder
    assert hub.requests == []


@pytest.fixture
def bare_snapshot(hub):
    """As a tool that needs neither file would leave it."""
    folder = open_source(REPO).path
    shutil.rmtree(folder.parents[1] / ".no_exist")
    for name in ("generation_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    hub.requests.clear()
    return folder


def test_another_tools_snapshot_is_filled_in_once(hub, bare_snapshot):
    assert contents(open_source(REPO).path) == NEEDED
    assert not any("safetensors" in path or "main" in path for _, path in hub.requests)
    hub.requests.clear()
    assert open_source(REPO).path == bare_snapshot and hub.requests == []


def test_offline_it_runs_with_a_warning(bare_snapshot, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_source(REPO).path == bare_snapshot
    assert "has no generation_config.json or" in caplog.text


@pytest.mark.parametrize(("config", "is_needed"), [({"added_tokens_decoder": {}}, False), ({}, True)])
def test_a_snapshot_without_added_tokens_needs_the_hub_only_if_they_are_read(hub, config, is_needed):
    """Release 0.1.0 did not fetch that file, which Qwen's repositories have."""
    hub.files |= {"tokenizer_config.json": json.dumps(config), "added_tokens.json": "{}"}
    folder = open_source(REPO).path
    whole = HuggingFaceSource(folder).digest()
    (folder / "added_tokens.json").unlink()
    hub.requests.clear()
    assert open_source(REPO).digest() == whole
    assert bool(hub.requests) == is_needed


def test_a_cached_listing_saves_asking(hub, bare_snapshot):
    listing = bare_snapshot.parents[1] / "trees" / f"{bare_snapshot.name}.json"
    listing.parent.mkdir(exist_ok=True)
    listing.write_text(json.dumps({"files": {name: {} for name in contents(bare_snapshot)}}))
    assert open_source(REPO).path == bare_snapshot and hub.requests == []
    listing.write_text(json.dumps({"files": {name: {} for name in NEEDED}}))
    assert contents(open_source(REPO).path) == NEEDED


def test_revisions_are_kept_apart(hub):
    assert open_source(REPO, "refs/pr/1").path.name == COMMITS["refs/pr/1"]
    assert open_source(REPO).path.name == COMMITS["main"]
    hub.requests.clear()
    assert open_source(REPO, "refs/pr/1").path.name == COMMITS["refs/pr/1"]
    assert hub.requests == []


def test_hf_home_places_the_cache(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.delenv("HUGGINGFACE_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    assert open_source(REPO).path.is_relative_to(tmp_path / "home" / "hub")


@pytest.mark.parametrize("failing", ["chat_template.jinja", "2.safetensors"])
def test_an_interrupted_download_is_completed(hub, failing):
    hub.failing = failing
    with pytest.raises(ModelError, match="try again"):
        open_source(REPO, COMMITS["main"])
    hub.failing = None
    assert contents(open_source(REPO, COMMITS["main"]).path) == NEEDED
    fetched = [
        path.rpartition("/")[2] for verb, path in hub.requests if verb == "GET" and "/resolve/" in path
    ]
    assert sorted(fetched) == sorted([*NEEDED, failing])


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    hub.token = "hf_member"
    with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
        open_source(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    assert contents(open_source(REPO).path) == NEEDED


def test_unknown_ids_and_revisions_are_named(hub):
    with pytest.raises(ModelError, match="acme/typo is neither a folder here nor a model on the hub"):
        open_source("acme/typo")
    with pytest.raises(ModelError, match="no revision 'v9'"):
        open_source(REPO, "v9")
    with pytest.raises(ModelError, match="not a branch"):
        open_source(REPO, "../main")


@pytest.mark.parametrize("where", ["/api", f"/{REPO}/resolve"])
@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, None, "HF_TOKEN"),
        (403, None, "HF_TOKEN"),
        (403, "GatedRepo", "is gated"),
        (429, None, "Wait"),
        (503, None, "try again later"),
    ],
)
def test_a_refusal_gives_the_hubs_own_reason(hub, monkeypatch, where, status, code, advice):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client tries some again.
    reason = "Your organization forbids this"
    headers = {"X-Error-Message": reason} | ({"X-Error-Code": code} if code else {})
    hub.refusal = where, status, headers, json.dumps({"error": reason}).encode()
    with pytest.raises(ModelError, match=advice) as raised:
        open_source(REPO)
    message = str(raised.value)
    assert f"{status}: {reason}" in message and "network" not in message and "\n" not in message


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")  # Permissions would not stop root.
    with pytest.raises(ModelError, match="Set HF_HOME to a folder"):
        open_source(REPO)


def test_a_map_is_downloaded_only_if_the_config_asks_for_it(hub):
    hub.files["vocab_map.safetensors"] = "ids"
    assert "vocab_map.safetensors" not in contents(open_source(REPO).path)
    hub.files["config.json"] = json.dumps({"reduced_vocab_size": 3})
    assert "vocab_map.safetensors" in contents(open_source(REPO, "refs/pr/1").path)


SMOL_360M = CONFIG | {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "vocab_size": 49152,
}
SMOL_360M |= {"num_attention_heads": 15, "num_key_value_heads": 5, "max_position_embeddings": 8192}


def weights_asked_for(hub):
    return [path for _, path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "200MiB"}, "Give it more memory"),
        ({"memory": "600MiB", "max_model_len": 8192}, "At most max_model_len"),
        ({"memory": "600MiB", "kv_cache_tokens": 8192}, "kv_cache_tokens=8192 needs"),
        ({"memory": "800MiB", "draft_model": DRAFT}, "draft 3"),
        ({"max_model_len": 9000}, "trained context"),
        ({"attention_window": 9000}, "trained on"),
        ({"edge_first_layers": 31}, "leave none"),
        ({"speculation": "eagle"}, "needs a draft_model"),
        ({"device": "cuda"}, "no NVIDIA GPU"),
        ({"chat_template": "absent.jinja"}, "no file absent.jinja"),
        ({"vocab_map": "absent"}, "absent is missing"),
        ({"adapters": {"a": "absent"}}, "no adapter"),
    ],
)
def test_settings_that_cannot_work_are_refused_from_the_config_alone(hub, options, message):
    hub.files["config.json"] = json.dumps(SMOL_360M)
    with pytest.raises((ConfigError, ModelError), match=message):
        LLM(REPO, **options)
    assert not weights_asked_for(hub)


@pytest.mark.parametrize("command", ["run", "run --replicas 2", "chat"])
def test_so_do_the_commands(hub, tmp_path, capsys, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
    hub.files["config.json"] = json.dumps(SMOL_360M)
    (tmp_path / "in.json").write_text('{"requests": [{"messages": [{"role": "user", "content": "Hi"}]}]}')
    files = [str(tmp_path / "in.json"), "-o", str(tmp_path / "out.json")] if "run" in command else []
    assert main([*command.split(), *files, "-m", REPO, "--memory", "200MiB"]) == 1
    assert "Give it more memory" in capsys.readouterr().err and not weights_asked_for(hub)


def test_a_quantized_checkpoint_is_refused_only_below_four_bits_a_weight(hub):
    hub.files["config.json"] = json.dumps(
        SMOL_360M | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    )
    with pytest.raises(ConfigError, match=r"weights alone take at least 172\.5 MiB"):
        LLM(REPO, memory="170MiB")
    assert not weights_asked_for(hub)
    with pytest.raises(ModelError, match="damaged"):
        LLM(REPO, memory="400MiB")


def test_a_lost_connection_is_explained(hub, monkeypatch):
    monkeypatch.setattr(Hub, "do_GET", lambda handler: None)
    with pytest.raises(ModelError, match="Check the network"):
        open_source(REPO)


def test_offline_mode_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE forbids"):
        open_source(REPO)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["config.json", "pytorch_model.bin"], "Convert them to safetensors"),
        (
            ["config.json", "llm.engine", "embedding.safetensors"],
            "TensorRT engine.*Pass the Hugging Face model",
        ),
        (["model.safetensors"], r"no config\.json"),
        (["config.json", "training_args.bin"], r"no model\.safetensors"),
    ],
)
def test_other_formats_are_refused_before_any_download(hub, tmp_path, names, message):
    hub.files = dict.fromkeys(names, "")
    for name in names:
        (tmp_path / name).touch()
    for model in (REPO, tmp_path):
        with pytest.raises(ModelError, match=message):
            open_source(model)
    assert not any("/resolve/" in path for _, path in hub.requests)


def test_another_family_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = json.dumps({"model_type": "mamba"})
    with pytest.raises(ModelError, match="mamba"):
        LLM(REPO)
    assert not [path for _, path in hub.requests if "safetensors" in path]


def test_an_id_without_its_owner_is_explained(hub):
    with pytest.raises(ModelError, match="OWNER/NAME, and tiny has no owner"):
        open_source("tiny")


def test_folders_never_reach_the_hub(hub, tmp_path, monkeypatch):
    folder = tmp_path / REPO
    folder.mkdir(parents=True)
    for name in ("config.json", "model.safetensors", "q4.gguf"):
        (folder / name).touch()
    monkeypatch.chdir(tmp_path)
    assert open_source(REPO).path.resolve() == open_source(folder).path.resolve() == folder.resolve()
    for model, revision, message in [
        (folder, "main", "is a folder"),
        (folder / "q4.gguf", None, "is truncated"),
        (folder / "model.safetensors", None, "Pass the folder"),
        (tmp_path / "absent", None, "does not exist"),
        ("./absent", None, "does not exist"),
    ]:
        with pytest.raises(ModelError, match=message):
            open_source(model, revision)
    with pytest.raises(ConfigError, match="hub id, a folder or a GGUF file"):
        open_source("")
    assert hub.requests == []
