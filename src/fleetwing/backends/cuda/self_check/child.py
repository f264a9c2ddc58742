"""Tries probes in a process of their own.

A compiler can crash, a kernel can hang, and a stray access ends a process's use of the GPU. None of that may
take down a program that could go on with the CPU, or a server's other models.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence

from fleetwing.backends.cuda import device
from fleetwing.backends.cuda.self_check.probes import OpProbe
from fleetwing.backends.cuda.self_check.trial import Verdict, try_probes
from fleetwing.backends.sizes import ceil_div

PROGRAM = f"from {__name__} import main; main()"
MOST_SECONDS, _USUAL_PROBES = 300, 8  # More probes get so long again, as a Jetson compiles slowly.
_MARK = b"\nfleetwing self-check: "  # Triton prints to the same stream.
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP"}  # Other signals come from outside.


def try_in_child(probes: Sequence[OpProbe]) -> list[Verdict] | None:
    """Verdicts for the first probes: for all, if those pass. None if no other process can open the GPU."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path)}  # noqa: PTH100
    if not sys.executable or getattr(sys, "frozen", False):
        return None
    seconds = MOST_SECONDS * ceil_div(len(probes), _USUAL_PROBES)
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-c", PROGRAM],
            input=pickle.dumps(list(probes)),
            env=environment,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        verdicts = _read(error.stdout or b"") or []
        return [*verdicts, Verdict("undecided", f"it did not end within {seconds} s")][: len(probes)]
    except OSError:
        return None
    read = _read(ended.stdout)
    # The status alone would not do: it is always 0 in a process that ignores SIGCHLD.
    if read is None or (ended.returncode == 0 and any(each.outcome != "passed" for each in read)):
        return read
    cause = next(
        (each.name for each in signal.Signals if each == -ended.returncode), f"status {ended.returncode}"
    )
    last = Verdict("failed" if cause in _CRASHES else "undecided", f"its process ended with {cause}")
    return [*read, last][: len(probes)]


def _read(output: bytes) -> list[Verdict] | None:
    """The first message says that the GPU is open."""
    messages = [json.loads(part.partition(b"\n")[0]) for part in output.split(_MARK)[1:]]
    return [Verdict(*each) for each in messages[1:]] if messages else None


def main() -> None:
    def send(message: object) -> None:
        os.write(1, _MARK + json.dumps(message).encode() + b"\n")

    probes, gpu = pickle.load(sys.stdin.buffer), device.CUDADevice()
    send("open")
    for verdict in try_probes(gpu, probes):
        send(verdict)
    os._exit(0)  # After a kernel's error, PyTorch may abort while it tidies up.
