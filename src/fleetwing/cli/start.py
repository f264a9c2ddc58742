"""Where the commands begin. It imports next to nothing, so that it can speak for the imports that follow."""

import errno
import os
import signal
import sys
from importlib import import_module

INTERRUPTED = "Stopped by Ctrl-C. Run the same command to start again"
INTERRUPTED_CODE = 128 + signal.SIGINT
# No model loads in less, and libraries that run out end the process with words of their own.
_LEAST_ADDRESS_SPACE = 300 << 20
_THREAD_FAULTS = ("can't start new thread", os.strerror(errno.EAGAIN))


def fleetwing() -> int:
    return _start("fleetwing.cli.main")


def llm_inference() -> int:
    return _start("fleetwing.cli.llm_inference")


def describe_shortage(error: BaseException) -> str | None:
    """What to do about an error that comes of one of the system's limits. None for any other."""
    from fleetwing.system import address_space_limit

    causes = _causes(error)
    numbers = {cause.errno for cause in causes if isinstance(cause, OSError)}
    # Libraries in C++ and Rust give the system's words, but not its number.
    words = " ".join(
        str(cause) for cause in causes if isinstance(cause, OSError | RuntimeError | ImportError)
    )
    lacks_memory = errno.ENOMEM in numbers or any(isinstance(cause, MemoryError) for cause in causes)
    lacks_threads = any(isinstance(cause, RuntimeError) and str(cause) in _THREAD_FAULTS for cause in causes)
    limit = address_space_limit()
    if limit and (lacks_memory or lacks_threads or "failed to map segment" in words):
        return _describe_address_space(limit)
    if lacks_memory:
        return "out of memory; lower --memory, or use a smaller model or file"
    if lacks_threads:
        return "the system refused a new thread; lower --threads, or raise ulimit -u or the container's limit"
    if os.strerror(errno.EMFILE) in words:
        return "too many open files; raise ulimit -n"
    return None


def _start(module: str) -> int:
    if sys.argv[1:2] != ["train-draft"]:
        # NumPy's BLAS would start a thread with its buffers for each core, and we give it no real work.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from fleetwing.system import address_space_limit

        if (limit := address_space_limit()) and limit < _LEAST_ADDRESS_SPACE:
            return _leave(f"error: {_describe_address_space(limit)}", 1)
        return int(import_module(module).main())
    except (Exception, KeyboardInterrupt) as error:
        # An interrupt inside an import can come out as another error.
        if any(isinstance(cause, KeyboardInterrupt) for cause in _causes(error)):
            return _leave(INTERRUPTED, INTERRUPTED_CODE)
        if advice := describe_shortage(error):
            return _leave(f"error: {advice}", 1)
        raise


def _describe_address_space(limit: int) -> str:
    return f"out of address space, which is limited to {limit >> 20:,} MiB; raise ulimit -v"


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _leave(line: str, code: int) -> int:
    print(line, file=sys.stderr)
    return code
