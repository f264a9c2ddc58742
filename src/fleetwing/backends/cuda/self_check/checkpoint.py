"""The weights of a probe: seeded random numbers, stored as those of a real model are."""

from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from fleetwing.sources.base import ModelSource
from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint, DerivedTensor
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.quantized import Encoding, QuantizedMatrix, QuantizedRows

_NOWHERE = Path("self-check")
_MOST_GROUP = 128
_MXFP4_RUN = _Q8_RUN = 32
# The codes that each kind can have. Two of e4m3's are NaN.
CODES: dict[Encoding, NDArray[np.intp]] = {
    "uint4": np.arange(16),
    "nvfp4": np.arange(16),
    "sint8": np.arange(256),
    "e4m3": np.r_[:127, 128:255],
}


class Storage(NamedTuple):
    """How a checkpoint holds a matrix, as far as that decides the kernels that multiply it."""

    dtype: str = "BF16"  # of the model's plain tensors
    encoded: str = ""  # "MXFP4", or "Q8_0" for any other quantized type of a GGUF file
    kind: Encoding | None = None
    group: int = 0  # the columns that share a scale
    is_reordered: bool = False
    has_input_scales: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str, usual_type: str) -> Self:
        if matrix := checkpoint.quantized.get(name):
            group = min(int(np.bincount(matrix.groups).max()), _MOST_GROUP)
            is_reordered = bool((np.diff(matrix.groups) < 0).any())
            return cls(usual_type, "", matrix.kind, group, is_reordered, matrix.input_scales is not None)
        if (dtype := checkpoint.tensors[name].dtype) in FLOAT_TYPES:
            return cls(dtype)
        return cls(usual_type, dtype if dtype == "MXFP4" else "Q8_0")

    def __str__(self) -> str:
        if self.kind:
            traits = ", reordered" * self.is_reordered + ", with input scales" * self.has_input_scales
            return f"{self.kind} in groups of {self.group}{traits}"
        return (self.encoded or self.dtype).lower()


# Each kind of codes, with the groups and the traits that its tools can give it.
STORED_KINDS = tuple(
    Storage("F16", "", kind, 16 if kind == "nvfp4" else 128, kind == "uint4", has_input_scales="int" in kind)
    for kind in CODES
)


class RandomCheckpoint(Checkpoint):
    """Makes up each tensor that a tracer asks for. `matrices` names the modules that get the `storage`."""

    def __init__(self, identity: str, storage: Storage, matrices: tuple[str, ...]) -> None:
        super().__init__(cast(ModelSource, SimpleNamespace(path=_NOWHERE, config=ModelConfig({}))), (), ())
        self._identity, self._storage, self._matrices = identity, storage, matrices
        self.random = np.random.default_rng(0)

    def digest(self) -> str:
        return sha256(self._identity.encode()).hexdigest()

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name in self.tensors:
            return
        if len(shape) == 1:
            self.put(name, self.random.uniform(0.5, 1.5, shape))
        elif self._storage.encoded == "Q8_0" and name.startswith((*self._matrices, "residual")):
            self._add_q8(name, *shape)  # Such a file's embeddings have levels too.
        elif not name.startswith(self._matrices):
            self.put(name, self.random.standard_normal(shape))
        elif self._storage.kind:
            self._add_levels(name, self._storage.kind, *shape)
        elif self._storage.encoded == "MXFP4":
            self._add_mxfp4(name, *shape)
        else:
            self.put(name, self.random.standard_normal(shape) / shape[1] ** 0.5)

    def put(self, name: str, values: NDArray[np.float64], dtype: str = "") -> None:
        """Adds these values, cut to the 8 bits that every type holds."""
        cut = (values.astype(np.float32).view(np.int32) & -(1 << 16)).view(np.float32)
        self.tensors[name] = DerivedTensor(_NOWHERE, dtype or self._storage.dtype, cut.shape, cut.__getitem__)

    def _add_levels(self, name: str, kind: Encoding, height: int, columns: int) -> None:
        groups = (np.arange(columns) // self._storage.group).astype(np.int32)
        grid = height, int(groups[-1]) + 1
        if self._storage.is_reordered:  # The matrices of a stack share their order.
            groups = np.random.default_rng(0).permutation(groups)
        codes = self.random.choice(CODES[kind], (height, columns)).astype(np.uint8)
        scales = self.random.integers(8, 16, grid).astype(np.float32)
        zeros = (self.random.integers(6, 10, grid) * (kind == "uint4")).astype(np.uint8)
        overall = np.ones(1, np.float32)
        matrix = QuantizedMatrix(
            kind,
            groups,
            lambda at: QuantizedRows(codes[at], scales[at], zeros[at]),
            overall.item if kind == "nvfp4" else None,
            np.linspace(0.5, 2, columns, dtype=np.float32) if self._storage.has_input_scales else None,
        )
        adjusted = overall if kind == "nvfp4" else scales
        adjusted /= 2 ** np.round(np.log2(matrix.dequantize(slice(None)).std() * columns**0.5))
        self.add_quantized(name, _NOWHERE, height, matrix, ())
        self.quant_method = kind

    def _add_q8(self, name: str, height: int, columns: int) -> None:
        """Each run has the largest level, and a power of two as its scale, so 8 bits hold it exactly."""
        levels = self.random.integers(-127, 128, (height, columns))
        levels[:, ::_Q8_RUN] = 127
        usual = -np.round(np.log2(levels.std() * columns**0.5))
        scales = np.exp2(usual + self.random.integers(-1, 2, levels[:, ::_Q8_RUN].shape))
        self.put(name, levels * scales.repeat(_Q8_RUN, axis=1)[:, :columns], "Q8_0")

    def _add_mxfp4(self, name: str, height: int, columns: int) -> None:
        from gguf import GGMLQuantizationType, dequantize

        runs = self.random.integers(0, 256, (height, columns // _MXFP4_RUN, 1 + _MXFP4_RUN // 2), np.uint8)
        runs[..., 0] = self.random.integers(120, 123, runs.shape[:2])  # exponents, with 127 added
        rows = runs.reshape(height, -1)
        values = dequantize(rows, GGMLQuantizationType.MXFP4)
        self.tensors[name] = DerivedTensor(
            _NOWHERE, "MXFP4", values.shape, values.__getitem__, read_encoded=rows.__getitem__
        )
