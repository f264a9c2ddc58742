"""What crosses between the edge and the cloud: a safetensors file of arrays, one of which is JSON text."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from fleetwing.backends.base import Overlaid, Step
from fleetwing.errors import ConfigError

VERSION = 1
# All of a step that crosses. Token ids and draws are not among it.
_STEP_FIELDS = (
    "query_offsets", "context_lengths", "block_tables", "adapters", "trees",
    "features", "overlay", "shifts", "source_lengths",
)  # fmt: skip


def pack(content: object) -> bytes:
    arrays: dict[str, Any] = {}

    def convert(value: object) -> object:
        if isinstance(value, Step):
            return {"$step": {name: getattr(value, name) for name in _STEP_FIELDS}}
        if not isinstance(value, np.ndarray):
            raise TypeError(f"A message cannot hold a {type(value).__name__}")
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return {"$array": name}

    text = json.dumps([VERSION, content], separators=(",", ":"), default=convert)
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(text.encode(), np.uint8)})


def unpack(message: bytes) -> Any:
    arrays = safetensors.numpy.load(message)

    def restore(value: dict[str, Any]) -> object:
        if fields := value.get("$step"):
            fields["overlay"] = fields["overlay"] and Overlaid(*fields["overlay"])
            return Step([0] * fields["query_offsets"][-1], **fields)
        return arrays[value["$array"]] if "$array" in value else value

    version, content = json.loads(arrays["json"].tobytes(), object_hook=restore)
    if version != VERSION:
        raise ConfigError("The edge and the cloud need the same release of Fleetwing")
    return content
