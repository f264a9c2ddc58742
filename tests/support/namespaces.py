"""Network namespaces with no way out, and Ray clusters inside them. Ray never runs anywhere else in tests.

Run as a script, this file is a namespace's keeper or a Ray node.
"""

import contextlib
import ctypes
import inspect
import json
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).parents[1]
LIFETIME_SECONDS = 1500
_CALL = """import json, runpy, sys
path, name, arguments, answer = sys.argv[1:]
value = runpy.run_path(path)[name](*json.loads(arguments))
with open(answer, "w") as file: json.dump(value, file)"""


def require_namespaces():
    """Skips the test unless they can be made here.

    A user namespace would not do in place of root: a process with threads, as pytest is, cannot enter one.
    """
    import pytest  # The benchmarks and the scripts here do without it.
    from support.skipping import require, tool

    if sys.platform != "linux" or os.geteuid():
        pytest.skip("needs root on Linux, to make network namespaces")
    tool("ip", "iproute2"), tool("unshare", "util-linux")
    refusal = subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode
    require(not refusal, "CAP_SYS_ADMIN and CAP_NET_ADMIN, to make network namespaces")


class Namespace:
    """Has only loopback. All that runs in it is killed on `close`, when we die, or after its lifetime."""

    def __init__(self, lifetime=LIFETIME_SECONDS):
        self.address = "127.0.0.1"
        self._keeper = subprocess.Popen(
            ["unshare", "--net", sys.executable, __file__, "keep", str(lifetime)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not take it before it has cleaned up.
        )
        if not self._keeper.stdout.readline():
            raise RuntimeError("could not make a network namespace")
        self.pid = self._keeper.pid
        self._path = f"/proc/{self.pid}/ns/net"
        paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
        # Hubs are out of reach, so name models by their folders.
        self.environment = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}

    def popen(self, command, env=None, **options):
        command = ["nsenter", f"--net={self._path}", *map(str, command)]
        return subprocess.Popen(command, env={**os.environ, **self.environment, **(env or {})}, **options)

    def run(self, command, env=None, timeout=300, check=True):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self.popen(command, env, **pipes) as process:
            try:
                out, errors = process.communicate(timeout=timeout)
            finally:
                process.kill()
        if check and process.returncode:
            raise RuntimeError(f"{command} ended with {process.returncode}:\n{out}{errors}")
        return subprocess.CompletedProcess(command, process.returncode, out, errors)

    def call(self, function, *arguments, timeout=300):
        """Runs a module's function in a new interpreter in here. Arguments and the result go as JSON."""
        with tempfile.NamedTemporaryFile("r") as answer:
            named = [inspect.getfile(function), function.__name__, json.dumps(arguments, default=str)]
            self.run([sys.executable, "-c", _CALL, *named, answer.name], timeout=timeout)
            return json.load(answer)

    @contextlib.contextmanager
    def entered(self):
        """Sockets that this thread opens meanwhile, and threads that it starts, are in the namespace."""
        with Path("/proc/thread-self/ns/net").open() as home, Path(self._path).open() as there:
            _set_namespace(there)
            try:
                yield
            finally:
                _set_namespace(home)

    def processes(self):
        """The command line of each process in here but the keeper, by its id."""
        found = {}
        for pid in _members(self._path) - {self.pid, os.getpid()}:
            with contextlib.suppress(OSError):
                found[pid] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
        return found

    def processes_left(self, seconds=30):
        """Those that do not end by themselves. A worker outlives its node by a moment."""
        deadline = time.monotonic() + seconds
        while (found := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return found

    def attempts_to_leave(self):
        """How often anything in here has sought a route to an address outside."""
        names, values, *_ = map(str.split, Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines())
        return int(values[names.index("OutNoRoutes")])

    def close(self):
        self._keeper.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def link(one, other):
    """Joins two namespaces by a cable, whose end in each is called `wire`."""
    one.run(["ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other.pid])
    for number, side in enumerate((one, other), 1):
        side.address = f"192.0.2.{number}"
        side.run(["ip", "address", "add", f"{side.address}/24", "dev", "wire"])
        side.run(["ip", "link", "set", "wire", "up"])


class TwoNodes:
    """A Ray cluster over a cable. Run commands in `head`, with `--ray-address` set to `address`.

    Each node has `cpus` logical processors and, to place things by, the resource "head" or "worker".
    """

    def __init__(self, cpus=4, lifetime=LIFETIME_SECONDS):
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "fw", "/tmp", True)))
            self.head, self.worker = (stack.enter_context(Namespace(lifetime)) for _ in range(2))
            link(self.head, self.worker)
            self.address = f"{self.head.address}:6379"
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            for side in (self.head, self.worker):
                side.environment.update(token)
            self._cpus, self._nodes = cpus, []
            self._start(self.head, "head", "--head", "--port=6379", "--include-dashboard=false")
            self._start(self.worker, "worker", f"--address={self.address}")
            self._stack = stack.pop_all()

    def _start(self, side, name, *flags):
        log = self._folder / f"{name}.log"
        command = [
            sys.executable,
            "-u",
            __file__,
            "node",
            side.address,
            *flags,
            f"--temp-dir={self._folder / name[0]}",
        ]
        command += [f"--num-cpus={self._cpus}"]
        command += [f"--resources={json.dumps({name: 100, 'TPU': 0})}", f"--object-store-memory={1 << 29}"]
        with log.open("w") as output:
            node = side.popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._nodes.append(node)
        deadline = time.monotonic() + 180
        while "Ray runtime started" not in log.read_text():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Ray's {name} did not start:\n{log.read_text()}")
            time.sleep(0.1)

    def close(self):
        self._stack.close()
        for node in self._nodes:
            node.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


def _members(path):
    wanted, found = Path(path).readlink(), set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "ns/net").readlink() == wanted:
                found.add(int(folder.name))
    return found


def _keep(lifetime):
    if _members("/proc/self/ns/net") != {os.getpid()}:
        sys.exit("This is not a fresh namespace, so its processes are not ours to end")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print("ready", flush=True)
    spared = {os.getpid(), os.getppid()}  # Our owner may be inside for a moment.
    select.select([sys.stdin], [], [], float(lifetime))
    while others := _members("/proc/self/ns/net") - spared:
        for pid in others:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


def _node(address, *flags):
    """`ray start`, without its looking for a cloud, for a route to 8.8.8.8, or for where to report usage."""
    from fleetwing.cluster.ray_patches import without_side_services
    from fleetwing.cluster.session import QUIET_ENVIRONMENT

    os.environ.update(QUIET_ENVIRONMENT)
    from ray.scripts.scripts import start

    # After the import, so only for the node's children: one of its agents would look for that route too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    own_address = mock.patch("ray._private.services.node_ip_address_from_perspective", return_value=address)
    with without_side_services(), own_address:
        start([*flags, f"--node-ip-address={address}", "--block", "--disable-usage-stats"])


if __name__ == "__main__":
    {"keep": _keep, "node": _node}[sys.argv[1]](*sys.argv[2:])
