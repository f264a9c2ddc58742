"""Launches an Experts op. Rows choose their experts on the GPU, and the shape alone decides the launches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import experts as kernels
from fleetwing.backends.cuda.kernels.rows import TILE_SIZE, launch_by_rows
from fleetwing.backends.cuda.linear import changed_input, choose_tile, matrix_in, product_constants, row_class
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.sizes import ceil_div, power_of_two
from fleetwing.ir.ops import Experts


class ExpertsLauncher:
    """Launches the Experts ops of one graph, and holds the scratch that they use in turn.

    `capacities` has the most rows for each. kernels/experts.py says what a visit is.
    """

    def __init__(self, device: CUDADevice, weights: CUDAWeights, capacities: Mapping[Experts, int]) -> None:
        self._device, self._weights, self.nbytes = device, weights, 0

        def room(dtype: torch.dtype, for_a_row: Callable[[Experts], int]) -> torch.Tensor:
            size = max((rows * for_a_row(op) for op, rows in capacities.items()), default=0)
            self.nbytes += size * dtype.itemsize
            return device.empty(size, dtype=dtype)

        def inner_bytes(op: Experts) -> int:
            return op.chosen * op.inner * weights.matrices[op.downs].operand.itemsize

        def changed_bytes(op: Experts) -> int:
            matrices = [m for m in map(weights.matrices.__getitem__, (op.ups, op.downs)) if m.changes_input]
            return op.chosen * max((m.depth * m.operand.itemsize for m in matrices), default=0)

        self._experts = room(torch.int32, lambda op: op.chosen)
        self._shares = room(torch.float32, lambda op: op.chosen)
        self._lists = room(torch.int32, lambda op: op.count)
        self._inner, self._changed = room(torch.uint8, inner_bytes), room(torch.uint8, changed_bytes)
        self._terms = room(torch.float32, lambda op: op.chosen * op.output.width)
        self._lengths = device.empty(max((op.count for op in capacities), default=0), dtype=torch.int32)
        self.nbytes += self._lengths.nbytes

    def route(self, op: Experts, scores: torch.Tensor, rows: int, real_rows: torch.Tensor) -> None:
        """Chooses the experts, and lists the visits of each. Call it before `run`.

        `real_rows` holds how many of the rows are not padding. The others visit no expert.
        """
        device, gains = self._device, self._weights.vector(op.gains)
        arguments = self._experts, self._shares, gains, self._weights.vector(op.choice_bias), real_rows
        constants: dict[str, Any] = {
            "CHOSEN": op.chosen,
            "RENORMALIZES": op.renormalizes,
            "SIGMOID": op.sigmoid,
        }
        launch_by_rows(device, kernels.route, scores, rows, *arguments, whole_rows=True, **constants)
        visits = min(power_of_two(row_class(rows) * op.chosen), TILE_SIZE)
        experts = min(TILE_SIZE // visits, power_of_two(op.count))
        device.launch(
            kernels.sort,
            (ceil_div(op.count, experts),),
            *(self._lists, self._lengths, self._experts, rows),
            COUNT=op.count,
            CHOSEN=op.chosen,
            TILE_EXPERTS=experts,
            TILE_VISITS=visits,
        )

    def run(
        self, op: Experts, out: torch.Tensor, x: torch.Tensor, rows: int, residual: torch.Tensor | None
    ) -> None:
        visits, operand = rows * op.chosen, self._weights.matrices[op.downs].operand
        inner = matrix_in(self._inner, operand, visits, op.inner)
        terms = matrix_in(self._terms, torch.float32, visits, op.output.width)
        self._multiply(op, inner, x, rows, is_up=True)
        self._multiply(op, terms, inner, rows, is_up=False)
        launch_by_rows(self._device, kernels.mix, out, rows, terms, self._shares, residual, CHOSEN=op.chosen)

    def _multiply(self, op: Experts, out: torch.Tensor, x: torch.Tensor, rows: int, *, is_up: bool) -> None:
        device, (visits, outputs) = self._device, out.shape
        names, biases, sharing = (op.ups, op.up_biases, op.chosen) if is_up else (op.downs, op.down_biases, 1)
        matrix = self._weights.matrices[names]
        if matrix.order is not None:
            given, x = x, matrix_in(self._changed, matrix.operand, visits, matrix.depth)
            sizes: dict[str, Any] = {"COLUMNS": given.shape[1], "SHARING": sharing}
            arguments = given, matrix.order, matrix.input_scales, self._experts
            launch_by_rows(device, kernels.reorder, x, visits, *arguments, **sizes)
            sharing = 1
        else:
            x = changed_input(device, matrix, x, visits // sharing, self._changed)
        used = min(op.count, visits)
        tile = choose_tile(matrix, x, used * outputs, ceil_div(visits, used), device)
        # An expert's first visit starts a tile, and so does every tile's worth after it.
        most_tiles = min(used + (visits - used) // tile.rows, op.count * ceil_div(rows, tile.rows))
        device.launch(
            kernels.grouped,
            (most_tiles, ceil_div(outputs, tile.outputs)),
            *(out, x, matrix.weights, matrix.scales, self._weights.vector(*biases)),
            *(self._lists, self._lengths, rows),
            COUNT=op.count,
            PADDED_COUNT=power_of_two(op.count),
            SHARING=sharing,
            OUTPUTS=outputs,
            GATED=is_up and op.gated,
            ACTIVATION=op.activation if is_up else "none",
            LIMIT=float(op.limit if is_up else 0),
            **product_constants(matrix, x, tile),
        )
