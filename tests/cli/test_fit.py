"""`fleetwing fit` agrees with what loading the model shows, and fetches no weights."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.hub import REPO, mock_hub
from support.quantized_models import fp8_channels, gptq, packed, save_quantized
from support.random_embedders import WIDTH, dense, pooling, save_embedder, save_model, save_modules
from support.random_models import MIXTRAL, save_random_llama
from support.random_vision_models import VOCAB_SIZE, save_random_smolvlm, save_tokenizer

from fleetwing import LLM, system
from fleetwing.measure import fit as estimates


def save(folder, **settings):
    save_random_llama(folder, **{"vocab_size": VOCAB_SIZE} | settings)
    save_tokenizer(folder, "qwen_vl")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("fit"), hidden_size=128, max_position_embeddings=1 << 20)


@pytest.fixture
def fit(fleetwing):
    def fit(*args):
        ran = fleetwing("fit", *args, "--threads", 1, "--json", "fit.json")
        report = json.loads(Path("fit.json").read_text())
        formats = {each["name"]: SimpleNamespace(**each) for each in report["formats"]}
        return SimpleNamespace(**report | ran._asdict() | {"formats": formats})

    return fit


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    with mock_hub({}, tmp_path / "hub", monkeypatch) as server:

        def on_hub(folder):
            files = (file for file in folder.rglob("*") if file.is_file())
            server.files.update({file.relative_to(folder).as_posix(): file.read_bytes() for file in files})
            return server

        yield on_hub


def test_each_format_has_the_weights_and_context_of_a_real_start(fit, folder):
    report = fit(folder, "--memory", "256MiB")
    assert (report.code, report.uses) == (0, ["chat"]) and max(map(len, report.out.splitlines())) < 80
    assert list(report.formats) == ["none", "int8", "int5", "int4"] and "int8 *" in report.out
    for name, each in report.formats.items():
        with LLM(folder, quantization=name, memory="256MiB", threads=1, speculation="off") as llm:
            engine = llm._runtime.engine
            assert (each.weight_bytes, each.default_context) == (
                engine.runner.weight_bytes,
                engine.max_model_len,
            )
        assert (each.download_bytes, each.is_default, each.memory_tokens) == (0, name == "int8", 2048)
        assert each.decode_tokens_per_second > 0 < each.prefill_tokens_per_second


def test_the_longest_context_is_the_last_that_starts(fit, folder, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 200 << 20)
    report = fit(folder, "--quantization", "int8")
    longest = report.formats["int8"].longest_context
    assert longest > report.formats["int8"].default_context and "unless --max-model-len" in report.out
    fits, fails = (
        fit(folder, "--quantization", "int8", "--max-model-len", longest + more) for more in (0, 1)
    )
    assert (fits.code, fails.code, fails.runs) == (0, 1, False) and "no room" in fails.out
    assert fits.formats["int8"].memory_tokens == longest


def test_memory_grows_by_the_keys_and_values(fit, folder, monkeypatch):
    monkeypatch.setattr(system, "resident_memory", lambda: 1)
    short, long = (fit(folder, "--quantization", "int8", "--max-model-len", n) for n in (1024, 2048))
    config = json.loads((folder / "config.json").read_text())
    values = (
        2 * config["num_hidden_layers"] * config["num_key_value_heads"] * 128 // config["num_attention_heads"]
    )
    growth = long.formats["int8"].memory_bytes - short.formats["int8"].memory_bytes
    assert growth == pytest.approx(1024 * values * 2, rel=0.15)  # with the scales


@pytest.mark.parametrize(
    "kind", ["plain", "experts", "vision", gptq(32), packed(32), fp8_channels()], ids=range(6)
)
def test_a_model_on_the_hub_has_the_figures_of_its_download(fit, folder, on_hub, tmp_path, kind):
    own = tmp_path / "own"
    if kind == "vision":
        save_random_smolvlm(own)
    elif isinstance(kind, str):
        save(own, **MIXTRAL if kind == "experts" else {})
    else:
        save_quantized(folder, own, kind)
    hub, flags = on_hub(own), ["--quantization", "none"] * isinstance(kind, str)
    remote, local = fit(REPO, *flags), fit(own, *flags)
    [(name, each)] = remote.formats.items()
    assert (remote.code, "images" in remote.uses) == (0, kind == "vision") and each.decode_tokens_per_second
    assert (name, each.weight_bytes) == ("none" if flags else "as stored", local.formats[name].weight_bytes)
    assert each.download_bytes == sum(map(len, hub.files.values()))
    assert hub.sent["model.safetensors"] == 8 + int.from_bytes(hub.files["model.safetensors"][:8], "little")
    assert not (tmp_path / "hub").exists()


def test_a_disk_without_room_is_named(fit, folder, on_hub, monkeypatch):
    on_hub(folder)
    monkeypatch.setenv("FLEETWING_CACHE", "empty")
    monkeypatch.setattr(estimates, "shutil", SimpleNamespace(disk_usage=lambda path: SimpleNamespace(free=9)))
    remote, local = (fit(model, "--quantization", "int8") for model in (REPO, folder))
    assert remote.code == 1 and "too little for the download" in remote.formats["int8"].problem
    assert local.code == 0 and "lacks room for the packed weights" in local.formats["int8"].warnings[0]


def test_a_model_that_we_do_not_run_says_why(fit, fleetwing, folder):
    config = shutil.copytree(folder, Path("other")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "gpt2"}))
    report = fit("other")
    assert (report.code, report.runs) == (1, False) and "gpt2" in report.problem and "gpt2" in report.err
    assert "Name one model" in fleetwing("fit").error
    assert "exceeds the model's trained context" in fleetwing("fit", folder, "--max-model-len", 1 << 21).error


@pytest.mark.parametrize("files", [1, 2])
def test_weights_that_are_packed_already_need_no_room(fit, folder, monkeypatch, tmp_path, files):
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "ours"))
    if files == 2:  # A small embedder's shortest texts have weights of their own.
        save_embedder(folder := tmp_path / "embedder")
    LLM(folder, quantization="int8", threads=1).close()
    sizes = [file.stat().st_size - 4096 for file in tmp_path.glob("ours/weights/*")]
    monkeypatch.setattr(estimates, "shutil", SimpleNamespace(disk_usage=lambda path: SimpleNamespace(free=9)))
    found = fit(folder, "--quantization", "int8").formats["int8"]
    assert (found.warnings, found.weight_bytes, len(sizes)) == ([], sum(sizes), files)


def test_a_gpu_gets_only_the_figures_that_need_no_weights_on_it(fit, folder, monkeypatch):
    bound = fit(folder, "--quantization", "int8").formats["int8"].weight_bytes
    gpu = SimpleNamespace(
        memory=SimpleNamespace(free=lambda: bound), settings=lambda *args: {"card": "Small"}
    )
    monkeypatch.setattr(estimates, "open_device", lambda config: gpu)
    report = fit(folder, "--device", "cuda")
    assert {name: bool(each.problem) for name, each in report.formats.items()} == {
        "none": True,
        "int8": False,
        "int4": False,
    }
    assert "not in its default format" in " ".join(report.out.split()) and "runs here" not in report.out
    assert not any(each.decode_tokens_per_second or each.memory_bytes for each in report.formats.values())


def test_an_embedder_on_the_hub_has_its_dense_layers(fit, on_hub, tmp_path):
    on_hub(save_modules(save_model(tmp_path / "own"), pooling(), dense(WIDTH, 8)))
    report = fit(REPO, "--quantization", "none")
    assert (report.code, report.runs) == (0, True), report.out
