"""Threads sleep when there is no work, and end with their engine."""

import sys
import time
from pathlib import Path

import pytest

from fleetwing import LLM, SamplingParams

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's counters from /proc")


def threads():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def cpu_nanoseconds(thread):
    # The clock id that pthread_getcpuclockid would give, for threads that Python did not start.
    return time.clock_gettime_ns(~int(thread) << 3 | 6)


def eventually(condition):
    return any(condition() or time.sleep(0.05) for _ in range(200))


def test_an_idle_engine_uses_no_cpu_and_a_closed_one_has_no_threads(tiny_folder, tmp_path):
    def rests():
        start = [cpu_nanoseconds(thread) for thread in ours]
        time.sleep(0.5)
        return [cpu_nanoseconds(thread) for thread in ours] == start

    with LLM(tiny_folder, quantization="none") as llm:  # starts whatever pools the libraries keep for good
        llm.generate("Hello", SamplingParams(max_tokens=1))
    others = threads()
    with LLM(tiny_folder, quantization="none", threads=4, kv_cache_dir=tmp_path) as llm:
        ours = threads() - others
        assert len(ours) >= 4
        for _ in range(2):
            [result] = llm.generate(list(range(100)), SamplingParams(max_tokens=8, ignore_eos=True))
            assert len(result.outputs[0].token_ids) == 8
            assert any(rests() for _ in range(10))
    assert eventually(lambda: not threads() & ours)
