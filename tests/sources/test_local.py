"""Other programs' models are found where they lie, and open by the names that they are listed under."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from support.stores import private_home, put, put_ollama, put_snapshot, state, tiny_gguf

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.sources import open_source
from fleetwing.sources.local import local_models


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return private_home(tmp_path / "home", monkeypatch)


@pytest.fixture
def store(home):
    return home / ".ollama/models"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def problems():
    return {each.name: each.problem for each in local_models()}


def test_each_listed_name_opens_its_own_model_and_changes_nothing(home, store, model, monkeypatch):
    put_snapshot(
        home / "hub", "acme/tiny", {"tiny-Q4_0.gguf": model, "a/x-Q8_0.gguf": model, "y-Q8_0.gguf": model}
    )
    put_snapshot(home / "hub", "acme/tiny", {"tiny-Q4_0.gguf": model}, "b" * 40, "v1")
    put_snapshot(home / "hub", "acme/tiny", {"tiny-Q4_0.gguf": model}, "c" * 40, None)
    for name in ("llama3.2/3b", "acme/tiny/Q4_0", "hf.co/acme/tiny/Q4_0", "twice/latest"):
        put_ollama(store, name, model=model)
    put_ollama(home / "service", "twice/latest", model=model)
    put_ollama(home / "chosen", "chosen/1b", model=model)
    put(home / ".lmstudio/models/acme/tiny/tiny-Q4_0.gguf", model)
    put(home / ".cache/lm-studio/models/acme/older/older-Q4_0.gguf", model)
    put(home / ".lmstudio-home-pointer", f"{home / 'pointed'}\n")
    put(home / "pointed/settings.json", json.dumps({"downloadsFolder": str(home / "disk")}))
    put(home / "disk/acme/moved/\x1b[2J.gguf", model)
    put(home / "llama/acme_flat_flat-Q4_0.gguf", model)
    put_snapshot(home / "llama", "acme/newer", {"newer-Q4_0.gguf": model})
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "chosen"))
    monkeypatch.setenv("LLAMA_CACHE", str(home / "llama"))
    before = state(home)

    models = local_models()
    assert [each.name for each in models] == [
        *("acme/tiny:a/x-Q8_0.gguf", "acme/tiny:Q4_0", "acme/tiny:y-Q8_0.gguf"),
        *("acme/tiny@v1:Q4_0", "acme/tiny@ccccccc:Q4_0"),
        *("chosen:1b", "hf.co/acme/tiny:Q4_0", "ollama:acme/tiny:Q4_0", "llama3.2:3b"),
        *("ollama:twice:latest", "ollama2:twice:latest"),
        *(
            r"moved:\x1b[2J.gguf",
            "lmstudio:acme/tiny:Q4_0",
            "older:Q4_0",
            "newer:Q4_0",
            "acme_flat_flat-Q4_0",
        ),
    ]
    for each in models:
        assert open_source(each.name).path == each.path and each.size == len(model)
    assert state(home) == before


def test_a_model_of_ollama_s_answers_as_its_file_does(home, store, model):
    put_ollama(store, "llama3.2/3b", model=model, template="{{ .Prompt }}", license="free")
    before, answers = state(store), []
    for name in ("llama3.2", put(home / "tiny.gguf", model)):
        with LLM(name) as llm:
            answers.append(
                llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=5))[0]
                .outputs[0]
                .token_ids
            )
    assert answers[0] == answers[1] and state(store) == before


def test_ollama_s_newer_manifests_win_and_a_list_gives_its_gguf_model(store, model):
    def read(name, **layers):
        manifest = json.loads((file := put_ollama(store, name, **layers)).read_text())
        file.unlink()
        return manifest

    def stored(manifest):
        digest = hashlib.sha256((text := json.dumps(manifest)).encode()).hexdigest()
        put(store / f"blobs/sha256-{digest}", text)
        return {
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "digest": f"sha256:{digest}",
        }

    def link(name, manifest):
        (path := store / "manifests-v2/ollama.com/library" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(store / "blobs" / stored(manifest)["digest"].replace(":", "-"))

    old, new = (read("x/1", model=model + end) for end in (b"old", b"new"))
    absent = {"digest": "sha256:" + "0" * 64, "runner": "mlx"}
    link("plain/1", new)
    link("both/1", {"manifests": [absent, old | {"runner": "ggml"}, stored(new) | {"runner": "llamacpp"}]})
    link("none/1", {"manifests": [absent]})
    put_ollama(store, "both/1", model=model + b"old")
    put_ollama(store, f"llamacpp/{'a' * 64}", model=model + b"new")
    put_ollama(store, "kept/1").write_text(json.dumps(new | {"layers": [*new["layers"], stored(old)]}))
    assert problems() == {"both:1": None, "kept:1": None, "none:1": "partial download", "plain:1": None}
    assert all(open_source(name).path.read_bytes().endswith(b"new") for name in ("both", "kept", "plain"))
    assert local_models()[0].size == 2 * len(model + b"old")


def test_a_name_that_could_be_a_missing_folder_warns_of_what_runs(home, model, caplog):
    put(home / ".cache/llama.cpp/tuned.gguf", model)
    open_source("tuned")
    assert [(each.levelname, "of llama.cpp" in each.message) for each in caplog.records] == [
        ("WARNING", True)
    ]
    open_source("llamacpp:tuned")
    assert [each.levelname for each in caplog.records].count("WARNING") == 1
    for path in ("./tuned", "tuned/", "tuned.gguf", Path("tuned")):
        with pytest.raises(ModelError, match="does not exist"):
            open_source(path)


def test_a_modelfile_s_system_prompt_and_sampling_are_defaults(store, model):
    system = 'Say "{{ é }}" \\n\n%} 🙂'
    params = json.dumps({"temperature": 0.3, "top_k": 7, "repeat_penalty": 1.2, "stop": ["a"], "num_ctx": 8})
    put_ollama(store, "plain/latest", model=model)
    put_ollama(store, "mario/latest", model=model, system=system, params=params)
    source, question = open_source("mario"), {"role": "user", "content": "Hi"}
    assert ChatTemplate(source).render([question]) == f"system: {system}\nuser: Hi\nassistant:"
    assert ChatTemplate(source).render([{"role": "system", "content": "Own"}]) == "system: Own\nassistant:"
    generation = GenerationConfig.load(source)
    assert generation.sampling_for(SamplingParams()) == (0.3, 7, 1.0, 0.0, 1.2, 64)
    assert generation.sampling_for(SamplingParams(repeat_last_n=5)).repeat_last_n == 5
    assert generation.sampling_for(SamplingParams(repetition_penalty=1.1)).repeat_last_n is None
    assert generation.sampling_for(SamplingParams(repeat_last_n=-1))[-2:] == (1.2, None)
    # Where the model's penalty does nothing, its window must not limit the request's.
    for stated, used in {
        (1.2, 8): (1.2, 8),
        (1.2, -1): (1.2, None),
        (1.2, 0): (1, None),
        (1, 8): (1, None),
    }.items():
        params = json.dumps(dict(zip(("repeat_penalty", "repeat_last_n"), stated, strict=True)))
        put_ollama(store, "other/latest", model=model, params=params)
        other = GenerationConfig.load(open_source("other"))
        assert other.sampling_for(SamplingParams(presence_penalty=1.5))[-2:] == used
    assert not generation.defaults.stop_strings
    assert source.digest() != open_source("plain").digest()


def test_what_ollama_would_run_otherwise_is_refused(home, store, model):
    put_ollama(store, "tuned/1", model=model, adapter=b"GGUF")
    put_ollama(store, "far/cloud", config=json.dumps({"remote_host": "https://example.invalid"}))
    put_ollama(store, "mlx/1", tensor=b"values")
    put_ollama(store, "novel/1", model=model, steering=b"new")
    manifest = put_ollama(store, "lost/1", model=b"lost")
    (store / "blobs" / json.loads(manifest.read_text())["layers"][0]["digest"].replace(":", "-")).unlink()
    outside = {"mediaType": "application/vnd.ollama.image.model", "digest": "../../../tiny.gguf"}
    put(home / "tiny.gguf", model)
    damaged = ["{", "[]", '{"layers": 3}', '{"layers": [{}]}', "[" * 10**5, json.dumps({"layers": [outside]})]
    for number, text in enumerate(damaged):
        put(manifest.parents[1] / "bad" / str(number), text)
    os.mkfifo(manifest.parents[1] / "bad/6")
    assert problems() == {f"bad:{number}": "damaged manifest" for number in range(7)} | {
        "tuned:1": "has an adapter layer",
        "far:cloud": "a cloud model",
        "mlx:1": "not GGUF",
        "novel:1": "unknown layer steering",
        "lost:1": "missing or unreadable blob",
    }
    for name, problem in problems().items():
        with pytest.raises(ModelError, match=problem):
            open_source(name)


def test_a_name_means_a_path_then_a_hub_id_and_never_two_models(home, store, model, tmp_path):
    for name in ("qwen/4b", "qwen/8b", "phi/latest", "phi/mini", "acme/solo/latest", "gpt2/latest"):
        put_ollama(store, name, model=model + name.encode())
    put_snapshot(home / "hub", "gpt2", {"gpt2-Q4_0.gguf": model})
    put_snapshot(home / "hub", "acme/Short", {"short-Q4_0.gguf": model})
    assert open_source("PHI").path == open_source("phi:latest").path != open_source("phi:mini").path
    assert open_source("short").path.name == "short-Q4_0.gguf"
    assert open_source("gpt2:Q4_0").path.name == "gpt2-Q4_0.gguf" and "ollama:gpt2:latest" in problems()
    for name, message in {
        "qwen": "could mean several models. Write one of: qwen:4b, qwen:8b",
        "qwen:4": "Did you mean qwen:4b or qwen:8b",
        "absent:4b": "get it with `ollama pull`",
        "acme/solo": "HF_HUB_OFFLINE.* Did you mean ollama:acme/solo:latest",
    }.items():
        with pytest.raises(ModelError, match=message):
            open_source(name)
    with pytest.raises(ModelError, match="applies to a hub id"):
        open_source("phi", "v1")
    own = put(tmp_path / "phi/phi-Q4_0.gguf", model)
    assert open_source("phi").path.resolve() == own and "ollama:phi:mini" in problems()


def test_parts_and_towers_count_with_their_model_and_unfinished_downloads_show(home):
    files = {
        "m-Q4_0-00001-of-00002.gguf": b"1",
        "m-Q4_0-00002-of-00002.gguf": b"22",
        "mmproj-F16.gguf": b"4444",
    }
    storage = put_snapshot(home / "hub", "acme/m", files | {"m-Q8_0-00002-of-00002.gguf": b"8" * 8})
    put(storage / "blobs/123.incomplete", bytes(16))
    put(
        put_snapshot(home / "hub", "acme/cut", {"config.json": b"{}"}, ref=None) / "blobs/1.incomplete", "abc"
    )
    put_snapshot(home / "hub", "acme/onnx", {"config.json": b"{}", "model.onnx": b"x"})
    put(home / "hub/models--acme--junk/snapshots", "a file")
    put(home / ".lmstudio/models/acme/apple/model.safetensors", "x")
    put(home / ".lmstudio/models/acme/slow/downloading_slow.gguf.part", "xy")
    put(home / ".cache/llama.cpp/slow-Q4_0.gguf.downloadInProgress", "xyz")
    assert {each.name: (each.size, each.problem) for each in local_models()} == {
        "acme/m:Q4_0": (7, None),
        "acme/m:Q8_0": (12, "partial download"),
        "acme/m@partial": (16, "partial download"),
        "acme/cut": (5, "partial download"),
        "acme/onnx": (3, "no safetensors or GGUF"),
        "apple": (1, "MLX format"),
        "slow@partial": (2, "partial download"),
        "slow-Q4_0": (3, "partial download"),
    }
