"""LoRA adapters on the GPU, and for each matrix the table through which the kernels find them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import low_rank
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.sizes import power_of_two
from fleetwing.ir.program import Graph
from fleetwing.sources.adapters import Adapter, LoRAFactors

RANK_STEP: int = low_rank.RANK_STEP.value
_FIELDS: int = low_rank.FACTOR_FIELDS.value


class AdapterTable(NamedTuple):
    """For one matrix, where each slot's factors lie and which outputs they change."""

    records: torch.Tensor
    ranks: int  # at least the largest in it


class _Factors(NamedTuple):
    """One adapted layer's two matrices, padded to whole steps of ranks."""

    down: torch.Tensor
    up: torch.Tensor


class CUDAAdapters:
    """A runner's adapters. Each change makes new `tables`, so CUDA graphs that read the old must go."""

    def __init__(self, device: CUDADevice, graphs: Sequence[Graph], weights: CUDAWeights) -> None:
        self._device = device
        matrices = (tensor for graph in graphs for tensor in graph.tensors("matrix"))
        self._matrices = {each.modules: weights.matrices[each.names] for each in matrices if each.modules}
        self.loaded: dict[int, dict[str, _Factors]] = {}  # by slot, and then by module
        self.tables: dict[tuple[str, ...], AdapterTable] = {}  # by the modules of an adapted matrix

    def load(self, slot: int, adapter: Adapter) -> None:
        factors = {
            layer: self._upload(adapter.layers[layer], matrix.operand)
            for modules, matrix in self._matrices.items()
            for layer in modules
            if layer in adapter.layers
        }
        self._hold(self.loaded | {slot: factors})

    def unload(self, slot: int) -> None:
        self._hold({other: factors for other, factors in self.loaded.items() if other != slot})

    def _upload(self, factors: LoRAFactors, operand: torch.dtype) -> _Factors:
        padding = -len(factors.down) % RANK_STEP
        down, up = np.pad(factors.down, ((0, padding), (0, 0))), np.pad(factors.up, ((0, 0), (0, padding)))
        up = up.reshape(len(up), -1, RANK_STEP).swapaxes(0, 1)
        return _Factors(self._device.upload(down, operand), self._device.upload(up, operand))

    def _hold(self, loaded: dict[int, dict[str, _Factors]]) -> None:
        tables = {}
        for modules, matrix in self._matrices.items():
            records = np.zeros((max(loaded, default=0) + 1, len(modules), _FIELDS), np.int64)
            records[..., 4] = np.cumsum(matrix.heights)
            records[..., 3] = records[..., 4] - matrix.heights
            for slot, adapter in loaded.items():
                for index, layer in enumerate(modules):
                    if found := adapter.get(layer):
                        records[slot, index, :3] = found.down.data_ptr(), found.up.data_ptr(), len(found.down)
            if ranks := int(records[..., 2].max()):
                tables[modules] = AdapterTable(self._device.upload(records), power_of_two(ranks))
        self._device.finish()  # Steps under way know the old factors by their addresses alone.
        self.loaded, self.tables = loaded, tables
