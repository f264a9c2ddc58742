"""Cuts a Program between layers, where the residual stream is all that passes from one op to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import OverlayRows, Step
from fleetwing.errors import ConfigError
from fleetwing.ir.ops import Attention, Value
from fleetwing.ir.program import Graph, Program


@dataclass(frozen=True)
class LayerSlice:
    """Some layers of a Program. Unless they are the last, their first tap is the stream that they pass on."""

    program: Graph
    groups: list[int]  # the whole model's number for each of its cache groups, of which it may have none
    columns: range  # of the overlay, so that an image's embeddings stay with the layers that read them

    def narrow(self, step: Step) -> Step:
        """Its share of a step: its own tables, overlay and snapshots, and the samples if it has the head."""
        overlay = None
        if step.overlay and self.columns:
            values = step.overlay.values[:, self.columns.start : self.columns.stop]
            overlay = OverlayRows(step.overlay.rows, np.ascontiguousarray(values))
        tables = [step.block_tables[group] for group in self.groups]
        samples = step.samples if self.program.head else []
        snapshots = step.snapshots if step.snapshots and self.program.recurrent_ops else []
        return replace(step, block_tables=tables, overlay=overlay, samples=samples, snapshots=snapshots)


class Slices(NamedTuple):
    """A Program cut in three."""

    first: LayerSlice
    middle: LayerSlice
    last: LayerSlice


def cut(program: Program, first_layers: int, last_layers: int) -> Slices:
    """The edge's first layers, the cloud's, and the edge's last."""
    count, specs = len(program.layers), list(program.cache_groups)
    if first_layers + last_layers >= count:
        raise ConfigError(
            f"edge_first_layers ({first_layers}) and edge_last_layers ({last_layers}) leave none of the "
            f"model's {count} layers for the cloud"
        )
    slices = []
    for start, stop in pairwise([0, first_layers, count - last_layers, count]):
        part = program.cut(start, stop)
        _check_part(program, part)
        groups = [specs.index(spec) for spec in part.cache_groups]
        slices.append(LayerSlice(part.with_own_overlay(), groups, part.overlay_columns))
    return Slices(*slices)


def _check_part(program: Program, part: Graph) -> None:
    if part.missing_values:
        raise ConfigError(
            "edge_first_layers and edge_last_layers cannot be used with this model: each of its layers has "
            "an embedding of its own for every token, which would tell the cloud the text"
        )
    if part.missing_slots:
        slots = {op.cache for op in program.ops_of(Attention) if not op.stores}
        stored_at = min(i for i, op in enumerate(program.body) if op.cache in slots)
        needed = 1 + sum(layer.start > stored_at for layer in program.layers)
        raise ConfigError(
            f"This model's last layers attend to the keys and values of earlier ones, so its last {needed} "
            f"must stay together: edge_last_layers must be at least {needed}"
        )


def by_tap(taps: Sequence[Value], values: NDArray[np.float32]) -> dict[Value, NDArray[np.float32]]:
    """Takes apart taps that lie side by side."""
    parts = np.split(values, np.cumsum([tap.width for tap in taps]), axis=1)
    return dict(zip(taps, parts, strict=False))
