"""Replicas as Ray Serve applications. Serve places them, checks their health and restarts them.

Each is an application of its own, because the driver must address one replica and not any of a set.
Serve's proxy is never started: the driver is the server.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import ray
from ray import serve
from ray._private import state
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus

from fleetwing.cluster.messages import ReplicaHandle, ReplicaSpec
from fleetwing.cluster.placement import (
    START_SECONDS,
    ResourceShare,
    not_started,
    share_of_cluster,
    threads_for,
)
from fleetwing.cluster.ray_patches import keep_replica_to_loopback
from fleetwing.cluster.replica import Replica
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.errors import ConfigError, EngineError
from fleetwing.system import tune_for_serving

_DEPLOYMENT = "engine"
_MOST_CALLS = 1000  # The driver's stream and its one call, and two pulls from each decode replica.
_HEALTH_SECONDS = 2
_ORPHAN_SECONDS = 30  # between a replica's looks at whether its driver is alive
_POLL_SECONDS = 0.2


class ServeHandle:
    """The `ReplicaHandle` of a Serve application. `fleet_cpus` is what all the replicas reserve together."""

    def __init__(self, application: str, fleet_cpus: float = 0) -> None:
        self._fleet_cpus = fleet_cpus
        self._handle = serve.get_deployment_handle(_DEPLOYMENT, application, _check_exists=False)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._handle.options(method_name=method).remote(*arguments)

    async def stream(self, method: str, *arguments: Any) -> AsyncGenerator[str, None]:
        answers: Any = self._handle.options(method_name=method, stream=True).remote(*arguments)
        try:
            async for answer in answers:
                yield answer
        finally:
            answers.cancel()

    def check_room(self) -> None:
        if (left := ray.cluster_resources().get("CPU", 0)) < self._fleet_cpus:
            raise EngineError(
                f"A node has gone, leaving {left:g} of the {self._fleet_cpus:g} processors that the replicas "
                "need; pass --resume, with fewer --replicas"
            )


class ServedReplica(Replica):
    """A replica as a Serve deployment. It removes itself once its driver, the Ray job `job`, has died."""

    def __init__(self, spec: ReplicaSpec, prefix: str, share: ResourceShare, job: str) -> None:
        keep_replica_to_loopback()
        spec["config"]["threads"] = spec["config"].get("threads") or threads_for(share)
        super().__init__(spec, cache(lambda name: ServeHandle(prefix + name)))
        self._job, self._looked_at = job, time.monotonic()
        logging.getLogger("fleetwing").addHandler(_WarningForwarder(self))
        tune_for_serving()

    async def check_health(self) -> None:
        """A replica that could not load stays until the driver has heard why."""
        if time.monotonic() - self._looked_at > _ORPHAN_SECONDS:
            self._looked_at = time.monotonic()
            await asyncio.to_thread(_remove_if_orphaned, serve.get_replica_context().app_name, self._job)
        if self.failure and self.has_reported:
            raise EngineError(self.failure)

    def __del__(self) -> None:
        """Serve calls this as it stops the replica, and so the disk tier is written out."""
        self.close()


class _WarningForwarder(logging.Handler):
    """Sends a replica's warnings to the driver's log."""

    def __init__(self, replica: Replica) -> None:
        super().__init__(logging.WARNING)
        self._replica = replica

    def emit(self, record: logging.LogRecord) -> None:
        self._replica.warn(self.format(record))


@contextmanager
def deployed(spec: ReplicaSpec, cluster: ClusterSettings) -> Iterator[dict[str, ReplicaHandle]]:
    """Runs the cluster's replicas, and gives their handles by name. Enter it within `ray_session`."""
    logging.getLogger("ray.serve").addFilter(
        lambda _: logging.getLogger("fleetwing").isEnabledFor(logging.DEBUG)
    )
    names = list(cluster.roles)
    share = share_of_cluster(len(names), spec["config"])
    if cluster.is_file_run and share.cpus < 1:
        raise ConfigError(
            f"Ray has too few free processors to give one to each of {len(names)} replicas; lower --replicas"
        )
    prefix = f"fleetwing-{secrets.token_hex(4)}-"
    deployment = serve.deployment(
        name=_DEPLOYMENT,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        max_ongoing_requests=_MOST_CALLS,
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )(ServedReplica)
    arguments = spec, prefix, share, ray.get_runtime_context().get_job_id()
    applications = [prefix + name for name in names]
    targets = [serve.RunTarget(deployment.bind(*arguments), each, route_prefix=None) for each in applications]
    was_running = _is_serve_running()
    try:
        try:
            serve.start(proxy_location="Disabled")
            serve.run_many(targets, wait_for_applications_running=False)
            _wait_until_running(applications, prefix)
        except (RuntimeError, RayServeException, ray.exceptions.RayError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise ConfigError(f"Ray could not start the replicas: {cause}") from error
        yield {name: ServeHandle(prefix + name, len(names) * share.cpus) for name in names}
    finally:
        _remove(applications, was_running)


def _wait_until_running(applications: Sequence[str], prefix: str) -> None:
    """The time limit ends once every replica has a process, so a slow download is not cut short."""
    deadline, are_placed = time.monotonic() + START_SECONDS, False
    while True:
        known = [each for name, each in serve.status().applications.items() if name in applications]
        for each in known:
            if each.status == ApplicationStatus.DEPLOY_FAILED:
                # The application's own message names no cause.
                raise RayServeException(each.deployments.get(_DEPLOYMENT, each).message)
        if sum(each.status == ApplicationStatus.RUNNING for each in known) == len(applications):
            return
        if not are_placed:
            actors = state.actors(actor_state_name="ALIVE").values()
            are_placed = sum(prefix in actor["Name"] for actor in actors) >= len(applications)
            if not are_placed and time.monotonic() > deadline:
                raise not_started("the replicas")
        time.sleep(_POLL_SECONDS)


def _remove_if_orphaned(application: str, job: str) -> None:
    """Serve's applications outlive whoever made them. A driver that is only paused is alive to Ray."""
    if not any(each["JobID"] == job and not each["IsDead"] for each in state.jobs()):
        serve.delete(application, _blocking=False)


def _is_serve_running() -> bool:
    return any(each["namespace"] == "serve" for each in ray.util.list_named_actors(all_namespaces=True))


def _remove(applications: Sequence[str], keeps_serve: bool) -> None:
    """Deletes our applications, and Serve too if we started it and are alone: ours has no proxy."""
    if not _is_serve_running():
        return
    if keeps_serve or serve.status().applications.keys() - set(applications):
        for name in applications:
            serve.delete(name, _blocking=name == applications[-1])
    else:
        serve.shutdown()
