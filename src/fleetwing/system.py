"""The one place that asks the operating system about processors, memory, folders and locks."""

import contextlib
import ctypes
import errno
import functools
import gc
import math
import mmap
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from weakref import WeakKeyDictionary

HUGE_PAGE = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

_mapped_files: WeakKeyDictionary[mmap.mmap, tuple[int, int, int]] = WeakKeyDictionary()  # device, inode, size


def usable_cpus(root: Path = Path("/")) -> int:
    """How many threads can really compute at once: physical cores in the affinity mask, within the quota."""
    if sys.platform == "linux":
        topology = root / "sys/devices/system/cpu"
        cores = {
            _read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu
            for cpu in os.sched_getaffinity(0)
        }
        return max(1, min([len(cores), *(math.floor(quota) for quota in _cpu_quotas(root))]))
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    return os.cpu_count() or 1


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can take without swapping or reaching its container's limit."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().available)
    if sys.platform == "darwin":
        return _sysctl("hw.memsize") * 3 // 4  # macOS keeps no honest count of what is free
    return min([_field(root / "proc/meminfo", "MemAvailable:") * 1024, *_memory_headroom(root)])


def address_space_limit() -> int | None:
    """The bytes that `ulimit -v` allows, if it is set and enforced."""
    if sys.platform != "linux":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def free_address_space() -> int | None:
    """What is left of the `address_space_limit`. Memory counts once it is reserved, touched or not."""
    limit = address_space_limit()
    return limit and max(limit - _field(Path("/proc/self/status"), "VmSize:") * 1024, 0)


def resident_memory() -> int:
    """The bytes that this process has resident. Where the system tells only its peak, that."""
    now = _field(Path("/proc/self/status"), "VmRSS:") * 1024
    return now or peak_memory()


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # getrusage would include the peak of the process that started this one.
        return _field(Path("/proc/self/status"), "VmHWM:") * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def has_nvidia_gpu() -> bool:
    """Whether there is a driver, and it has a GPU for this process."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0


@functools.cache
def nvidia_driver() -> str:
    """The driver's version, and that of the CUDA that it supports. A Jetson may tell only the second."""
    is_windows, release, cuda = sys.platform == "win32", ctypes.create_string_buffer(96), ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("nvcuda.dll" if is_windows else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    with contextlib.suppress(OSError, AttributeError):
        management = ctypes.CDLL("nvml.dll" if is_windows else "libnvidia-ml.so.1")
        if not management.nvmlInit_v2():
            management.nvmlSystemGetDriverVersion(release, len(release))
            management.nvmlShutdown()
    return f"{release.value.decode() or 'unknown'} (CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10})"


def tune_for_serving() -> None:
    """Tunes the interpreter for a process that serves. Call it once the model is loaded."""
    # After each step the engine needs the GIL back. By default another thread could keep it for 5 ms.
    sys.setswitchinterval(0.0005)
    gc.collect()
    gc.freeze()  # A full collection pauses the engine, and need not walk all that was just loaded.


def keep_little_freed_memory() -> None:
    """Limits the freed memory that glibc keeps, up to 64 MiB a thread, in a process that swaps models."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            set_option(option, 4 << 20)


def release_memory(*, is_frozen: bool = False) -> None:
    """Gives the system back what is no longer used. It `is_frozen` if it predates `tune_for_serving`."""
    is_frozen = is_frozen and gc.get_freeze_count() > 0
    if is_frozen:
        gc.unfreeze()
    gc.collect()
    if is_frozen:
        gc.freeze()
    # glibc keeps freed memory, in an arena for each thread. Other C libraries lack the call.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands a tilde. Unlike pathlib's, this never raises: one that names no user stays, as in a shell."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        return Path(path)


def cache_folder() -> Path:
    """Where Fleetwing keeps what it can rebuild. Raises OSError if that needs a home, and there is none."""
    if chosen := os.environ.get("FLEETWING_CACHE"):
        return expand_home(chosen)
    try:
        if sys.platform == "win32":
            base = Path(os.environ.get("LOCALAPPDATA") or Path.home())
        elif sys.platform == "darwin":  # `platformdirs` would follow XDG_CACHE_HOME here too.
            base = Path.home() / "Library/Caches"
        else:
            base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # as for a container's user that has only a number
        raise FileNotFoundError(errno.ENOENT, "there is no home folder") from None
    return base / "fleetwing"


def open_private(path: str, flags: int) -> int:
    """An `opener` that creates files for their owner alone."""
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def write_then_rename(temporary: Path, path: Path) -> Iterator[None]:
    """The block writes a file or folder at `temporary`, which then becomes `path`: whole, or not at all.

    The two must be neighbours, as a rename is atomic only within one file system. A file replaces the one
    that is there. A folder gives way to one that another process has put there meanwhile.
    """
    try:
        yield
        if not (temporary.is_dir() and path.exists()):
            temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            if temporary.is_dir():
                shutil.rmtree(temporary)
            else:
                temporary.unlink()


def set_access(path: Path, owner: int, group: int, mode: int) -> None:
    """Sets a file's owner, group and mode as far as allowed. Any other group gets no access."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(path, -1, group)
            os.chown(path, owner, -1)
        if path.stat().st_gid != group:
            mode &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode)


def make_private(path: Path, only_holding: re.Pattern[str] | None = None) -> None:
    """Closes a file or folder of this user to all others, if it can.

    With `only_holding`, a folder is left alone if it holds other names, or is everybody's, as /dev/shm is.
    """
    with contextlib.suppress(OSError):
        status = path.lstat()
        if sys.platform == "win32" or status.st_uid != os.geteuid() or stat.S_ISLNK(status.st_mode):
            return
        if not status.st_mode & 0o077 or status.st_mode & stat.S_ISVTX:
            return
        if not only_holding or all(only_holding.fullmatch(entry.name) for entry in path.iterdir()):
            path.chmod(status.st_mode & 0o700)


def mark_in_use(file: BinaryIO) -> None:
    """Takes a shared lock, until the file and all its maps are closed. Windows knows this by itself."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_in_use(path: Path) -> bool:
    """Whether any process, this one included, has called `mark_in_use` on the file."""
    from filelock import lock_descriptor

    try:
        with path.open("r+b") as file:
            return not lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return False


def reserve_memory(size: int) -> memoryview:
    """Zeroed, page-aligned memory that costs nothing until it is touched."""
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, max(size, 1)))[:size]
    region = mmap.mmap(-1, -(-max(size, 1) // HUGE_PAGE) * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    _ask_for_huge_pages(region)
    return memoryview(region)[:size]


def blank_memory(size: int) -> memoryview:
    """Zeros that cannot be written. The system grants any amount of them, however little memory it has."""
    if sys.platform == "win32":
        return reserve_memory(size)
    return memoryview(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ))[:size]


def map_file(file: BinaryIO) -> memoryview:
    """The whole file, read-only, shared with every other process that maps it."""
    region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _ask_for_huge_pages(region)
    status = os.fstat(file.fileno())
    _mapped_files[region] = status.st_dev, status.st_ino, len(region)
    return memoryview(region)


def map_new_file(file: BinaryIO, size: int) -> memoryview:
    """Gives an empty file this size, and maps it for writing. Raises OSError if the disk lacks room.

    That must show now, since a write to a map can fail only by ending the process.
    """
    if shutil.disk_usage(file.name).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)
    file.truncate(size)
    region = mmap.mmap(file.fileno(), size)
    _ask_for_huge_pages(region)
    return memoryview(region)


def mapped_memory() -> int:
    """Bytes that `map_file` has mapped now. They count as available, but taking them would mean thrashing."""
    return sum(size for _, _, size in set(_mapped_files.values()))


def _ask_for_huge_pages(region: mmap.mmap) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _memory_headroom(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # File pages are given up on demand, so only anonymous memory counts as taken.
            counts = folder / "memory.stat"
            yield max(0, int(limit) - (_field(counts, "anon") or _field(counts, "total_rss")))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in both versions of the hierarchy. Any may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


def _sysctl(name: str) -> int:
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, check=False)
    return int(answer.stdout.strip() or 0)
