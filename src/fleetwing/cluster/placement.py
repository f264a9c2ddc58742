"""How much of a cluster each replica or cloud asks Ray for, and how many threads it then runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fleetwing.errors import ConfigError
from fleetwing.system import usable_cpus

START_SECONDS = 180.0  # for the processes alone; their models may take as long as they need
_GRAIN = 1000  # Ray counts resources in steps of a ten-thousandth, so a coarser share is sure to fit.


class ResourceShare(NamedTuple):
    """The logical processors and GPUs that one actor reserves. Either may be a fraction."""

    cpus: float
    gpus: float


def largest_share(nodes: Sequence[float], replicas: int) -> float:
    """The most that each replica can have if all have the same, and none spans two nodes."""
    shares = sorted((free / count for free in nodes for count in range(1, replicas + 1)), reverse=True)
    return math.floor(shares[replicas - 1] * _GRAIN) / _GRAIN if shares else 0.0


def share_of_cluster(replicas: int, options: Mapping[str, Any]) -> ResourceShare:
    """Each replica's equal part of what is free, up to `threads`. GPUs are shared only if too few."""
    nodes = list(_free_resources().values())
    gpus = 0.0
    wants_gpu = options.get("device") != "cpu"
    if options.get("cloud_device") == "cuda":  # Each cloud takes a whole GPU, so the edges must leave them.
        wants_gpu = options.get("device") == "cuda"
        free, needed = sum(int(node.get("GPU", 0)) for node in nodes), replicas * (1 + wants_gpu)
        if free < needed:
            raise ConfigError(
                f'With cloud_device="cuda" these replicas need {needed} free GPUs, and Ray has {free}'
            )
    if wants_gpu and (with_gpus := [node for node in nodes if node.get("GPU")]):
        devices = [1.0 for node in with_gpus for _ in range(int(node["GPU"]))]
        nodes, gpus = with_gpus, largest_share(devices, replicas)
    cpus = largest_share([node.get("CPU", 0.0) for node in nodes], replicas)
    if not cpus:
        raise ConfigError("The Ray cluster has no free processor for the replicas")
    # With one core each, the GPUs alone decide where replicas go.
    return ResourceShare(min(cpus, options.get("threads") or (1 if gpus else cpus)), gpus)


def place_cloud(address: str | None, threads: int | None, needs_gpu: bool = False) -> dict[str, Any]:
    """The options of the cloud's actor. On a joined cluster, it runs on any node but this one."""
    import ray

    gpu = {"num_gpus": 1} if needs_gpu else {}
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        # Replicas start together. If each one's cloud took what looked free, the others' would wait for ever.
        return {"num_cpus": 0, "scheduling_strategy": "SPREAD", **gpu}
    nodes, labels = _free_resources(), {}
    if address is not None:
        here = ray.get_runtime_context().get_node_id()
        nodes.pop(here, None)
        labels["ray.io/node-id"] = f"!{here}"
        if not nodes:
            raise ConfigError(f"The Ray cluster at {address} has no other node to be the cloud")
    fitting = [node for node in nodes.values() if node.get("GPU", 0.0) >= needs_gpu]
    if not fitting:
        raise ConfigError(
            'cloud_device is "cuda", but Ray has no free GPU for the cloud. `ray status` lists them, and '
            "`ray start --num-gpus 1` declares one that Ray does not find by itself"
        )
    free = max(node.get("CPU", 0.0) for node in fitting)
    threads = 1 if needs_gpu else threads
    return {"num_cpus": int(min(free, threads or free)), "label_selector": labels, **gpu}


def threads_for(share: ResourceShare) -> int:
    """The threads for a share of this node. Ray counts logical processors, and threads go by cores."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    [total] = [node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here]
    return max(1, math.floor(usable_cpus() * (share.cpus + 1 / _GRAIN) / total))


def not_started(what: str) -> ConfigError:
    """The error for a start that timed out. Ray would wait for ever for processors that another job took."""
    return ConfigError(
        f"Ray did not start {what} within {START_SECONDS:g} s. If `ray status` shows that other jobs hold "
        "the processors, end those or try again later"
    )


def _free_resources() -> dict[str, dict[str, float]]:
    """The free resources of each node, by its id."""
    from ray._private.state import available_resources_per_node

    nodes: dict[str, dict[str, float]] = available_resources_per_node()
    return nodes
