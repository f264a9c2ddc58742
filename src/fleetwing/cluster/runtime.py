"""`fleetwing serve` on replicas: the same server, with a `Fleet` where its engine would be."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Unpack

from fleetwing.cluster.dispatcher import PortableRequest
from fleetwing.cluster.fleet import Fleet
from fleetwing.cluster.messages import ReplicaHandle, describe_files
from fleetwing.cluster.session import ray_session, require_ray
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.cluster.wire import Json, dumps, pack_params
from fleetwing.config import EngineConfig
from fleetwing.config_kinds import MODEL
from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.runtime import BaseRuntime
from fleetwing.frontend.text.messages import with_images
from fleetwing.models import Model
from fleetwing.params import SamplingParams
from fleetwing.server.service import Service
from fleetwing.server.settings import ServerSettings

# Runs replicas of a model, with the keywords of `LLM`, under these names.
Deploy = Callable[[str, dict[str, Any], Sequence[str]], AbstractContextManager[Mapping[str, ReplicaHandle]]]


class FleetRuntime(BaseRuntime[Fleet]):
    """It loads no weights. Without `deploy`, the replicas run on Ray."""

    def __init__(
        self, model: str, config: EngineConfig, cluster: ClusterSettings, deploy: Deploy | None = None
    ) -> None:
        self._cluster = cluster
        self._deploy = deploy or partial(_on_ray, cluster.ray_address)
        self._stack = ExitStack()
        super().__init__(model, config)

    def prepare(
        self, prompt: object, params: SamplingParams, *, splits_reasoning: bool = False
    ) -> OutputProcessor:
        job = super().prepare(prompt, params, splits_reasoning=splits_reasoning)
        return _with_origin(
            job, params, {"prompt": prompt, "options": {"splits_reasoning": splits_reasoning}}
        )

    def prepare_chat(
        self, messages: object, params: SamplingParams, **options: Unpack[ChatOptions]
    ) -> OutputProcessor:
        pictures = self.renderer.load_images(messages)
        job = super().prepare_chat(with_images(messages, pictures), params, **options)
        # A replica is told what we have found, so that it decodes a picture only to encode it.
        messages = with_images(messages, [vars(each) | {"digest": each.digest.hex()} for each in pictures])
        return _with_origin(job, params, {"messages": messages, "options": options})

    def submit(self, processors: Sequence[OutputProcessor]) -> None:
        for job in processors:
            assert isinstance(job.request, PortableRequest)
            job.request = dataclasses.replace(job.request, streams=job.on_delta is not None)
        super().submit(processors)

    def outage(self) -> str | None:
        return self.engine.totals.outage()

    def close(self) -> None:
        with self._stack:
            super().close()

    def _open_engine(self, name: str, model: Model) -> Fleet:
        name, names = MODEL.to_wire(name), list(self._cluster.roles)
        files = describe_files(self.source, self.config)
        with ExitStack() as stack:
            links = stack.enter_context(
                self._deploy(name, dataclasses.replace(self.config, adapters=None).to_wire(), names)
            )
            fleet = Fleet(links, self._cluster, files, self.config.cache_event_capacity)
            self._stack = stack.pop_all()
        return fleet


class FleetService(Service):
    def __init__(
        self,
        model: str,
        settings: ServerSettings,
        config: EngineConfig,
        *,
        cluster: ClusterSettings,
        deploy: Deploy | None = None,
    ) -> None:
        if deploy is None:
            require_ray()
        self._cluster = cluster
        self._deploy = deploy
        super().__init__(model, settings, config)
        self.metrics.registry.register(self._fleet.totals)

    def _open_runtime(self, model: str, config: EngineConfig) -> tuple[FleetRuntime, int]:
        runtime = FleetRuntime(model, config, self._cluster, self._deploy)
        self._fleet = runtime.engine
        return runtime, len(self._cluster.roles)


@contextmanager
def _on_ray(
    address: str | None, model: str, options: dict[str, Any], names: Sequence[str]
) -> Iterator[Mapping[str, ReplicaHandle]]:
    with ray_session(address):
        from fleetwing.cluster.deployment import deployed

        with deployed(model, options, names) as links:
            yield links


def _with_origin(job: OutputProcessor, params: SamplingParams, origin: Json) -> OutputProcessor:
    request = job.request
    settled = {"adapter": None, "max_tokens": request.max_tokens, "min_tokens": request.min_tokens}
    text = dumps(origin | {"params": pack_params(params) | settled})
    job.request = PortableRequest(**vars(request), origin=text)
    return job
