"""Packed weights are kept on disk, and trusted only while they are right."""

import errno
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from backends.running import assert_same_bits, cpu_runner, logits_of
from support.random_models import save_random_llama

from fleetwing import ConfigError
from fleetwing.backends.cpu import loading, weight_cache
from fleetwing.models import load_model

HEADER_BYTES = 4096


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return save_random_llama(tmp_path / "model")


def answer(folder, windows=None, **options):
    return logits_of(cpu_runner(load_model(folder, windows), **{"quantization": "int8"} | options), [5, 6, 7])


def files_in(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file() and path.parent.name != "owners")


def flipped(content, index):
    changed = bytearray(content)
    changed[index] ^= 1
    return changed


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_second_start_maps_the_file_and_reads_no_tensor(cache, folder, monkeypatch, quantization):
    first = answer(folder, quantization=quantization)
    [file] = files_in(cache)
    monkeypatch.delattr("fleetwing.sources.checkpoint.Checkpoint.read")
    runner = cpu_runner(load_model(folder), quantization=quantization)
    assert_same_bits(logits_of(runner, [5, 6, 7]), first)
    assert file.stat().st_size == HEADER_BYTES + runner.weight_bytes
    if sys.platform == "linux":
        assert str(file) in Path("/proc/self/maps").read_text()
        runner.close()
        assert str(file) not in Path("/proc/self/maps").read_text()


DAMAGE = {
    "empty": lambda content: b"",
    "half a header": lambda content: content[:20],
    "truncated": lambda content: content[:-1],
    "extended": lambda content: content + b"\0",
    "not ours": lambda content: b"GGUF" + content[4:],
    "another version": lambda content: flipped(content, 8),
    "a bit of the checksum": lambda content: flipped(content, 30),
    "the first bit of the weights": lambda content: flipped(content, HEADER_BYTES),
    "the last bit of the weights": lambda content: flipped(content, -1),
}


@pytest.mark.parametrize("trusted_bytes", [0, 1 << 30], ids=["large", "small"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_rebuilt(cache, folder, monkeypatch, damage, trusted_bytes):
    monkeypatch.setattr(weight_cache, "_TRUSTED_BYTES", trusted_bytes)
    expected = answer(folder)
    [file] = files_in(cache)
    content = file.read_bytes()
    file.write_bytes(DAMAGE[damage](content))
    assert_same_bits(answer(folder), expected)
    assert (files_in(cache), file.read_bytes()) == ([file], content)


def test_a_large_file_is_read_whole_only_after_something_touched_it(cache, folder, monkeypatch):
    monkeypatch.setattr(weight_cache, "_TRUSTED_BYTES", 0)
    expected, sizes, digest = answer(folder), [], weight_cache.xxhash.xxh3_128_digest
    monkeypatch.setattr("xxhash.xxh3_128_digest", lambda data: sizes.append(len(data)) or digest(data))
    [file] = files_in(cache)
    for is_touched in (False, True, False):
        sizes.clear()
        if is_touched:
            file.touch()
        assert_same_bits(answer(folder), expected)
        assert (file.stat().st_size - HEADER_BYTES in sizes) == is_touched


def test_packing_shows_progress_and_can_be_interrupted(cache, folder, monkeypatch, caplog):
    def interrupt(record):
        if (
            record.msg.startswith("%s:")
            and record.args[0].startswith("Packing again")
            and record.args[1] > 50
        ):
            raise KeyboardInterrupt
        return True

    monkeypatch.setattr(loading, "_SECONDS_BETWEEN_LOG_LINES", 0)
    monkeypatch.setattr(loading.log, "filters", [interrupt])
    with caplog.at_level(logging.INFO, "fleetwing"), pytest.raises(KeyboardInterrupt):
        answer(folder)
    assert "Calibrating: 50%, about" in caplog.text and files_in(cache) == []


def test_weights_that_fit_neither_the_cache_nor_memory_are_refused(cache, folder, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr("fleetwing.system.available_memory", lambda: 1000)
    with pytest.raises(ConfigError, match=r"more than the memory available.*FLEETWING_CACHE"):
        answer(folder)


def test_the_sound_file_of_another_model_is_not_used(cache, folder, tmp_path):
    expected = answer(folder)
    [ours] = files_in(cache)
    answer(save_random_llama(tmp_path / "other", seed=1, rope_theta=500.0))
    [theirs] = set(files_in(cache)) - {ours}
    theirs.replace(ours)
    assert_same_bits(answer(folder), expected)


@pytest.mark.parametrize("change", [{"seed": 1}, {"rope_theta": 500.0}])
def test_a_changed_model_is_packed_again(cache, folder, tmp_path, change):
    answer(folder)
    changed = save_random_llama(tmp_path / "changed", **change)
    name = "model.safetensors" if "seed" in change else "config.json"
    (folder / name).write_bytes((changed / name).read_bytes())
    assert_same_bits(answer(folder), answer(changed))


def test_another_build_packs_again(cache, folder, monkeypatch):
    answer(folder)
    [file] = files_in(cache)
    before = file.read_bytes()
    monkeypatch.setattr("fleetwing.backends.cpu.weight_cache.BUILD", "a later release")
    answer(folder)
    assert file.read_bytes()[:HEADER_BYTES] != before[:HEADER_BYTES]


def test_an_unusable_folder_only_warns(cache, folder, caplog):
    cache.write_text("a file where the folder should be")  # Permissions would not stop root.
    with caplog.at_level(logging.WARNING, "fleetwing"):
        uncached = answer(folder)
    [warning] = caplog.messages
    assert str(cache) in warning and "FLEETWING_CACHE" in warning
    cache.unlink()
    assert_same_bits(uncached, answer(folder))


def test_a_failed_write_leaves_nothing_behind(cache, folder, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", fail)
    answer(folder)
    assert os.strerror(errno.ENOSPC) in caplog.text
    assert files_in(cache) == []


def test_a_full_disk_shows_before_anything_is_packed_into_it(cache, folder, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
        uncached = answer(folder)
    assert os.strerror(errno.ENOSPC) in caplog.text and files_in(cache) == []
    assert_same_bits(uncached, answer(folder))


def test_what_a_killed_writer_left_is_removed_but_not_a_running_ones_file(cache, folder):
    (cache / "weights").mkdir(parents=True)
    old, fresh = (cache / f"weights/{digit * 16}-int8-avx2.{digit * 16}.partial" for digit in "ab")
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    answer(folder)
    assert (old.exists(), fresh.exists()) == (False, True)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_packing_ignores_threads_and_run_settings(cache, folder, instruction_set, quantization):
    contents = []
    for options in ({"threads": 1}, {"threads": 2}, {"windows": [16], "kv_dtype": "int4"}):
        answer(folder, quantization=quantization, **options)
        [file] = files_in(cache)
        contents.append(file.read_bytes())
        file.unlink()
    assert len(set(contents)) == 1


PRINT_FINGERPRINT = """
import sys
from fleetwing.backends import open_device
from fleetwing.config import EngineConfig
from fleetwing.models import load_model
config = EngineConfig(device="cpu", quantization="int4")
print(open_device(config).open(load_model(sys.argv[1], [40, None], 4), config).store.fingerprint)
"""


def test_processes_that_each_pack_the_weights_agree_on_the_fingerprint(folder, tmp_path):
    def fingerprint(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed, "FLEETWING_CACHE": str(tmp_path / seed)}
        return subprocess.check_output([sys.executable, "-c", PRINT_FINGERPRINT, folder], env=environment)

    first = fingerprint("1")
    assert first.strip() and fingerprint("2") == first
