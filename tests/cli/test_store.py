"""`fleetwing list`, `pull` and `rm`, in a home folder of their own."""

import gc
import json
import os
import shutil

import pytest
from filelock import FileLock
from huggingface_hub import scan_cache_dir
from support.hub import COMMITS, REPO, mock_hub
from support.random_models import save_random_llama
from support.random_vision_models import save_tokenizer
from support.stores import private_home, put, put_ollama, put_snapshot, state, tiny_gguf

from fleetwing import LLM
from fleetwing.sources.preview import preview


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return private_home(tmp_path / "home", monkeypatch)


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quants")
    return {name: tiny_gguf(folder / name, seed) for seed, name in enumerate(("t-Q4_0.gguf", "t-Q8_0.gguf"))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_random_llama(tmp_path_factory.mktemp("own"))
    save_tokenizer(folder, "qwen_vl")
    return folder


@pytest.fixture
def hub(home, folder, monkeypatch):
    files = {file.name: file.read_bytes() for file in folder.iterdir()} | {"model.onnx": b"unneeded"}
    with mock_hub(files, home / "hub", monkeypatch) as server:
        yield server


@pytest.fixture
def report(fleetwing, tmp_path):
    def report():
        assert fleetwing("list", "--json", tmp_path / "list.json").code == 0
        return json.loads((tmp_path / "list.json").read_text())

    return report


@pytest.fixture
def listed(report):
    return lambda key="size": {model["name"]: model[key] for model in report()["models"]}


def use(name):
    LLM(name, quantization="none").close()
    gc.collect()  # The weights stay mapped until then.


def packed(home):
    return sorted((home / "ours").glob("weights/*"))


def test_list_says_what_runs_in_80_columns_of_plain_text(fleetwing, home, quants, listed, tmp_path):
    assert "fleetwing pull" in fleetwing("list").out
    store, model = home / ".ollama/models", quants["t-Q4_0.gguf"]
    put_ollama(store, "good/latest", model=model)
    put_ollama(store, f"{'long' * 15}/latest", model=model)
    put_ollama(store, "[red]\x1b]0;x\x07/1", model=tiny_gguf(tmp_path / "odd.gguf", 0, "rwkv9"))
    put_ollama(store, "cut/1", model=model[:-99])
    before, ran = state(store), fleetwing("list")
    assert (ran.code, ran.err) == (0, "") and state(store) == before
    assert all(len(line) <= 80 and line.isprintable() for line in ran.out.split("\n"))
    assert "Ollama, in ~/.ollama/models" in ran.out and f"{'long' * 15}:latest\n" in ran.out
    assert listed("uses")["good:latest"] == ["chat"]
    assert listed("reason")[r"[red]\x1b]0;x\x07:1"] == "unsupported family rwkv9"
    assert listed("reason")["cut:1"].startswith("the file is truncated or damaged")


def test_list_reads_a_model_again_only_once_it_changes(home, quants, listed, monkeypatch):
    file = put(home / ".lmstudio/models/acme/t/t-Q4_0.gguf", quants["t-Q4_0.gguf"])
    assert listed("uses") == {"t:Q4_0": ["chat"]}
    with monkeypatch.context() as patch:
        patch.delattr("fleetwing.models.support.open_local")
        assert listed("uses") == {"t:Q4_0": ["chat"]}
    file.write_bytes(b"GGUF")
    assert listed("uses") == {"t:Q4_0": []}


@pytest.mark.parametrize("has_notes", [True, False])
def test_caches_are_shown_with_their_models(fleetwing, home, quants, report, listed, monkeypatch, has_notes):
    put_snapshot(home / "hub", REPO, quants)
    use(f"{REPO}:Q4_0")
    [file] = packed(home)
    orphan = put(home / "ours/weights/0123456789abcdef-int8-avx2.packed", bytes(7))
    foreign = put(home / "ours/weights/notes.txt", "mine")
    if not has_notes:  # as an earlier release left it
        shutil.rmtree(home / "ours/owners")
    monkeypatch.setattr("fleetwing.sources.digest._REMEMBERED_BYTES", 0)
    monkeypatch.delattr("hashlib.file_digest")
    assert listed("cache_size") == {f"{REPO}:Q4_0": file.stat().st_size, f"{REPO}:Q8_0": 0}
    assert report()["orphans"] == [{"path": str(orphan), "cache_size": 7}]
    assert report()["total_size"] == sum(map(len, quants.values()))
    assert "rm --orphans" in fleetwing("list").out
    assert fleetwing("rm", "--orphans", "--yes").code == 0 and set(packed(home)) == {file, foreign}
    assert fleetwing("rm", "--caches", "--yes").code == 0 and packed(home) == [foreign]
    assert len(listed()) == 2


def test_pull_fetches_what_is_needed_once_and_follows_the_hub(fleetwing, hub, listed, monkeypatch):
    ran = fleetwing("pull", REPO)
    assert ran.code == 0 and f"Pulled {REPO}" in ran.out and "Downloading model.safetensors" in ran.err
    assert ran.out.endswith(f"fleetwing chat --model {REPO}\n") and not hub.sent["model.onnx"]
    hub.sent.clear()
    ran = fleetwing("pull", "tiny")
    assert "already here, and up to date" in ran.out and not hub.sent
    assert (
        ran.err == f"warning: There is no folder tiny here, so it is taken to mean {REPO}, of Hugging Face\n"
    )

    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    hub.files["generation_config.json"] = b"{}"
    ran = fleetwing("pull", REPO)
    assert "a newer revision" in ran.out and f"stays as {REPO}@aaaaaaa" in ran.out
    assert not hub.sent["model.safetensors"]
    assert f"--model {REPO}@refs/pr/1" in fleetwing("pull", REPO, "--revision", "refs/pr/1").out

    hub.refusal = "/", 403, {}
    ran = fleetwing("pull", REPO)
    assert ran.code == 0 and "could not be asked" in ran.err and "up to date" not in ran.out
    hub.requests.clear()
    assert fleetwing("rm", f"{REPO}@aaaaaaa", "-y").code == 0
    assert list(listed("uses").values()) == [["chat"]] * 2 and hub.requests == []


def test_pull_refuses_before_the_weights_and_goes_on_to_the_next(fleetwing, hub, home, quants):
    hub.files["config.json"] = json.dumps({"model_type": "rwkv9"})
    hub.files |= quants
    ran = fleetwing("pull", REPO, f"{REPO}:q8_0")
    assert "rwkv9" in ran.error and not hub.sent["model.safetensors"] and not hub.sent["t-Q4_0.gguf"]
    assert f"Pulled {REPO}:Q8_0" in ran.out
    assert "already here" in fleetwing("pull", f"{REPO}:Q8_0").out
    put_ollama(home / ".ollama/models", "theirs/latest", model=quants["t-Q4_0.gguf"])
    assert "used where it lies" in fleetwing("pull", "theirs").out


def test_rm_asks_first(fleetwing, home, quants, stdin):
    storage = put_snapshot(home / "hub", REPO, quants)
    before = state(storage)
    assert "--yes" in fleetwing("rm", REPO).error
    assert "name a model" in fleetwing("rm", "--yes").error
    assert f"Did you mean {REPO}:Q4_0" in fleetwing("rm", REPO, f"{REPO}:Q4", "--yes").error
    assert "several" in fleetwing("rm", "tiny", "--yes").error
    stdin("\n")
    ran = fleetwing("rm", REPO)
    assert ran.code == 1 and "This frees" in ran.out and "Other programs share" in ran.out
    assert state(storage) == before
    stdin("y\n")
    assert fleetwing("rm", REPO).code == 0 and not storage.exists()


def test_rm_of_a_quant_keeps_all_that_others_need(fleetwing, home, quants, listed):
    copy = {"copy-Q5_0.gguf": quants["t-Q8_0.gguf"], "mmproj-F16.gguf": b"tower"}
    storage = put_snapshot(home / "hub", REPO, quants | copy)
    put_snapshot(home / "hub", REPO, {"t-Q4_0.gguf": quants["t-Q4_0.gguf"]}, "b" * 40, "v1")
    use(f"{REPO}:Q4_0")
    freed = -(-(len(quants["t-Q4_0.gguf"]) + packed(home)[0].stat().st_size) // 1024)
    assert f"Freed {freed} KiB" in fleetwing("rm", f"{REPO}:q4_0", "-y").out and not packed(home)
    assert "Freed 0 KiB" in fleetwing("rm", f"{REPO}:Q8_0", "-y").out
    scanned = scan_cache_dir(home / "hub")
    assert not scanned.warnings and scanned.size_on_disk == sum(map(len, copy.values()))
    assert listed("uses") == {f"{REPO}:Q5_0": ["chat"]}
    assert fleetwing("rm", "tiny", "-y").code == 0 and not storage.exists()


def test_rm_takes_only_our_caches_for_what_is_not_in_the_hub_s_cache(fleetwing, home, quants, folder, report):
    put_ollama(store := home / ".ollama/models", "theirs/latest", model=quants["t-Q4_0.gguf"])
    before = state(store, folder)
    use("theirs")
    use(folder)
    assert [each["path"] for each in report()["own_models"]] == [str(folder)]
    assert "belong to Ollama, and stay" in fleetwing("rm", "theirs", "-y").out and len(packed(home)) == 1
    assert "your own, and stay" in fleetwing("rm", folder, "-y").out and not packed(home)
    assert state(store, folder) == before


def test_rm_leaves_what_a_process_uses(fleetwing, home, quants, listed):
    put_snapshot(home / "hub", REPO, quants)
    with LLM(f"{REPO}:Q4_0"):
        files = packed(home)
        assert "running process" in fleetwing("rm", REPO, "-y").error
        assert "in use" in fleetwing("rm", "--caches", "-y").out
        assert packed(home) == files != [] and len(listed()) == 2


def test_rm_follows_no_link_out_of_the_cache_and_breaks_none_into_it(fleetwing, home, quants, tmp_path):
    own = put(tmp_path / "mine/t-Q5_0.gguf", quants["t-Q4_0.gguf"])
    snapshot = put_snapshot(home / "hub", REPO, quants) / "snapshots" / COMMITS["main"]
    (snapshot / own.name).symlink_to(own)
    assert "Freed 0 KiB" in fleetwing("rm", f"{REPO}:Q5_0", "-y").out
    assert own.exists() and not os.path.lexists(snapshot / own.name)

    moved = put_snapshot(tmp_path / "disk", "acme/moved", quants)
    (home / "hub" / moved.name).symlink_to(moved)
    (theirs := home / ".lmstudio/models/acme/linked").mkdir(parents=True)
    (theirs / "t-Q4_0.gguf").symlink_to(snapshot / "t-Q4_0.gguf")
    before = state(home / "hub", moved)
    assert "does not follow" in fleetwing("rm", "acme/moved:Q4_0", "-y").error
    assert "linked:Q4_0, of LM Studio" in fleetwing("rm", REPO, "-y").error
    assert "no model" in fleetwing("rm", "acme/../../mine", "-y").error
    assert state(home / "hub", moved) == before


@pytest.mark.parametrize("name", ["notes.txt", "blobs/tuned.bin", "snapshots/{}/lora/adapter.json"])
def test_rm_deletes_no_file_that_was_not_downloaded(fleetwing, home, quants, name):
    storage = put_snapshot(home / "hub", REPO, quants)
    own, before = put(storage / name.format(COMMITS["main"]), "mine"), state(storage)
    assert f"{own} is not a download" in fleetwing("rm", REPO, "-y").error and state(storage) == before
    own.rename(storage / ".DS_Store")
    assert fleetwing("rm", REPO, "-y").code == 0 and not storage.exists()


def test_rm_takes_the_copies_of_a_cache_without_links(fleetwing, home, quants):
    file = put(home / "hub/models--acme--copied/snapshots" / COMMITS["main"] / "t-Q4_0.gguf", b"x" * 2048)
    assert "Freed 2 KiB" in fleetwing("rm", "acme/copied", "-y").out and not file.exists()


def test_rm_sees_a_link_that_it_would_break_though_the_blob_stays(fleetwing, home, quants, tmp_path):
    put_snapshot(home / "hub", REPO, quants)
    older = put_snapshot(home / "hub", REPO, quants, "b" * 40, "v1") / "snapshots" / ("b" * 40)
    (theirs := home / ".lmstudio/models/acme").mkdir(parents=True)
    (theirs / "linked").symlink_to(older)
    assert "of LM Studio, is a link" in fleetwing("rm", f"{REPO}@v1:Q4_0", "-y").error
    (theirs / "linked").unlink()
    (tmp_path / "kept.gguf").hardlink_to((older / "t-Q4_0.gguf").resolve())
    assert "This frees 0 KiB" in fleetwing("rm", f"{REPO}:Q4_0", "-y").out


def test_rm_stops_for_a_download_under_way_and_for_a_change_while_it_asks(
    fleetwing, home, quants, monkeypatch
):
    storage = put_snapshot(home / "hub", REPO, quants)
    with FileLock(put(home / "hub/.locks" / storage.name / "123.lock", "")):
        assert "is downloading" in fleetwing("rm", REPO, "-y").error
    newer = {"t-Q5_0.gguf": b"pulled meanwhile"}
    monkeypatch.setattr("fleetwing.cli.remove._is_confirmed", lambda: put_snapshot(home / "hub", REPO, newer))
    assert "changed meanwhile" in fleetwing("rm", REPO).error and len(list(storage.glob("blobs/*"))) == 3


def test_fit_downloads_nothing_for_the_short_name_of_a_partial_download(hub, home):
    put_snapshot(home / "hub", REPO, {"config.json": hub.files["config.json"]})
    before = state(home / "hub")
    with preview("tiny") as [variant]:
        assert variant.download_bytes >= len(hub.files["model.safetensors"])
    assert state(home / "hub") == before
