"""The cache folder stays within its size, and is its owner's alone."""

import os
import stat

import pytest
from backends.running import cpu_runner
from support.random_models import save_random_llama

from fleetwing import LLM, ConfigError
from fleetwing.models import load_model

EARLIER_FILE = "weights/0123456789abcdef-int8-avx2.packed"  # as release 0.1.0 names them
EARLIER_FOLDER = "converted/0123456789abcdef"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    usual = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(usual)


@pytest.fixture
def start(cache, tmp_path):
    def start(seed):
        folder = tmp_path / f"model-{seed}"
        if not folder.exists():
            save_random_llama(folder, seed=seed)
        return cpu_runner(load_model(folder), quantization="none")

    return start


def packed(cache):
    return set(cache.rglob("*.packed"))


def use(start, cache, seed):
    """Gives the files that this adds."""
    before = packed(cache)
    start(seed).close()
    return packed(cache) - before


def leave(path, size=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return path


def open_to_others(*folders):
    paths = (path for folder in folders for path in (folder, *folder.rglob("*")))
    return [path for path in paths if path.stat().st_mode & 0o077]


def test_what_was_used_longest_ago_goes_first(start, cache, monkeypatch):
    [first], _ = use(start, cache, 0), use(start, cache, 1)
    monkeypatch.setenv("FLEETWING_CACHE_SIZE", str(first.stat().st_size * 5 // 2))
    assert not use(start, cache, 0)
    [third] = use(start, cache, 2)
    assert packed(cache) == {first, third}


def test_what_is_in_use_stays_even_beyond_the_cap(start, cache, monkeypatch):
    monkeypatch.setenv("FLEETWING_CACHE_SIZE", "1kB")
    running = start(0)
    [first], [second] = packed(cache), use(start, cache, 1)
    assert packed(cache) == {first, second}
    running.close()
    assert use(start, cache, 2) == packed(cache)


def test_an_earlier_releases_files_count_and_a_strangers_do_not(start, cache, monkeypatch):
    monkeypatch.setenv("FLEETWING_CACHE_SIZE", "1MB")
    earlier = [leave(cache / name, 10**6) for name in (EARLIER_FILE, f"{EARLIER_FOLDER}/model.safetensors")]
    strangers = [leave(cache / name, 10**6) for name in ("weights/my.packed", "converted/mine/a", "notes")]
    modes = [path.stat().st_mode for path in (*strangers, cache / "weights", cache)]
    use(start, cache, 0)
    assert not any(path.exists() for path in earlier)
    assert [path.stat().st_mode for path in (*strangers, cache / "weights", cache)] == modes


def test_a_bad_cap_is_refused(start, monkeypatch):
    monkeypatch.setenv("FLEETWING_CACHE_SIZE", "plenty")
    with pytest.raises(ConfigError, match="FLEETWING_CACHE_SIZE must be a size"):
        start(0)


def test_packed_weights_and_disk_blocks_are_the_owners_alone(cache, tiny_folder, tmp_path):
    with LLM(tiny_folder, threads=1, quantization="none", kv_cache_dir=tmp_path / "kv") as llm:
        llm.pin_prefix(list(range(70))).close()
    assert packed(cache) and any((tmp_path / "kv").iterdir())
    assert open_to_others(cache, tmp_path / "kv") == []


def test_what_an_earlier_release_left_readable_is_closed(cache, tiny_folder, tmp_path):
    leave(cache / EARLIER_FILE)
    leave(cache / EARLIER_FOLDER / "model.safetensors")
    leave(tmp_path / "kv" / f"{'0' * 32}.kv").chmod(0o600)
    LLM(tiny_folder, threads=1, quantization="none", kv_cache_dir=tmp_path / "kv").close()
    assert open_to_others(cache / "weights", cache / "converted", tmp_path / "kv") == []


def test_a_folder_of_everybodys_keeps_its_mode(tiny_folder, tmp_path):
    (shared := tmp_path / "shm").mkdir()
    shared.chmod(0o1777)
    LLM(tiny_folder, threads=1, kv_cache_dir=shared).close()
    assert stat.S_IMODE(shared.stat().st_mode) == 0o1777
