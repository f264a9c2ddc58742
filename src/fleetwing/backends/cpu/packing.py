"""Reads a checkpoint into its Layout, a few megabytes at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, PANEL, Machine
from fleetwing.backends.cpu.layout import Layout, MatrixSlot, Names
from fleetwing.backends.cpu.stored import RUNS, arrange, in_runs, write_panels
from fleetwing.sources.checkpoint import Checkpoint

Energies = Mapping[Names, NDArray[np.float64]]  # the mean square of each input channel of a matrix

_CHUNK_WEIGHTS = 1 << 21


def pack_weights(
    machine: Machine,
    checkpoint: Checkpoint,
    layout: Layout,
    memory: NDArray[np.uint8],
    input_scales: Energies,
) -> Energies:
    """Fills `memory`, and returns the energy of each matrix's columns. A matrix with no scales gets ones."""
    for names, vector in layout.vectors.items():
        slices = _slices(checkpoint, names, vector.gated, 0, vector.size)
        pieces = [checkpoint.read(name, rows).ravel() for name, rows in slices]
        vector.within(memory)[:] = _in_panel_order(pieces, vector.gated, vector.size)
    energies = {}
    for names, slot in layout.matrices.items():
        if slot.format in RUNS:
            _pack_levels(checkpoint, names, slot, memory)
            continue
        columns = checkpoint.tensors[names[0]].shape[1]
        scales = slot.input_scales.within(memory) if slot.input_scales else None
        if scales is not None:
            scales[:] = 1
            scales[:columns] = input_scales.get(names, 1)
        squares = np.zeros(columns)
        for first, weights in _chunks(checkpoint, names, slot):
            squares += np.square(weights[:, :columns]).sum(axis=0)
            machine.pack(
                slot.format, weights, scales, slot.within(memory)[first : first + len(weights) // PANEL]
            )
        energies[names] = squares / (slot.shape[0] * PANEL)
    return energies


def _pack_levels(checkpoint: Checkpoint, names: Names, slot: MatrixSlot, memory: NDArray[np.uint8]) -> None:
    arrangement = arrange([checkpoint.quantized[name] for name in names])
    assert arrangement
    if slot.input_order and arrangement.order is not None:
        order = slot.input_order.within(memory).view(np.int32)
        order[:] = np.concatenate([arrangement.order, np.arange(len(arrangement.order), len(order))])
    for first, count in _runs_of_panels(slot):
        pieces = [
            in_runs(checkpoint.quantized[name], rows, arrangement)
            for name, rows in _slices(checkpoint, names, slot.gated, first * PANEL, count * PANEL)
        ]
        codes, words = (
            _in_panel_order(parts, slot.gated, count * PANEL) for parts in zip(*pieces, strict=True)
        )
        write_panels(slot.format, codes, words, slot.within(memory)[first : first + count])


def _chunks(
    checkpoint: Checkpoint, names: Names, slot: MatrixSlot
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Runs of whole panels, padded with zeros, each with the number of its first."""
    for first, count in _runs_of_panels(slot):
        slices = _slices(checkpoint, names, slot.gated, first * PANEL, count * PANEL)
        values = _in_panel_order([checkpoint.read(*each) for each in slices], slot.gated, count * PANEL)
        padding = slot.shape[1] * GROUP - values.shape[1]
        yield first, np.pad(values, ((0, 0), (0, padding))) if padding else values


def _runs_of_panels(slot: MatrixSlot) -> Iterator[tuple[int, int]]:
    panels, groups, _ = slot.shape
    most = max(1, _CHUNK_WEIGHTS // (PANEL * groups * GROUP))
    return ((first, min(most, panels - first)) for first in range(0, panels, most))


def _slices(
    checkpoint: Checkpoint, names: Names, gated: bool, start: int, count: int
) -> Iterator[tuple[str, slice]]:
    """Where `count` rows in panel order come from."""
    for name in names:
        height = checkpoint.tensors[name].shape[0]
        begin, end = (start // 2, (start + count) // 2) if gated else (max(start, 0), start + count)
        if begin < min(end, height):
            yield name, slice(begin, min(end, height))
        start -= 0 if gated else height


def _in_panel_order(pieces: Sequence[NDArray[Any]], gated: bool, count: int) -> NDArray[Any]:
    """Stacked or, if gated, by turns of half a panel. Rows of zeros make up the count."""
    row_shape, dtype = pieces[0].shape[1:], pieces[0].dtype
    if not gated:
        missing = np.zeros((count - sum(map(len, pieces)), *row_shape), dtype)
        return pieces[0] if len(pieces[0]) == count else np.concatenate([*pieces, missing])
    halves = np.zeros((2, count // 2, *row_shape), dtype)
    halves[:, : len(pieces[0])] = pieces
    return halves.reshape(2, -1, PANEL // 2, *row_shape).swapaxes(0, 1).reshape(count, *row_shape)
