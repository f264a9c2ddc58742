"""Starts a server on loopback for the length of a `with` block, and talks to it with the standard library."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.shared.peers import PROGRAMS

HOST = "127.0.0.1"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TIMEOUT_SECONDS = 300


def fleetwing_command(model: str, *flags: object) -> list[object]:
    return [sys.executable, "-m", "fleetwing", "serve", "--model", model, *flags]


def llama_command(file: Path, threads: int, slots: int, context: int, *flags: object) -> list[object]:
    """`context` is the tokens of all the slots together."""
    sizes = ("--threads", threads, "--threads-batch", threads, "--parallel", slots, "--ctx-size", context)
    return [PROGRAMS / "llama-server", "--model", file, *sizes, *flags]


@contextmanager
def running(command: list[object]) -> Iterator[int]:
    """Adds `--host` and `--port` to the command, and gives the port once `/health` is green."""
    with process_and_port(command) as (_, port):
        yield port


@contextmanager
def process_and_port(command: list[object]) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{arguments[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield process, port
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


def connect(port: int, timeout: float = TIMEOUT_SECONDS) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(HOST, port, timeout=timeout)


def get(port: int, path: str) -> tuple[int, str]:
    with closing(connect(port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def is_healthy(port: int) -> bool:
    try:
        return get(port, "/health")[0] == 200
    except OSError:
        return False


def post(connection: http.client.HTTPConnection, path: str, body: dict[str, Any] | bytes) -> None:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, data, {"Content-Type": "application/json"})


def call(port: int, path: str, body: dict[str, Any]) -> Any:
    """The reply's JSON. Raises unless its status is 200."""
    with closing(connect(port)) as connection:
        post(connection, path, body)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {response.read()[:300]!r}")
        return json.load(response)


def metrics(port: int) -> list[Sample]:
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def memory_of(pid: int, field: str = "VmHWM") -> int:
    """In bytes, on Linux. VmHWM is a process's peak resident memory, and VmRSS its present one."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def chunks(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """Raises if the stream carries an error or ends early."""
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line[6:])
            if "error" in chunk:
                raise RuntimeError(chunk["error"])
            yield chunk
    raise RuntimeError(f"A response with status {response.status} ended without [DONE]")
