"""Starts a private Ray on this machine, or joins a running one. No other module calls `ray.init`."""

import atexit
import importlib.util
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from fleetwing.cluster import ray_patches
from fleetwing.errors import ConfigError

# For any node that we start. Ray's own processes read these, and inherit them from us.
QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "false",
    "RAY_enable_gpu_metrics_collection": "false",
    "RAY_task_events_report_interval_ms": "0",  # Only the dashboard reads them.
    "RAY_enable_worker_prestart": "false",  # or one idle interpreter for each core
    "RAY_prestart_worker_first_driver": "false",
    # At Ray's 15, an engine gets a thirtieth of a core that any other process wants.
    "RAY_worker_niceness": "0",
    # Each of these loops runs ten times a second by default, on the cores that the engines need.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_event_stats": "false",
}
# Shared memory is only taken as it is touched. Ray's default would reserve 30% of the machine's.
_OBJECT_STORE_BYTES = 1 << 30
_LONGEST_TEMP_FOLDER = 24  # Ray's sockets lie 80 characters further down, and their paths may have 103.
_CONNECT_SECONDS = 5
_RAY_VARIABLES = ("RAY_", "PYTHONBREAKPOINT")


def require_ray() -> None:
    """Checks that Ray is installed. Call it before importing a module that imports Ray."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            "Running on several processes or machines needs Ray: pip install 'fleetwing[cluster]'"
        )


@contextmanager
def ray_session(address: str | None = None, *, cpus: int | None = None) -> Iterator[None]:
    """Within this, Ray's API works. `address` is the HOST:PORT of a head; None starts a private Ray.

    A private Ray has `cpus` logical processors, listens on loopback for callers that know its random token,
    and contacts nobody. On Linux its processes die with the thread that entered, even if that is killed.
    """
    require_ray()
    with ExitStack() as stack:
        stack.enter_context(_interruptible())
        stack.enter_context(_keeping_environment())
        # Under `uv run`, Ray would otherwise upload the working directory to the cluster.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
        arguments = _private(stack, cpus) if address is None else _joining(address)
        import ray

        stack.enter_context(ray_patches.logging_notices())
        stack.callback(ray.shutdown)
        if sys.platform != "win32":  # The exit of a forked child would end its parent's Ray.
            os.register_at_fork(after_in_child=lambda: atexit.unregister(ray.shutdown))
        try:
            with _keeping_sigterm(), ray_patches.without_side_services(), ray_patches.without_crash_handler():
                ray.init(**arguments, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            what = "start Ray" if address is None else f"join Ray at {address}, which needs a node here too"
            raise ConfigError(f"Could not {what}: {error.__cause__ or error}") from error
        yield


def _private(stack: ExitStack, cpus: int | None) -> dict[str, Any]:
    os.environ.update(
        QUIET_ENVIRONMENT,
        # Despite its name this holds on Linux too. Without it, Ray swaps a loopback address for the one
        # that routes to 8.8.8.8, and listens on every interface.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Whoever has the token can run code as us. Ray's own would stay in a file, for every cluster.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        # On loopback, a head that refuses connections is dead. What outlives it would try for a minute.
        RAY_gcs_rpc_server_reconnect_timeout_s="10",
    )
    stack.enter_context(ray_patches.rereading_environment())

    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(parent) + len("/fw12345678/r") > _LONGEST_TEMP_FOLDER and os.name == "posix":
        parent = "/tmp"
    # Ray opens the folder that it is given to everybody, so that one lies inside a private one.
    folder = tempfile.mkdtemp("", "fw", parent)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return {
        "address": "local",  # never a cluster that happens to run here, or that RAY_ADDRESS names
        "num_cpus": cpus,
        "resources": {"TPU": 0},  # Ray would ask Google's metadata service about any that it found.
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": f"{folder}{os.sep}r",
    }


def _joining(address: str) -> dict[str, Any]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"--ray-address must be the HOST:PORT of a Ray head, not {address!r}")
    try:  # Ray would retry for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConfigError(f"No Ray head answers at {address}: {error.strerror or error}") from None
    return {"address": address}


@contextmanager
def _keeping_environment() -> Iterator[None]:
    """Restores Ray's variables afterwards, and no others: the program around an `LLM` may set those."""

    def of_ray() -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name.startswith(_RAY_VARIABLES)}

    before = of_ray()
    try:
        yield
    finally:
        for name in of_ray().keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restores the handler of SIGTERM, which `ray.init` replaces and our commands need to end gently."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Unwinds on SIGTERM as on Ctrl-C, then sends it again. Ray's waits garble any other exception."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []

    def interrupt(number: int, frame: object) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt

    handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if received:
            signal.raise_signal(signal.SIGTERM)
