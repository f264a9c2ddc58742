"""What the front and a replica say to each other: JSON text, with weights and KV blocks beside it as arrays.

The front sends orders: "start" begins a leg, which is one replica's part of a request, "cancel" ends a leg
or unpins its prompt, and "unload" drops an adapter. A replica streams reports, whose events are lists that
begin with the leg and a kind.
"""

import dataclasses
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Protocol

from fleetwing.backends.step import SampleResult
from fleetwing.batch.fingerprints import describe_setup
from fleetwing.cache.events import RequestStats
from fleetwing.cache.tiers.transfer import KVTransfer
from fleetwing.cluster.wire import Json
from fleetwing.config import EngineConfig
from fleetwing.engine.request import FinishedRequest, LogprobArrays
from fleetwing.sources.adapters import Adapter, LoRAFactors
from fleetwing.sources.base import ModelSource


class ReplicaHandle(Protocol):
    """Reaches the methods of one `Replica`. A call may wait while it restarts, and raises if it dies."""

    async def call(self, method: str, *arguments: Any) -> Any: ...

    def stream(self, method: str, *arguments: Any) -> AsyncGenerator[str, None]: ...


def unpack_drawn(token: int, logprob: float, top: list[list[Any]]) -> SampleResult:
    return SampleResult(token, logprob, [(other, score) for other, score in top])


def pack_outcome(outcome: FinishedRequest) -> Json:
    scores = [b64encode(each).decode() for each in outcome.prompt_scores.arrays()]
    return vars(outcome) | {"prompt_scores": scores, "blocks": dataclasses.asdict(outcome.blocks)}


def unpack_outcome(fields: Json) -> FinishedRequest:
    scores = LogprobArrays()
    for each, packed in zip(scores.arrays(), fields["prompt_scores"], strict=True):
        each.frombytes(b64decode(packed))
    fields = fields | {"prompt_scores": scores, "blocks": RequestStats(**fields["blocks"])}
    return FinishedRequest(**fields)


def pack_adapter(adapter: Adapter) -> Json:
    return {"digest": adapter.digest, "layers": {name: list(pair) for name, pair in adapter.layers.items()}}


def unpack_adapter(fields: Mapping[str, Any]) -> Adapter:
    return Adapter({name: LoRAFactors(*pair) for name, pair in fields["layers"].items()}, fields["digest"])


def pack_shipment(shipment: KVTransfer) -> Json:
    return {name: getattr(shipment, name) for name in ("fingerprint", "name", "indices", "data")}


def describe_files(source: ModelSource, config: EngineConfig) -> Json:
    """The digests of the files that decide answers. A replica must have the same as its front."""
    setup = describe_setup(source, config)
    return {name.replace("_", " "): setup.get(name) for name in ("model", "chat_template", "vocab_map")}
