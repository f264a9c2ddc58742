"""How a name leads to a model's files: paths, split files, folders and the hub."""

import json
import shutil

import pytest
from backends.running import assert_same_bits, cpu_runner, logits_of
from gguf_files.making import rewrite
from gguf_files.test_families import save_vision_model
from huggingface_hub import constants, hf_hub_download
from support.hub import REPO, mock_hub
from support.stores import private_home, put, put_ollama

from fleetwing import LLM, ConfigError, ModelError
from fleetwing.models import fetch_model, load_model
from fleetwing.models.support import local_support
from fleetwing.sources import open_source
from fleetwing.sources.gguf.names import choose_model
from fleetwing.sources.local import local_models

PUBLISHED = [
    *("README.md", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M.q8_0.gguf", "M-IQ4_XS.gguf"),
    *(
        "M-Q4_0.gguf",
        "M-Q4_0_4_4.gguf",
        "M-fp16.gguf",
        "mmproj-M-Q8_0.gguf",
        "imatrix-Q4_0.gguf",
        "._M-Q4_0.gguf",
    ),
    *("BF16/M-BF16-00002-of-00002.gguf", "BF16/M-BF16-00001-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        (PUBLISHED, None, "M-Q4_K_M.gguf"),
        (PUBLISHED, "q4_k_m", "M-Q4_K_M.gguf"),
        (PUBLISHED, "UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        (PUBLISHED, "Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        (PUBLISHED, "Q8_0", "M.q8_0.gguf"),
        (PUBLISHED, "Q4_0", "M-Q4_0.gguf"),
        (PUBLISHED, "FP16", "M-fp16.gguf"),
        (PUBLISHED, "bf16", "BF16/M-BF16-00001-of-00002.gguf"),
        (PUBLISHED, "M-IQ4_XS.gguf", "M-IQ4_XS.gguf"),
        (["M-Q8_0.gguf", "M-F16.gguf"], None, "M-Q8_0.gguf"),
        (["M-Q4_K_M-imat.gguf", "M-Q8_0-imat.gguf", "M.imatrix.gguf"], "Q4_K_M", "M-Q4_K_M-imat.gguf"),
        (["M-NEO-Imatrix-Q4_K_M.gguf"], None, "M-NEO-Imatrix-Q4_K_M.gguf"),
        (["M-Q4_K_M.gguf", "M-Q8_0.gguf", "ggml-model-f16.gguf"], None, "M-Q4_K_M.gguf"),
        (["m-q8_0.gguf", "m-q8_0-00001-of-00002.gguf", "m-q8_0-00002-of-00002.gguf"], "Q8_0", "m-q8_0.gguf"),
        (["model.gguf", "mmproj.gguf"], None, "model.gguf"),
    ],
)
def test_what_a_quant_means(files, quant, expected):
    assert choose_model("a/b", files, quant) == expected


@pytest.mark.parametrize(
    ("files", "quant", "message"),
    [
        (PUBLISHED, "Q4_K", "a/b has no quant Q4_K. Write a/b:NAME, with one of: BF16, IQ4_XS, Q4_0, "),
        (["A-Q4_K_M.gguf", "B-Q8_0.gguf"], None, "several .* one of: A-Q4_K_M.gguf, B-Q8_0.gguf"),
        (["A-Q8_0.gguf", "B-Q8_0.gguf"], "Q8_0", "several .* one of: A-Q8_0.gguf, B-Q8_0.gguf"),
        (["M-Q2_K.gguf", "M-F16.gguf"], None, "several .* one of: F16, Q2_K"),
        (["model.safetensors"], "Q8_0", "has no GGUF model"),
    ],
)
def test_a_name_that_could_mean_none_or_several_lists_them(files, quant, message):
    with pytest.raises(ModelError, match=message):
        choose_model("a/b", files, quant)


def test_a_file_is_known_by_its_content(tmp_path, tiny):
    blob, colon = (shutil.copy(tiny.quantized, tmp_path / name) for name in ("sha256-0a1b", "tiny:latest"))
    digests = {open_source(file).digest() for file in (blob, colon, tiny.quantized)}
    assert len(digests) == 1 and open_source(tiny.f16).digest() not in digests


def test_a_folder_of_quants(tiny):
    folder = tiny.f16.parent
    assert (open_source(folder).path, open_source(f"{folder}:f16").path) == (tiny.quantized, tiny.f16)
    with pytest.raises(ModelError, match="is one file"):
        open_source(f"{tiny.f16}:Q8_0")
    with pytest.raises(ModelError, match=r"The model file absent\.gguf does not exist"):
        open_source("absent.gguf")


def test_a_split_file(tmp_path, convert, tiny):
    convert(tiny.folder, tmp_path / "tiny.gguf", "--split-max-tensors", "8")
    first, second, third = sorted(tmp_path.iterdir())
    expected = logits_of(cpu_runner(load_model(tiny.f16)), [5, 6, 7])
    for given in first, third, tmp_path:
        assert_same_bits(logits_of(cpu_runner(load_model(given)), [5, 6, 7]), expected)
    with pytest.raises(
        ModelError, match=r"is part 1 of 3 of a model, so its name must end in -00001-of-00003"
    ):
        open_source(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"{third.name} is truncated"):
        open_source(first)
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} is missing. It is one of the 3 parts"):
        open_source(first)


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny):
    files = {"tiny-Q4_K_M.gguf": tiny.quantized.read_bytes(), "tiny-F16.gguf": tiny.f16.read_bytes()}
    with mock_hub(files | {"README.md": "hello"}, tmp_path / "cache", monkeypatch) as server:
        yield server


def cached(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").glob("*/snapshots/**/*.gguf"))


def test_only_the_quant_is_downloaded_and_only_once(hub, tmp_path):
    assert open_source(f"{REPO}:f16").path.name == "tiny-F16.gguf"
    assert cached(tmp_path) == ["tiny-F16.gguf"] == [*hub.sent]
    assert open_source(REPO).path.name == "tiny-Q4_K_M.gguf"  # and not the one that happens to be here
    hub.requests.clear()
    assert [open_source(name).path.name for name in (REPO, f"{REPO}:F16")] == cached(tmp_path)[::-1]
    assert hub.requests == []


def test_a_quant_that_another_tool_fetched_runs_offline(hub, tmp_path, monkeypatch):
    hf_hub_download(REPO, "tiny-F16.gguf", cache_dir=tmp_path / "cache", revision="a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_source(f"{REPO}:F16", "a" * 40).path.name == "tiny-F16.gguf"


def test_what_cannot_run_is_refused_from_its_header_on_the_hub(hub, tmp_path, tiny):
    other = rewrite(tiny.f16, tmp_path / "other.gguf", metadata={"general.architecture": "rwkv7"})
    hub.files["tiny-Q2_K.gguf"] = other.read_bytes()
    with pytest.raises(ModelError, match="rwkv7"):
        open_source(f"{REPO}:Q2_K")
    with pytest.raises(ConfigError, match="max_model_len"):
        LLM(f"{REPO}:F16", max_model_len=1 << 20)
    assert cached(tmp_path) == [] and max(hub.sent.values()) <= 1 << 20 < other.stat().st_size


def test_parts_in_a_folder_and_one_tower_are_downloaded(hub, tmp_path, convert):
    _, _, tower = save_vision_model(tmp_path, convert, "SmolVLM")
    convert(tmp_path / "folder", tmp_path / "parts/seer-F16.gguf", "--split-max-tensors", "20")
    parts = {f"F16/{part.name}": part.read_bytes() for part in sorted((tmp_path / "parts").iterdir())}
    hub.files = parts | dict.fromkeys(("mmproj-F32.gguf", "mmproj-F16.gguf"), tower.read_bytes())
    open_source(f"{REPO}:F16", is_draft=True)
    assert len(cached(tmp_path)) == len(parts) == 2
    for _ in range(2):
        hub.requests.clear()
        assert [file.name for file in fetch_model(f"{REPO}:F16").weight_files()][2:] == ["mmproj-F16.gguf"]
    assert len(cached(tmp_path)) == 3 and hub.requests == []
    files = fetch_model(f"{REPO}:F16").weight_files()
    for name in f"{files[2].parent}:F16", files[1]:  # The same layout works as a folder.
        assert open_source(name).weight_files() == files


def test_a_manifest_names_the_tower_in_ollama_s_store_and_llama_cpp_s_cache(tmp_path, convert, monkeypatch):
    _, file, tower = save_vision_model(tmp_path, convert, "SmolVLM")
    home = private_home(tmp_path / "home", monkeypatch)
    put_ollama(home / ".ollama/models", "seer/latest", model=file.read_bytes(), projector=tower.read_bytes())
    put(home / ".cache/llama.cpp/acme_repo_seer-F16.gguf", file.read_bytes())
    put(home / ".cache/llama.cpp/acme_repo_mmproj-F16.gguf", tower.read_bytes())
    listed = {"ggufFile": {"rfilename": "seer-F16.gguf"}, "mmprojFile": {"rfilename": "mmproj-F16.gguf"}}
    put(home / ".cache/llama.cpp/manifest=acme=repo=latest.json", json.dumps(listed))
    size = file.stat().st_size + tower.stat().st_size
    found = [(model.name, model.size, local_support(model).uses) for model in local_models()]
    assert found == [(name, size, ("chat", "images")) for name in ("seer:latest", "acme_repo_seer-F16")]
