"""What the split asks of each side, whichever device it computes on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import Machine
from fleetwing.backends.split.slicing import LayerSlice
from fleetwing.backends.stage import Stage
from fleetwing.backends.step import SampleResult, Step
from fleetwing.ir.ops import Linear
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.sources.digest import checkpoint_digest

if TYPE_CHECKING:
    from fleetwing.backends.cuda.device import CUDADevice

Scales = NDArray[np.float32]  # the balancing scales of some linear ops, end to end


def graphs_of(slices: Sequence[LayerSlice]) -> list[Graph]:
    return [graph for each in slices for graph in (each.graph, each.source) if graph]


def linears_of(slices: Sequence[LayerSlice]) -> list[Linear]:
    return [op for graph in graphs_of(slices) for op in graph.ops if isinstance(op, Linear)]


def identity(model: Model, layers: LayerSlice) -> str:
    """A digest of the model and of the ops that a side runs, which both sides must agree on."""
    return xxhash.xxh3_128_hexdigest(repr((checkpoint_digest(model.checkpoint), layers)).encode())


class SampleMeter(Protocol):
    """Runs one slice's share of the calibration sample."""

    def run(self, step: Step) -> list[SampleResult]: ...

    def output(self) -> NDArray[np.float32]: ...


class Side(Protocol):
    """Some slices on a CPU or on a card."""

    settings: dict[str, str | int]
    kernels: tuple[str, str]  # their build, and the instruction set
    needs_scales: bool
    weight_bytes: int  # this and the next are known after `load`
    fingerprint: str

    @property
    def device(self) -> "CUDADevice | None": ...

    @property
    def machine(self) -> Machine | None: ...

    def start_calibration(self) -> Sequence[SampleMeter]:
        """A meter for each slice. A side that needs no scales still runs the sample for the other."""

    def finish_calibration(self) -> Scales:
        """Empty unless it `needs_scales`."""

    def load(self, scales: Scales | None) -> Sequence[Stage]:
        """A stage for each slice. The first has the encoder."""

    def room(self) -> int | None:
        """The bytes that are left for a cache, if the system tells."""
