"""From the keywords of `LLM` to a back end on two machines."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from fleetwing.backends.base import Backend, BackendOptions
from fleetwing.backends.split.backend import CloudFacts, SplitBackend
from fleetwing.backends.split.cloud import open_side, release
from fleetwing.backends.split.connection import Connection, Link
from fleetwing.backends.split.scales import find_scales
from fleetwing.backends.split.side import identity
from fleetwing.backends.split.slicing import cut
from fleetwing.cluster.session import require_ray
from fleetwing.cluster.wire import portable_option
from fleetwing.models import Model
from fleetwing.system import usable_cpus

logger = logging.getLogger("fleetwing")

DEFAULT_TIMEOUT_SECONDS = 60.0
_SHOWN = ("device", "card", "instruction_set", "threads", "quantization")  # of the cloud's settings


def open_link(address: str | None, threads: int | None, edge_threads: int, needs_card: bool) -> Link:
    require_ray()
    from fleetwing.backends.split.actor import RayLink

    return RayLink(address, threads, edge_threads, needs_card)


class EdgeCloud:
    """`name` is the model's as the user gave it, by which the cloud finds its own copy."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        self._name, self._values = name, values
        self._layers = values["edge_first_layers"] or 1, values["edge_last_layers"] or 1
        self._cloud: Connection

    def round_trip_seconds(self) -> float:
        return self._cloud.round_trip_seconds

    def outage(self) -> str | None:
        return self._cloud.outage()

    def open(self, model: Model, options: BackendOptions) -> Backend:
        values, counts = self._values, "{}-{}".format(*self._layers)
        slices = cut(model.program, *self._layers)
        edge = open_side(f"edge-{counts}", model, options, slices[::2], model.program.encoder)
        device = values["cloud_device"] or "cpu"
        if device == "cuda" and values["cloud_threads"]:
            logger.warning('cloud_threads has no effect with cloud_device="cuda"')
        order = {
            "release": release(),
            "model": portable_option("model", self._name),
            "revision": values["revision"],
            "windows": [values["attention_window"], values["sink_tokens"]],
            "taps": model.program.taps,
            "edge_layers": self._layers,
            "identity": identity(model, slices.middle),
            "options": {
                "device": device,
                **{key: getattr(options, key) for key in ("quantization", "kv_dtype", "max_step_tokens")},
            },
        }
        with ExitStack() as cleanup:
            threads = values["cloud_threads"], options.threads or usable_cpus()
            link = open_link(values["ray_address"], *threads, device == "cuda")
            self._cloud = cloud = Connection(link, values["cloud_timeout"] or DEFAULT_TIMEOUT_SECONDS)
            cleanup.callback(cloud.close)
            there = cloud.prepare("open", order)
            if tuple(there["kernels"]) != edge.kernels:
                logger.warning(
                    "The edge computes with %s (build %s) and the cloud with %s (build %s). Answers are "
                    "repeatable, but not bit for bit those of one engine",
                    *(*reversed(edge.kernels), *reversed(there["kernels"])),
                )
            own_scales, cloud_scales = find_scales(model, slices, edge, cloud, f"scales-{counts}", there)
            facts = CloudFacts(**cloud.prepare("load", cloud_scales))
            cloud.reopens_with([("open", order), ("load", cloud_scales)], facts.fingerprint)
            backend = SplitBackend(model, slices, edge, edge.load(own_scales), cloud, facts)
            cleanup.pop_all()
        backend.settings |= {"edge_first_layers": self._layers[0], "edge_last_layers": self._layers[1]}
        backend.settings |= {
            f"cloud_{key}": value for key, value in there["settings"].items() if key in _SHOWN
        }
        return backend
