"""Cuts a Program between layers, where the residual stream is all that passes from one op to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import OverlayRows, Step
from fleetwing.errors import ConfigError
from fleetwing.ir.ops import Attention, Input, Op, Overlay, Value
from fleetwing.ir.program import Graph, Program


@dataclass(frozen=True)
class LayerSlice:
    """Some layers. Unless they are the last, their first tap is the stream that they pass on."""

    graph: Graph
    source: Graph | None
    groups: list[int]  # the whole model's number for each of its KV groups
    columns: slice | None  # of the overlay, if it reads any

    def narrow(self, step: Step, features: NDArray[np.float32] | None) -> Step:
        """Its share of a step, without draws. Lists are copied, so that it can run later."""
        overlay = None
        if step.overlay and self.columns:
            overlay = OverlayRows(step.overlay.rows.copy(), step.overlay.values[:, self.columns].copy())
        return Step(
            step.token_ids.copy(),
            step.query_offsets.copy(),
            step.context_lengths.copy(),
            [[table.copy() for table in step.block_tables[group]] for group in self.groups],
            adapters=step.adapters.copy(),
            trees=[tree.copy() for tree in step.trees],
            features=features,
            overlay=overlay,
            shifts=None if step.shifts is None else step.shifts.copy(),
            source_lengths=step.source_lengths.copy(),
        )

    def narrow_sources(self, step: Step | None) -> Step | None:
        return self.narrow(step, np.array(step.features)) if step else None


class Slices(NamedTuple):
    first: LayerSlice
    middle: LayerSlice
    last: LayerSlice


def cut(program: Program, first_layers: int, last_layers: int) -> Slices:
    streams = program.layer_inputs
    if first_layers + last_layers >= len(streams):
        raise ConfigError(
            f"edge_first_layers ({first_layers}) and edge_last_layers ({last_layers}) leave none of the "
            f"model's {len(streams)} layers for the cloud"
        )
    bounds = [0, first_layers, len(streams) - last_layers, len(streams)]
    ends = {op.output: index + 1 for index, op in enumerate(program.body)}
    pools = [ops[0].pool for ops in program.attention_groups]
    slices = []
    for start, stop in pairwise(bounds):
        is_last = stop == len(streams)
        ops = program.body[ends[streams[start]] if start else 0 : None if is_last else ends[streams[stop]]]
        taps = [tap for tap in program.taps if any(op.output == tap for op in ops)]
        ops, columns = _own_overlay(ops)
        body = (Input(streams[start], 0), *ops) if start else ops
        graph = (
            Program(body, program.head, taps=tuple(taps))
            if is_last
            else Graph(body, taps=tuple(dict.fromkeys([streams[stop], *taps])))
        )
        source = _source_layers(program.source, start, stop) if program.source else None
        groups = [pools.index(layers[0].pool) for layers in graph.attention_groups]
        slices.append(LayerSlice(graph, source, groups, columns))
    return Slices(*slices)


def by_tap(taps: Sequence[Value], values: NDArray[np.float32]) -> dict[Value, NDArray[np.float32]]:
    """Takes apart taps that lie side by side."""
    parts = np.split(values, np.cumsum([tap.width for tap in taps]), axis=1)
    return dict(zip(taps, parts, strict=False))


def _own_overlay(ops: tuple[Op, ...]) -> tuple[tuple[Op, ...], slice | None]:
    """So that an image's embeddings stay with the layers that read them."""
    overlays = [op for op in ops if isinstance(op, Overlay)]
    if not overlays:
        return ops, None
    low, high = min(op.start for op in overlays), max(op.start + op.output.width for op in overlays)
    moved = (op._replace(start=op.start - low) if isinstance(op, Overlay) else op for op in ops)
    return tuple(moved), slice(low, high)


def _source_layers(source: Graph, start: int, stop: int) -> Graph:
    """Each layer of a source reads the input, and ends by storing its keys and values."""
    inputs = [op for op in source.body if isinstance(op, Input)]
    ends = [len(inputs), *(index + 1 for index, op in enumerate(source.body) if isinstance(op, Attention))]
    return replace(source, body=(*inputs, *source.body[ends[start] : ends[stop]]))
