"""The formats that hold a quantized checkpoint's own levels. native/kernels.h gives their layouts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, PANEL, Format
from fleetwing.sources.quantized import Quantized

# How many input channels share a scale, the smallest format of each kind first.
RUNS = {Format.uint4: GROUP, Format.uint4_32: GROUP // 2, Format.e4m3: GROUP}
_HALF = PANEL // 2
_E4M3_GAIN = np.float32(256)  # The kernel reads a code as fp16, which makes it this much too small.


class Arrangement(NamedTuple):
    format: Format
    order: NDArray[np.int32] | None  # the input channel for each packed column, if they are moved


def arrange(parts: Sequence[Quantized | None]) -> Arrangement | None:
    """How to hold these stacked tensors, if any format can."""
    stored = [part for part in parts if part]
    if len(stored) < len(parts) or len({part.kind for part in stored}) > 1:
        return None
    groups, order = np.stack([part.groups for part in stored]), None
    if stored[0].kind == "e4m3":
        formats = [Format.e4m3]
    elif any(part.scale_dtype == "F32" for part in stored):  # Its last bits have no room for a zero point.
        return None
    else:
        formats = [Format.uint4, Format.uint4_32]
        if (np.diff(groups) < 0).any():
            order = np.lexsort(groups).astype(np.int32)
            groups = groups[:, order]
    starts = np.flatnonzero(np.diff(groups).any(axis=0)) + 1
    return next((Arrangement(each, order) for each in formats if not (starts % RUNS[each]).any()), None)


def in_runs(
    part: Quantized, rows: slice, arrangement: Arrangement
) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
    """Some rows' codes in packed order, and the word that goes with each run. Both fill whole groups."""
    format, order = arrangement
    codes, scales, zeros = part.read(rows)
    groups = part.groups
    if order is not None:
        codes, groups = codes.take(order, axis=1), groups[order]
    if padding := -len(groups) % GROUP:
        groups = np.pad(groups, (0, padding), "edge")
        filler = zeros[:, groups[-1:]].repeat(padding, axis=1)
        codes = np.concatenate([codes, filler], axis=1)
    words = (scales * _E4M3_GAIN if format is Format.e4m3 else scales).view(np.uint32) | zeros
    return codes, words.take(groups[:: RUNS[format]], axis=1)


def write_panels(
    format: Format, codes: NDArray[np.uint8], words: NDArray[np.uint32], panels: NDArray[np.uint8]
) -> None:
    """The rows are in panel order."""
    grid = panels.shape[:2]
    if format is Format.e4m3:
        halves = codes.reshape(grid[0], 2, _HALF, -1)
        cells = halves[:, 0] | halves[:, 1].astype(np.uint16) << 8
    else:
        fours = codes.view(np.uint32).reshape(grid[0], 2, _HALF, -1)
        cells = fours[:, 0] | fours[:, 1] << 4
    sections = (cells, words.reshape(grid[0], PANEL, -1))
    by_step = (
        np.ascontiguousarray(each.swapaxes(1, 2)).view(np.uint8).reshape(*grid, -1) for each in sections
    )
    np.concatenate(list(by_step), axis=2, out=panels)


def copy_rows(
    format: Format, source: NDArray[np.uint8], rows: NDArray[np.int32], target: NDArray[np.uint8]
) -> None:
    """Fills the target's panels with these rows of the source's, a panel at a time."""
    bits, cell = (8, np.uint16) if format is Format.e4m3 else (4, np.uint32)
    split = GROUP * PANEL * bits // 8
    cells = source[..., :split].view(cell).reshape(*source.shape[:2], -1, _HALF)
    words = source[..., split:].view(np.uint32).reshape(*source.shape[:2], -1, PANEL)
    for index, chosen in enumerate(rows.reshape(-1, PANEL)):
        panels, outputs = np.divmod(chosen, PANEL)
        shifts = (outputs // _HALF * bits).astype(cell)
        own = cells[panels, ..., outputs % _HALF].reshape(PANEL, -1) >> shifts[:, None]
        codes = own.astype(np.uint8) if format is Format.e4m3 else own.view(np.uint8) & np.uint8(15)
        write_panels(format, codes, words[panels, ..., outputs].reshape(PANEL, -1), target[index : index + 1])
