"""What we replace inside Ray, where it has no setting. The `cluster` extra pins its minor version for this.

These keep Ray from listening on the network, from calling out, and from writing into a run's output. If Ray
renames one of them, we fail rather than start with its default.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


@contextmanager
def without_side_services() -> Iterator[None]:
    """A node that starts within this has no dashboard process, autoscaler or log forwarder.

    With the dashboard and usage reporting both off, Ray still runs the first, which asks three clouds'
    metadata services where it is.
    """
    from ray._private import utils
    from ray._private.node import Node

    with ExitStack() as stack:
        for name in ("start_api_server", "start_monitor", "start_log_monitor"):
            stack.enter_context(_replaced(Node, name, lambda *_, **__: None))
        # Told that the dashboard's packages are missing, a node runs an agent that opens no port.
        stack.enter_context(_replaced(utils, "get_dashboard_dependency_error", lambda: ImportError()))
        yield


@contextmanager
def rereading_environment() -> Iterator[None]:
    """Keeps a private Ray on loopback and behind its token, even if Ray was imported earlier."""
    from ray._private import ray_constants
    from ray._private.authentication_test_utils import reset_auth_token_state

    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        reset_auth_token_state()
        yield


def without_crash_handler() -> AbstractContextManager[None]:
    """Keeps Ray's C++ from taking a SIGTERM to this process for a crash, and printing a stack dump.

    Ray reads the variable of this name on import, which the program around an `LLM` may have done already.
    """
    from ray._private import ray_constants

    return _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def logging_notices() -> AbstractContextManager[None]:
    """Logs the deaths of workers, which Ray would print on standard output, where answers may be going."""
    from ray._private import worker

    def log(notice: dict[str, Any], ignore_prefix: bool) -> None:
        logging.getLogger("fleetwing").debug("Ray: %s", " ".join(notice["lines"]))

    return _replaced(worker, "print_to_stdstream", log)


def keep_replica_to_loopback() -> None:
    """Binds a Serve replica's gRPC port to loopback if Ray is there. Serve would use every interface."""
    import ray

    if ray.util.get_node_ip_address() in ("127.0.0.1", "::1"):
        module: Any = sys.modules["ray.serve._private.replica"]
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
