"""Launches an Attention op: the rotation and the KV write, and then its wide and narrow tiles."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fleetwing.backends.cuda import tiles
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import attention, store
from fleetwing.backends.cuda.kernels.rows import TILE_SIZE
from fleetwing.backends.cuda.staging import StepShape
from fleetwing.backends.cuda.store import KVLayout
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.key_bias import Wave, key_waves
from fleetwing.backends.sizes import ceil_div, power_of_two, round_up
from fleetwing.ir.ops import Attention, QueryGrowth, Value
from fleetwing.ir.program import Graph

Views = Mapping[str, torch.Tensor]  # the sections of a step, on the GPU
_MOST_SPLITS = 64
_STATISTICS = 16  # words that follow each partial result, so that the next is aligned


class _Rotary(NamedTuple):
    """The rotation that some layers share. `turns` holds a step's cosines and sines."""

    rates: torch.Tensor
    axes: torch.Tensor
    last_in_window: int  # 0 without sinks
    turns: torch.Tensor


class _Waves(NamedTuple):
    """The key bias that a layer keeps out of its cache; see backends/key_bias.py."""

    table: torch.Tensor | None = None  # [KV head, field, channel]; see WAVE_FIELDS
    most: int = 0  # in one head, in whole runs


class AttentionLauncher:
    """Launches the Attention ops of one graph, and holds their scratch."""

    def __init__(
        self, device: CUDADevice, graph: Graph, weights: CUDAWeights, layout: KVLayout, rows: int
    ) -> None:
        self._device, self._weights, self._layout = device, weights, layout
        has_levels = any(layer.bits < 16 for layer in layout.layers.values())
        self.tiling = tiles.AttentionTiling(graph, avoids_warp_groups=has_levels and device.has_warp_groups)
        self.pools: Sequence[torch.Tensor] = []
        ops = [(op, layout.layers[op.output]) for op in graph.ops_of(Attention)]
        self._waves: dict[Value, _Waves] = {}
        for op, layer in ops:
            bias = op.key_bias if layer.bits < 16 else None
            if bias and (waves := key_waves(op, weights.checkpoint.read(bias))):
                most = round_up(max(map(len, waves)), attention.WAVE_RUN.value)
                self._waves[op.output] = _Waves(device.upload(_wave_table(waves, layer.padded)), most)
        queries = (
            op.heads.query * layer.padded * (1 + bool(op.sink_tokens)) * (1 + (op.output in self._waves))
            for op, layer in ops
        )
        self._queries = device.empty(max(1, rows * max(queries, default=0)), dtype=torch.float16)
        piece = max((op.heads.query * (layer.padded + _STATISTICS) for op, layer in ops), default=0)
        self._partials = device.empty(tiles.MOST_PIECES * piece, dtype=torch.float32)
        keys = {op.output: _rotation(op) for op, _ in ops if op.frequencies}
        shared = {key: self._rotary(*key, rows) for key in dict.fromkeys(keys.values())}
        self._rotaries, self._rotary_of = list(shared.values()), {v: shared[key] for v, key in keys.items()}
        held = (self._queries, self._partials, *(rotary.turns for rotary in self._rotaries))
        self.nbytes = sum(tensor.nbytes for tensor in held)

    def begin(self, shape: StepShape, views: Views) -> None:
        """Works out the step's rotations, once for all layers."""
        for rates, axes, last_in_window, turns in self._rotaries:
            columns = power_of_two(len(rates))
            height = max(1, TILE_SIZE // 8 // columns)
            self._device.launch(
                store.turn,
                (ceil_div(shape.rows, height), 2 if last_in_window else 1),
                *(turns, rates, axes, views["positions"], views.get("shifts"), shape.rows),
                LAST_IN_WINDOW=last_in_window,
                HALF=len(rates),
                TILE_ROWS=height,
                TILE_COLUMNS=columns,
            )

    def run(
        self, op: Attention, out: torch.Tensor, qkv: torch.Tensor, shape: StepShape, views: Views
    ) -> None:
        device, layer, heads = self._device, self._layout.layers[op.output], op.heads
        pool = self.pools[layer.group].view(-1)
        levels = pool[layer.start :].view(torch.float16 if layer.bits == 16 else torch.uint8)
        scales = pool[layer.planes[1][0] :].view(torch.float16) if layer.bits < 16 else None
        waves = self._waves.get(op.output, _Waves())
        has_shifts = waves.most and layer.keeps_shifts
        kept_shifts = pool[layer.planes[2][0] :].view(torch.int32) if has_shifts else None
        sizes = {"HEADS": heads.query, "SIZE": heads.size, "PADDED": layer.padded}
        block_bytes = self._layout.groups[layer.group].block_bytes
        cache = {
            "FORMAT": layer.dtype,
            "BITS": layer.bits,
            "STORED": layer.stored,
            "BLOCK_BYTES": block_bytes,
        }

        rotary, lanes = self._rotary_of.get(op.output), TILE_SIZE // 2 // layer.padded
        norms = map(self._weights.vector, op.norms[:2] if op.norms else (None, None))
        stored_heads, growth = heads.kv if op.stores else 0, op.query_growth or QueryGrowth(0, 0)
        device.launch(
            store.store,
            (ceil_div(shape.rows * (heads.query + 2 * stored_heads), lanes),),
            *(self._queries, levels, scales, qkv, *norms, rotary.turns if rotary else None),
            *(views[f"places {layer.group}"], waves.table, views["positions"]),
            *(None if kept_shifts is None else views.get("shifts"), kept_shifts),
            *(
                float(op.norms.epsilon) if op.norms else 0.0,
                float(op.rotary_gain),
                float(growth.rate),
                shape.rows,
            ),
            **sizes,
            **cache,
            KV_HEADS=stored_heads,
            KEYS_ARE_VALUES=op.keys_are_values,
            NORMS_VALUES=bool(op.norms and op.norms.values),
            PAIRS=len(op.frequencies),
            GROWTH_PERIOD=growth.period,
            HAS_SINKS=op.sink_tokens > 0,
            LANES=lanes,
        )
        if not heads.query:
            return

        mask = {"MASK": op.mask, "WINDOW": op.window or 0, "SINKS": op.sink_tokens, "RADIUS": op.radius}
        lookahead = views["lookahead"] if op.looks_ahead else None
        ceilings = "lengths" if op.mask == "all" else "ceilings"
        rows = [*(views[name] for name in ("positions", "floors", ceilings, "firsts")), lookahead]
        bias, sink_logits = map(self._weights.vector, (op.bias, op.sink_logits))
        for name, count, partials in (("wide", shape.wide, None), ("narrow", shape.narrow, self._partials)):
            if not count:
                continue
            # Contexts differ, so there are more programs than processors. One with no span ends at once.
            splits = min(max(8 * device.processors // (count * heads.kv), 2), _MOST_SPLITS)
            slices, tile_lanes = self.tiling.slices(op, narrow=partials is not None)
            device.launch(
                attention.attend,
                (count, heads.kv * slices, 1 if partials is None else splits),
                *(out, partials, self._queries, levels, scales, bias, sink_logits, waves.table, kept_shifts),
                *(views[name], *rows, views[f"starts {layer.group}"], views["tail"]),
                float(op.scale),
                **sizes,
                **cache,
                **mask,
                KV_HEADS=heads.kv,
                REACH=0 if bias is None else len(bias) // heads.query // 2,
                TREES=shape.has_paths,
                SLICES=slices,
                LANES=tile_lanes,
                KEYS=64 if layer.padded <= 128 else 32,  # Older Tritons miscompile fewer with int4.
                WAVES=waves.most,
                num_warps=8 if tile_lanes * layer.padded > 64 * 128 else 4,
                num_stages=3,
            )
        if shape.narrow:
            grid = (ceil_div(shape.rows * heads.query, lanes),)
            arguments = out, self._partials, sink_logits, *rows, shape.rows
            device.launch(attention.merge, grid, *arguments, **sizes, **mask, LANES=lanes)

    def _rotary(self, frequencies: tuple[float, ...], axes: tuple[int, ...], last: int, rows: int) -> _Rotary:
        device = self._device
        return _Rotary(
            device.upload(np.array(frequencies) / (2 * math.pi)),
            device.upload(np.array(axes or [0] * len(frequencies), np.int32)),
            last,
            device.empty(rows, 4 * len(frequencies), dtype=torch.float32),
        )


def _wave_table(waves: list[list[Wave]], channels: int) -> NDArray[np.int32]:
    table = np.zeros((len(waves), store.WAVE_FIELDS.value, channels), np.uint32)
    for fields, own in zip(table, waves, strict=True):
        for channel, axis, amplitude, phase, rate in own:
            fields[:-1, channel] = np.float32(amplitude).view(np.uint32), axis, phase, *divmod(rate, 1 << 32)
        fields[-1] = np.argsort(fields[0] == 0, kind="stable")  # The silent channels pad the list.
    return table.view(np.int32)


def _rotation(op: Attention) -> tuple[tuple[float, ...], tuple[int, ...], int]:
    return op.frequencies, op.axes, op.window - 1 if op.window and op.sink_tokens else 0
