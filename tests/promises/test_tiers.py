"""An answer is the same wherever its prefix came from: memory, the secondary tier or the disk."""

import json
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest
from promises import killed_writer
from promises.answers import answer_of, ask, ask_in_turn, params_for, random_prompt

from fleetwing import LLM
from fleetwing.backends.step import BLOCK_TOKENS

PROMPT = random_prompt(4 * BLOCK_TOKENS + 5)
WINDOWS = {"attention_window": 70, "sink_tokens": 4}
SETTINGS = {
    "real model": ("smol_folder", {}),
    "fp16": ("tiny_folder", {"kv_dtype": "fp16"}),
    "int16": ("tiny_folder", {"kv_dtype": "int16"}),
    "int8": ("tiny_folder", {"kv_dtype": "int8"}),
    "fp8": ("tiny_folder", {"kv_dtype": "fp8"}),
    "int4": ("tiny_folder", {"kv_dtype": "int4"}),
    "sinks": ("tiny_folder", WINDOWS),
    "mixed windows, int4": ("tiny_folder", WINDOWS | {"attention_window": [0, 70], "kv_dtype": "int4"}),
}


class Setting(NamedTuple):
    folder: object
    options: dict

    def open(self, **more):
        return LLM(self.folder, **self.options, **more)


@pytest.fixture(scope="module", params=SETTINGS)
def setting(request):
    fixture, options = SETTINGS[request.param]
    return Setting(request.getfixturevalue(fixture), options)


@pytest.fixture(scope="module")
def cold(setting):
    with setting.open(prefix_caching=False) as llm:
        return ask(llm, [PROMPT] * 2)


def reuse(llm, cold):
    """Checks the greedy and the seeded answer, and tells how many tokens the first found cached."""
    results = [llm.generate(PROMPT, params_for(index))[0] for index in range(2)]
    assert [answer_of(result) for result in results] == cold
    return results[0].num_cached_tokens


def test_from_memory_and_from_the_secondary_tier(setting, cold):
    with setting.open(kv_cache_tokens=6 * BLOCK_TOKENS, kv_host_memory="32MiB") as llm:
        assert reuse(llm, cold) == 0
        assert reuse(llm, cold) == len(PROMPT) - 1
        stats = llm.cache_stats()
        assert stats.primary_hits > 0 and stats.secondary_hits == 0

        ask_in_turn(llm, [random_prompt(5 * BLOCK_TOKENS + 5, seed=1)], max_tokens=1)
        assert reuse(llm, cold) >= 4 * BLOCK_TOKENS
        assert llm.cache_stats().secondary_hits >= 4


def test_from_disk_and_past_a_damaged_file(setting, cold, tmp_path):
    with setting.open(kv_cache_dir=tmp_path) as llm:
        assert reuse(llm, cold) == 0
    with setting.open(kv_cache_dir=tmp_path) as llm:
        assert reuse(llm, cold) == 4 * BLOCK_TOKENS
        assert llm.cache_stats().disk_hits >= 4

    for file in tmp_path.glob("*.kv"):
        content = file.read_bytes()
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with setting.open(kv_cache_dir=tmp_path) as llm:
        assert reuse(llm, cold) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_after_a_writer_was_killed(setting, cold, tmp_path):
    # A small step makes each block's turn come before the next one's.
    options = setting.options | {"kv_cache_dir": str(tmp_path), "max_step_tokens": BLOCK_TOKENS}
    command = [
        sys.executable,
        killed_writer.__file__,
        setting.folder,
        json.dumps(options),
        json.dumps(PROMPT),
    ]
    assert subprocess.run(command, check=False, timeout=300).returncode == -signal.SIGKILL
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".kv"] * killed_writer.WHOLE_FILES + [
        ".tmp"
    ]

    with setting.open(kv_cache_dir=tmp_path) as llm:
        assert 0 < reuse(llm, cold) <= killed_writer.WHOLE_FILES * BLOCK_TOKENS
        assert llm.cache_stats().disk_hits > 0
    with setting.open(kv_cache_dir=tmp_path) as llm:
        assert reuse(llm, cold) == 4 * BLOCK_TOKENS


def test_other_settings_never_read_each_others_files(tiny_folder, tmp_path):
    variants = [options for fixture, options in SETTINGS.values() if fixture == "tiny_folder"]
    for options in (*variants, {"quantization": "none"}, WINDOWS | {"sink_tokens": 5}):
        with LLM(tiny_folder, kv_cache_dir=tmp_path, **options) as llm:
            assert llm.generate(PROMPT, params_for(0))[0].num_cached_tokens == 0
