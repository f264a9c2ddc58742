"""Opens a model across two machines: starts the cloud, calibrates both sides, and loads them."""

import logging
from contextlib import ExitStack

from fleetwing.backends.split.cloud import RELEASE
from fleetwing.backends.split.connection import CloudConnection, Transport
from fleetwing.backends.split.runner import SplitRunner
from fleetwing.backends.split.side import Side, find_scales, identity
from fleetwing.backends.split.slicing import cut
from fleetwing.cluster.session import require_ray
from fleetwing.config import EngineConfig
from fleetwing.config_kinds import MODEL
from fleetwing.models import Model
from fleetwing.system import usable_cpus

logger = logging.getLogger("fleetwing")

DEFAULT_TIMEOUT_SECONDS = 60.0
_SHOWN = ("device", "card", "instruction_set", "threads", "quantization")  # of the cloud's settings


def open_transport(address: str | None, threads: int | None, edge_threads: int, needs_gpu: bool) -> Transport:
    require_ray()
    from fleetwing.backends.split.actor import RayTransport

    return RayTransport(address, threads, edge_threads, needs_gpu)


def open_split(name: str, model: Model, config: EngineConfig) -> SplitRunner:
    """Loads both sides. `name` is the model's as the user gave it, by which the cloud finds its own copy."""
    layers = config.edge_layers
    assert layers
    counts = "{}-{}".format(*layers)
    slices = cut(model.program, *layers)
    edge = Side(f"edge-{counts}", model, config, slices[::2])
    device = config.cloud_device or "cpu"
    if device == "cuda" and config.cloud_threads:
        logger.warning('cloud_threads has no effect with cloud_device="cuda"')
    order = {
        "release": RELEASE,
        "model": MODEL.to_wire(name),
        "config": config.for_cloud().to_wire(),
        "taps": model.program.taps,
        "edge_layers": layers,
        "identity": identity(model, slices.middle),
    }
    with ExitStack() as cleanup:
        threads = config.cloud_threads, config.threads or usable_cpus()
        transport = open_transport(config.ray_address, *threads, device == "cuda")
        cloud = CloudConnection(transport, config.cloud_timeout or DEFAULT_TIMEOUT_SECONDS)
        cleanup.callback(cloud.close)
        there = cloud.prepare("open", order)
        if tuple(there["kernels"]) != edge.device.kernels:
            logger.warning(
                "The edge computes with %s (build %s) and the cloud with %s (build %s). Answers are "
                "repeatable, but not bit for bit those of one engine",
                *(*reversed(edge.device.kernels), *reversed(there["kernels"])),
            )
        own_scales, cloud_scales = find_scales(model, edge, cloud, f"scales-{counts}", there)
        loaded = cloud.prepare("load", cloud_scales)
        cloud.reopens_with([("open", order), ("load", cloud_scales)], loaded["fingerprint"])
        runner = SplitRunner(model.program, slices, edge.load(own_scales), cloud, loaded)
        cleanup.pop_all()
    runner.settings |= {"edge_first_layers": layers[0], "edge_last_layers": layers[1]}
    runner.settings |= {f"cloud_{key}": value for key, value in there["settings"].items() if key in _SHOWN}
    return runner
