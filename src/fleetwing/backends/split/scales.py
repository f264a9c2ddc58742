"""Balancing scales for both sides, from the sample that one engine would write.

The sample is written once, through the split, so its token ids stay at the edge too. The edge keeps the
scales, so that a cloud can start on a fresh machine without it.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu.loading import generate_calibration_text
from fleetwing.backends.cpu.weight_cache import load_or_pack
from fleetwing.backends.split.connection import CloudConnection
from fleetwing.backends.split.side import Scales, Side, linears_of
from fleetwing.backends.split.slicing import LayerSlice, Slices
from fleetwing.backends.step import SampleResult, Step
from fleetwing.models import Model

logger = logging.getLogger("fleetwing")


def find_scales(
    model: Model, slices: Slices, edge: Side, cloud: CloudConnection, name: str, there: Mapping[str, Any]
) -> tuple[Scales, Scales] | tuple[None, None]:
    """The edge's and the cloud's. `there` is what the cloud said of itself, on which the sample depends."""
    if not (edge.needs_scales or there["needs_scales"]):
        return None, None
    own = _width(slices[::2]) if edge.needs_scales else 0
    total = own + (_width([slices.middle]) if there["needs_scales"] else 0)
    formats = dict.fromkeys(str(each["quantization"]) for each in (edge.settings, there["settings"]))
    kind = "-".join([*formats, edge.kernels[1], name])

    def calibrate() -> NDArray[np.uint8]:
        logger.info("Calibrating the weights through the cloud; later starts read the outcome from the cache")
        return _calibrate(model, edge, cloud).view(np.uint8)

    found = load_or_pack(model.checkpoint, kind, tuple(there["kernels"]), 4 * total, calibrate)
    scales = found.memory.view(np.float32)
    return scales[:own], scales[own:]


def _width(slices: Sequence[LayerSlice]) -> int:
    return sum(op.input.width for op in linears_of(slices))


def _calibrate(model: Model, edge: Side, cloud: CloudConnection) -> Scales:
    cloud.prepare("start_calibration")
    first, last = edge.start_calibration()

    def run(step: Step) -> list[SampleResult]:
        samples, step.samples = step.samples, []
        first.run(step)
        step.features = first.output()
        step.features, step.samples = cloud.prepare("measure", step), samples
        return last.run(step)

    generate_calibration_text(model.vocab_size, run)
    return np.concatenate([edge.finish_calibration(), cloud.prepare("finish_calibration")])
