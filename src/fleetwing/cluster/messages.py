"""What the driver and a replica say to each other: JSON text, with weights and KV blocks beside it as arrays.

The driver sends lists of *commands*:

    ["start", StartAttempt]    ["cancel", attempt]    ["unload", adapter]

"cancel" also unpins the prompt of a prefill attempt that has finished. A replica streams *reports*. The first
describes it, and each later one has its counters, the changes to its cache, and a list of *events*:

    [attempt, "token", choice, token, logprob, top]    [attempt, "end", choice, reason]
    [attempt, "finish", outcome]                       [attempt, "refused", error, is_node_fault]
    [attempt, "pulled", bytes]                         [attempt, "recomputed", cause]
    [None, "warning", text]
"""

import dataclasses
import json
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

import numpy as np

from fleetwing.batch.fingerprints import describe_setup, digest_image
from fleetwing.config import EngineConfig
from fleetwing.engine.request import EngineRequest, FinishedRequest, LogprobArrays
from fleetwing.errors import FleetwingError
from fleetwing.frontend.text.messages import image_parts, image_path, with_images
from fleetwing.params import Retention, RetentionRange, SamplingParams
from fleetwing.results import Metrics
from fleetwing.sources.base import ModelSource

if TYPE_CHECKING:
    from fleetwing.frontend.vision.images import ImageHandle

VERSION = 5

Json = dict[str, Any]
ReplicaEvent = Sequence[Any]


class ReplicaHandle(Protocol):
    """Calls the methods of one `Replica`. A call may wait while it restarts, and raises if it dies."""

    async def call(self, method: str, *arguments: Any) -> Any: ...

    def stream(self, method: str, *arguments: Any) -> AsyncGenerator[str, None]: ...

    def check_room(self) -> None:
        """Raises EngineError if the cluster has too few processors left to restart it."""


class ReplicaSpec(TypedDict):
    """What a replica loads, and what it must have in common with the driver."""

    version: tuple[int, str]  # of these messages, and of Fleetwing
    model: str
    config: Json  # from `EngineConfig.to_wire`
    files: Json  # from `digest_model_files`


class StartAttempt(TypedDict):
    """The command that starts an attempt."""

    attempt: int
    call: str
    inputs: str  # as in `PortableRequest`, like `streams` and `pinned_prefix`
    streams: bool
    pinned_prefix: int
    prompt: list[int]
    boundaries: list[int]
    seed: int
    adapter: int | None
    prompt_logprobs: int | None
    given: list[list[int]]  # each choice's tokens from earlier attempts
    is_prefill: bool  # it stops at the first token, and pins the prompt's blocks for a decode replica
    pull_from: tuple[str, int] | None  # the replica and the attempt that have pinned them
    cached_blocks: int  # so many leading blocks need not be pulled


class FileMismatchError(FleetwingError):
    """A replica's node lacks a file that the driver has, or has other contents in it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is missing or different; every node needs the same files at the same paths")


def dumps(message: object) -> str:
    """Compact JSON. Floats come back bit for bit."""
    return json.dumps(message, separators=(",", ":"))


def digest_model_files(source: ModelSource, config: EngineConfig) -> Json:
    """The digests of the files that decide answers, by the names that errors give them."""
    setup = describe_setup(source, config)
    return {name.replace("_", " "): setup.get(name) for name in ("model", "chat_template", "vocab_map")}


def pack_params(params: SamplingParams) -> Json:
    fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    fields["logit_bias"] = None if params.logit_bias is None else list(params.logit_bias.items())
    fields["retention"] = params.retention and dataclasses.asdict(params.retention)
    return fields


def unpack_params(fields: Json) -> SamplingParams:
    fields = dict(fields)
    fields["retention"] = _unpack_retention(fields["retention"])
    if fields["logit_bias"] is not None:
        fields["logit_bias"] = dict(fields["logit_bias"])
    return SamplingParams(**fields)


def _unpack_retention(fields: Json | None) -> Retention | None:
    if fields is None:
        return None
    fields = fields | {"ranges": [RetentionRange(**span) for span in fields["ranges"]]}
    return Retention(**fields)


def pack_pooling(request: EngineRequest) -> Json:
    """A pooling request, but for what `StartAttempt` carries. It is only numbers, so nothing is rebuilt."""
    fields = {name: value for name, value in vars(request).items() if isinstance(value, int | float | str)}
    retention = request.retention and dataclasses.asdict(request.retention)
    return fields | {"token_types": list(request.token_types), "retention": retention}


def unpack_pooling(fields: Json, prompt: list[int]) -> EngineRequest:
    fields = fields | {"retention": _unpack_retention(fields["retention"])}
    return EngineRequest(prompt=prompt, **fields)


def pack_images(messages: object, images: Sequence["ImageHandle"]) -> Any:
    """The messages with each image as the fields of its handle, so a replica decodes it only to encode it.

    A data URL travels whole. A file travels as its path and digest, so waiting requests hold no copy of it.
    """
    packed = []
    for part, image in zip(image_parts(messages), images, strict=True):
        fields = vars(image) | {"digest": image.digest.hex()}
        if isinstance(part.source, str) and (path := image_path(part.source)):
            fields |= {"source": str(path.absolute()), "file_digest": digest_image(part.source)}
        packed.append(fields)
    return with_images(messages, packed)


def unpack_images(messages: object) -> Any:
    return with_images(messages, [_unpack_image(part.source) for part in image_parts(messages)])


def _unpack_image(fields: Any) -> "ImageHandle":
    from fleetwing.frontend.vision.images import ImageHandle

    if file_digest := fields.pop("file_digest", None):
        if digest_image(fields["source"]) != file_digest:
            raise FileMismatchError(fields["source"])
        fields["source"] = Path(fields["source"])
    return ImageHandle(**fields | {"digest": bytes.fromhex(fields["digest"])})


def pack_outcome(outcome: FinishedRequest) -> Json:
    scores = [b64encode(each).decode() for each in outcome.prompt_scores.arrays()]
    pooled = None if outcome.pooled is None else b64encode(outcome.pooled.tobytes()).decode()
    return vars(outcome) | {"prompt_scores": scores, "metrics": vars(outcome.metrics), "pooled": pooled}


def unpack_outcome(fields: Json) -> FinishedRequest:
    scores = LogprobArrays()
    for each, packed in zip(scores.arrays(), fields["prompt_scores"], strict=True):
        each.frombytes(b64decode(packed))
    fields = fields | {"prompt_scores": scores, "metrics": Metrics(**fields["metrics"])}
    if fields["pooled"] is not None:
        fields["pooled"] = np.frombuffer(b64decode(fields["pooled"]), np.float32).copy()
    return FinishedRequest(**fields)
