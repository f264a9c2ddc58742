"""What every mode needs in order to send settings and requests to another process."""

import dataclasses
import json
import os
from typing import Any

from fleetwing.params import Retention, RetentionRange, SamplingParams
from fleetwing.system import expand_home

VERSION = 1

Json = dict[str, Any]


def dumps(message: object) -> str:
    """Floats come back bit for bit."""
    return json.dumps(message, separators=(",", ":"))


def portable_option(name: str, value: Any) -> Any:
    """For the model or a keyword of `LLM`. Paths become absolute, as a replica starts in another folder."""
    may_be_path = name in ("model", "draft_model", "chat_template") and isinstance(value, str)
    if isinstance(value, os.PathLike) or (may_be_path and os.path.exists(value)):  # noqa: PTH110
        return str(expand_home(value).absolute())
    return value


def pack_params(params: SamplingParams) -> Json:
    fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    fields["logit_bias"] = None if params.logit_bias is None else list(params.logit_bias.items())
    fields["retention"] = params.retention and dataclasses.asdict(params.retention)
    return fields


def unpack_params(fields: Json) -> SamplingParams:
    fields = dict(fields)
    if retention := fields["retention"]:
        retention = retention | {"ranges": [RetentionRange(**span) for span in retention["ranges"]]}
        fields["retention"] = Retention(**retention)
    if fields["logit_bias"] is not None:
        fields["logit_bias"] = dict(fields["logit_bias"])
    return SamplingParams(**fields)
