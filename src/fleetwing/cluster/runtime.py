"""A fleet in the place of an engine: the runtime, and its two users, the server and the batch runner."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from fleetwing import __version__
from fleetwing.batch.items import BatchItem, EngineSetup, ItemError, Outcome
from fleetwing.batch.runner import BatchRunner, PreparedItem, PreparedPooling
from fleetwing.cluster.dispatcher import PortableRequest
from fleetwing.cluster.fleet import Fleet
from fleetwing.cluster.messages import (
    VERSION,
    ReplicaHandle,
    ReplicaSpec,
    digest_model_files,
    dumps,
    pack_images,
    pack_params,
    pack_pooling,
)
from fleetwing.cluster.session import ray_session, require_ray
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.config import EngineConfig
from fleetwing.config_kinds import MODEL
from fleetwing.engine.request import EngineRequest
from fleetwing.errors import EngineError
from fleetwing.frontend.handle import RequestHandle
from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.renderer import TokenPrompt
from fleetwing.frontend.runtime import BaseRuntime
from fleetwing.frontend.text.infill import LineLimits
from fleetwing.frontend.text.messages import with_images
from fleetwing.loader import may_drop_tower
from fleetwing.models import Model
from fleetwing.params import SamplingParams
from fleetwing.server.models import ModelOffer
from fleetwing.server.service import Service
from fleetwing.server.settings import ServerSettings

logger = logging.getLogger("fleetwing")


@contextmanager
def deploy(spec: ReplicaSpec, cluster: ClusterSettings) -> Iterator[Mapping[str, ReplicaHandle]]:
    """Runs the cluster's replicas on Ray, and gives a handle for each by its name."""
    with ray_session(cluster.ray_address):
        from fleetwing.cluster.deployment import deployed

        with deployed(spec, cluster) as handles:
            yield handles


class FleetRuntime(BaseRuntime[Fleet]):
    """A runtime whose engine is a fleet. It loads no weights, and its requests carry their inputs along."""

    def __init__(self, model: str, config: EngineConfig, cluster: ClusterSettings) -> None:
        require_ray()  # before the model is downloaded
        self._cluster = cluster
        self._deployment = ExitStack()
        super().__init__(model, config)

    def prepare(
        self,
        prompt: object,
        params: SamplingParams,
        *,
        splits_reasoning: bool = False,
        line_limits: LineLimits | None = None,
    ) -> OutputProcessor:
        options: dict[str, Any] = {"splits_reasoning": splits_reasoning, "line_limits": line_limits}
        return _made_portable(super().prepare(prompt, params, **options), "prompt", prompt, params, options)

    def _prepare_chat(
        self, messages: object, params: SamplingParams, options: ChatOptions, *, is_row: bool
    ) -> OutputProcessor:
        images, kind = self.renderer.load_images(messages), "row" if is_row else "chat"
        processor = super()._prepare_chat(with_images(messages, images), params, options, is_row=is_row)
        return _made_portable(processor, kind, pack_images(messages, images), params, options)

    def prepare_untemplated(self, messages: object, params: SamplingParams) -> OutputProcessor:
        images = self.renderer.load_images(messages)
        processor = super().prepare_untemplated(with_images(messages, images), params)
        return _made_portable(processor, "untemplated", pack_images(messages, images), params, {})

    def submit(self, processors: Sequence[RequestHandle[Any]]) -> None:
        for processor in processors:
            if isinstance(processor, OutputProcessor):
                assert isinstance(processor.request, PortableRequest)
                processor.request = replace(processor.request, streams=processor.on_delta is not None)
            elif not isinstance(processor.request, PortableRequest):
                processor.request = self._portable_pooling(processor.request)
        super().submit(processors)

    @property
    def pooling_batch(self) -> int:
        return super().pooling_batch * len(self._cluster.roles)

    def outage(self) -> str | None:
        return self.engine.stats.outage()

    def close(self) -> None:
        with self._deployment:
            super().close()

    def _portable_pooling(self, request: EngineRequest) -> PortableRequest:
        if not self._pooling_reuses:  # so that the router follows no prefix
            request = replace(request, max_reuse=0)
        inputs = {"kind": "pooling", "fields": pack_pooling(request)}
        return PortableRequest(**vars(request), inputs=dumps(inputs))

    def _open_engine(self, name: str, model: Model) -> Fleet:
        program = model.program
        pools_last = program.pooling is not None and program.pooling.modes == ("lasttoken",)
        self._pooling_reuses = pools_last and not program.is_encoder_only
        spec = ReplicaSpec(
            version=(VERSION, __version__),
            model=MODEL.to_wire(name),
            config=replace(self.config, adapters=None).to_wire(),  # The fleet sends their weights.
            files=digest_model_files(self.source, self.config),
        )
        with ExitStack() as stack:
            handles = stack.enter_context(deploy(spec, self._cluster))
            fleet = Fleet(handles, self._cluster, self.config.cache_event_capacity)
            self._deployment = stack.pop_all()
        if may_drop_tower(model, self.config) and not fleet.image_bytes:  # Each replica decides for itself.
            self.renderer.refuse_images(
                "a replica has too little memory for them. Give it more, or set max_image_tokens to load "
                "the vision tower anyway"
            )
        return fleet


def _made_portable(
    processor: OutputProcessor, kind: str, source: object, params: SamplingParams, options: object
) -> OutputProcessor:
    request = processor.request
    settled = {"adapter": None, "max_tokens": request.max_tokens, "min_tokens": request.min_tokens}
    inputs = {"kind": kind, "source": source, "params": pack_params(params) | settled, "options": options}
    processor.request = PortableRequest(**vars(request), inputs=dumps(inputs))
    return processor


class FleetService(Service):
    """The server's service on a fleet, with the fleet's metrics beside its own."""

    def __init__(self, offer: ModelOffer, settings: ServerSettings, cluster: ClusterSettings) -> None:
        self._cluster = cluster
        super().__init__([offer], settings, engines=len(cluster.roles))

    def _open_runtime(self, model: str, config: EngineConfig) -> FleetRuntime:
        runtime = FleetRuntime(model, config, self._cluster)
        self.metrics.registry.register(runtime.engine.stats)
        return runtime


class FleetRunner(BatchRunner):
    """The batch runner on a fleet. A fault of the fleet's stops the run, and fails no item."""

    def __init__(self, runtime: FleetRuntime, model_name: str, concurrency: int) -> None:
        """`concurrency` is for each replica."""
        self._fleet = fleet = runtime.engine
        shortest = min(fleet.replicas, key=lambda replica: replica.max_model_len)
        setup = EngineSetup.of(shortest.settings, fleet.max_model_len)
        super().__init__(runtime, setup, model_name, concurrency * len(fleet.replicas))
        self._hardware_seen: set[str] = set()

    def profile(self) -> dict[str, Any]:
        return self._fleet.profile()

    def _check_engine(self) -> None:
        self._fleet.check_restarts()

    def _pin(self, prefix: TokenPrompt, params: SamplingParams, for_images: bool) -> None:
        """Nothing to do here: each replica pins a prefix when it first gets a request that names one."""

    def _engine_request(self, item: BatchItem, request: EngineRequest, pinned: int) -> EngineRequest:
        assert isinstance(request, PortableRequest)
        return replace(request, pinned_prefix=pinned)

    def _outcome(self, prepared: PreparedItem | PreparedPooling) -> Outcome:
        settings = []
        for handle in prepared.handles:
            assert isinstance(handle.request, PortableRequest)
            if handle.request.route.is_abandoned:
                raise EngineError(handle.future.result().error)
            settings += handle.request.route.settings
        outcome = super()._outcome(prepared)
        if settings and not isinstance(outcome, ItemError):
            hardware = dict.fromkeys(EngineSetup.of(each, 0).hardware for each in settings)
            outcome.origin["hardware"] = " and ".join(hardware)
            for each in hardware:
                self._note_hardware(each)
        return outcome

    def _note_hardware(self, hardware: str) -> None:
        if len(self._hardware_seen) == 1 and hardware not in self._hardware_seen:
            logger.warning(
                "replicas answer on unlike hardware (%s; %s), which may word an answer otherwise; "
                "each answer's `origin` says which gave it",
                *sorted([*self._hardware_seen, hardware]),
            )
        self._hardware_seen.add(hardware)
