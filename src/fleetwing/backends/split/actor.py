"""The cloud as a Ray actor. Ray places it, carries its messages and restarts it."""

import logging
import threading
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

import ray
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]

from fleetwing.backends.split.cloud import CloudWorker
from fleetwing.cluster.placement import START_SECONDS, ResourceShare, not_started, place_cloud, threads_for
from fleetwing.cluster.session import ray_session
from fleetwing.errors import ConfigError, EngineError

logger = logging.getLogger("fleetwing")


class CloudActor:
    """A `CloudWorker` in a process of Ray's. Unless told otherwise, it has a thread for each reserved CPU."""

    def __init__(self, threads: int | None, cpus: float) -> None:
        self._cloud = CloudWorker(threads or threads_for(ResourceShare(cpus, 0)))

    def answer(self, message: bytes) -> bytes:
        return self._cloud.answer(message)


class _Session:
    """This process's one connection to Ray, which its transports share. Someone else may have made it.

    A private Ray dies with the thread that started it, so the session has a thread of its own.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._address: str | None = None
        self._keeper: threading.Thread | None = None
        self._over = threading.Event()

    def enter(self, address: str | None) -> None:
        if self._keeper and not self._keeper.is_alive():
            raise ConfigError('Ray does not survive a fork. Start this process with the "spawn" method')
        with self._lock:
            if self._keeper and address != self._address:
                raise ConfigError(
                    "A process can use one Ray cluster at a time, and ray_address names another"
                )
            if not self._keeper and not ray.is_initialized():
                entered: Future[None] = Future()
                self._address, self._over = address, threading.Event()
                keeper = threading.Thread(
                    target=self._keep, args=(entered,), name="fleetwing-ray", daemon=True
                )
                keeper.start()
                try:
                    entered.result()
                except BaseException:
                    self._over.set()
                    keeper.join()
                    raise
                self._keeper = keeper
            elif not self._keeper and address not in (None, joined := ray.get_runtime_context().gcs_address):
                logger.warning("ray_address is not used, as this process has joined %s already", joined)
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if self._keeper and not self._users:
                self._over.set()
                self._keeper.join()
                self._keeper = None

    def _keep(self, entered: Future[None]) -> None:
        try:
            with ray_session(self._address):
                entered.set_result(None)
                self._over.wait()
        except BaseException as error:
            if entered.done():
                raise
            entered.set_exception(error)


_session = _Session()


class RayTransport:
    """A `Transport` to a `CloudActor` of its own."""

    def __init__(
        self, address: str | None, threads: int | None, edge_threads: int, needs_gpu: bool = False
    ) -> None:
        _session.enter(address)
        with ExitStack() as cleanup:
            cleanup.callback(_session.leave)
            options = place_cloud(address, threads, needs_gpu)
            if not options["num_cpus"]:
                threads = threads or edge_threads
            remote: Any = ray.remote(max_restarts=-1, **options)
            self._actor = remote(CloudActor).remote(threads, options["num_cpus"])
            cleanup.callback(ray.kill, self._actor)
            # If it fails, so does the first message, which tells why.
            if not wait([self._actor.__ray_ready__.remote().future()], START_SECONDS).done:
                raise not_started("the cloud side")
            cleanup.pop_all()

    def send(self, message: bytes) -> object:
        _require_session()
        return self._actor.answer.remote(message)

    def receive(self, pending: Any, timeout: float | None) -> bytes:
        _require_session()
        try:
            # Endless waits are on the caller's thread, and `ray.get` garbles what a signal's handler raises.
            reply: bytes = pending.future().result() if timeout is None else ray.get(pending, timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError from None
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            has_traceback = isinstance(error, ray.exceptions.RayTaskError) or "Traceback" in str(error)
            raise ConnectionError(lines[-1 if has_traceback else 0]) from error
        return reply

    def is_up(self) -> bool:
        actor = vars(self).get("_actor")
        return bool(actor and ray.is_initialized() and actor._get_local_state() == ActorTableData.ALIVE)

    def restart(self) -> None:
        _require_session()
        ray.kill(self._actor, no_restart=False)

    def close(self) -> None:
        if actor := vars(self).pop("_actor", None):
            if ray.is_initialized():
                ray.kill(actor)
            _session.leave()


def _require_session() -> None:
    """Without one, any call would start a Ray with its own defaults."""
    if not ray.is_initialized():
        raise EngineError("The connection to Ray has been shut down")
