"""What every mode needs in order to send settings and requests to another process."""

import dataclasses
import json
from typing import Any

from fleetwing.params import Retention, RetentionRange, SamplingParams

VERSION = 1

Json = dict[str, Any]


def dumps(message: object) -> str:
    """Floats come back bit for bit."""
    return json.dumps(message, separators=(",", ":"))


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
