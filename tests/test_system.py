"""Processors and memory, as read from made-up /proc and /sys trees."""

import os
import subprocess
import sys

import psutil
import pytest

from fleetwing import system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")

GIB = 1 << 30
V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "5:memory:/pod/app\n4:cpuset:/other\n3:cpu,cpuacct:/pod/app\n1:name=systemd:/x:y\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a root with these files, for a process that may use 8 CPUs and has 16 GiB available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def make(files):
        meminfo = f"MemTotal: {32 << 20} kB\nMemFree: 1024 kB\nMemAvailable: {16 << 20} kB\n"
        for name, text in ({"proc/meminfo": meminfo} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


def cgroup(folder, **files):
    return {
        f"sys/fs/cgroup/{folder}/{name.replace('_', '.', 1)}": f"{text}\n" for name, text in files.items()
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (V2 | cgroup("pod/app", cpu_max="max 100000"), 8),
        (V2 | cgroup("pod/app", cpu_max="300000 100000"), 3),
        (V2 | cgroup("pod/app", cpu_max="125000 50000"), 2),
        (V2 | cgroup("pod/app", cpu_max="10000 100000"), 1),
        (V2 | cgroup("pod/app", cpu_max="6400000 100000"), 8),
        (V2 | cgroup("pod/app", cpu_max="400000 100000") | cgroup("pod", cpu_max="200000 100000"), 2),
        (V2 | cgroup("pod/neighbour", cpu_max="100000 100000"), 8),
        # A container may see its own cgroup mounted as the root, under the host's name for it.
        (V2 | cgroup(".", cpu_max="200000 100000"), 2),
        (V1 | cgroup("cpu", cpu_cfs_quota_us=200000, cpu_cfs_period_us=100000), 2),
        (V1 | cgroup("cpu/pod/app", cpu_cfs_quota_us=-1, cpu_cfs_period_us=100000), 8),
        (V1 | cgroup("cpu/pod/app", cpu_cfs_quota_us=300000, cpu_cfs_period_us=100000), 3),
        (V1 | cgroup("cpu/other", cpu_cfs_quota_us=100000, cpu_cfs_period_us=100000), 8),
    ],
)
def test_threads_follow_the_tightest_quota(machine, files, expected):
    assert system.usable_cpus(machine(files)) == expected


@pytest.mark.parametrize(("allowed", "expected"), [(range(8), 4), ({0, 4}, 1), ({0, 1, 5}, 2)])
def test_threads_are_the_physical_cores_in_the_affinity_mask(machine, monkeypatch, allowed, expected):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = machine({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}\n" for cpu in range(8)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert system.usable_cpus(root) == expected


V2_USAGE, V1_USAGE = f"anon_thp 7\nanon {GIB}\nfile {2 * GIB}", f"rss 7\ntotal_cache {GIB}\ntotal_rss {GIB}"


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 16),
        (V2 | cgroup("pod/app", memory_max="max", memory_stat=V2_USAGE), 16),
        (V2 | cgroup("pod/app", memory_max=4 * GIB, memory_stat=V2_USAGE), 3),
        (V2 | cgroup("pod/app", memory_max=64 * GIB, memory_stat=V2_USAGE), 16),
        (V2 | cgroup("pod/app", memory_max=GIB // 2, memory_stat=V2_USAGE), 0),
        (
            V2
            | cgroup("pod/app", memory_max=4 * GIB)
            | cgroup("pod", memory_max=3 * GIB, memory_stat=V2_USAGE),
            2,
        ),
        (V1 | cgroup("memory/pod/app", memory_limit_in_bytes=4 * GIB, memory_stat=V1_USAGE), 3),
        (V1 | cgroup("memory", memory_limit_in_bytes=2**63 - 4096, memory_stat=V1_USAGE), 16),
    ],
)
def test_memory_is_the_least_headroom_and_file_pages_count_as_free(machine, files, gibibytes):
    assert system.available_memory(machine(files)) == gibibytes * GIB


def test_this_machine_has_processors_and_memory():
    assert 1 <= system.usable_cpus() <= os.cpu_count()
    assert system.available_memory() > 0


def test_the_cache_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("FLEETWING_CACHE", "~/packed")
    assert system.cache_folder() == tmp_path / "packed"
    monkeypatch.delenv("FLEETWING_CACHE")
    assert system.cache_folder() == tmp_path / "xdg/fleetwing"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert system.cache_folder() == tmp_path / ".cache/fleetwing"


@pytest.mark.parametrize("size", [0, 1, system.HUGE_PAGE + 1])
def test_reserved_memory_is_zeroed_and_of_the_size_asked(size):
    assert system.reserve_memory(size) == bytes(size)


def test_reserved_memory_counts_toward_the_peak_only_once_touched():
    script = """
from fleetwing.system import peak_memory, reserve_memory
start, memory = peak_memory(), reserve_memory(256 << 20)
print(peak_memory() - start >> 20)
memory[: 64 << 20 : 4096] = bytes(16 << 10)
print(peak_memory() - start >> 20)
"""
    untouched, touched = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert untouched < 8 and 56 < touched < 72


def test_windows_asks_psutil_for_the_available_memory(monkeypatch):
    expected = psutil.virtual_memory().available
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        available = system.available_memory()
    assert available == pytest.approx(expected, rel=0.5)


def test_a_file_appears_whole_or_not_at_all(tmp_path):
    temporary, path = tmp_path / "temporary", tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), system.write_then_rename(temporary, path):
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
    with system.write_then_rename(temporary, path):
        temporary.write_text("new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["new"]


def test_a_folder_gives_way_to_that_of_a_quicker_writer(tmp_path):
    for writer in ("first", "second"):
        with system.write_then_rename(tmp_path / writer, tmp_path / "folder"):
            (tmp_path / writer / "by" / writer).mkdir(parents=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["by", "first", "folder"]
