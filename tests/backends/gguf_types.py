"""Random rows of GGUF's quantized types, and what a product with them must give.

The `gguf` package says what the bytes mean, so nothing here knows a layout.
"""

import functools

import gguf
import numpy as np

from fleetwing.sources.gguf.types import KERNEL_TYPES

TYPES = {each.name: each for each in KERNEL_TYPES.values() if each.weights > 1}
LONG_STRETCHES = ("Q4_K", "Q5_K", "IQ4_XS")
ROWS, COLUMNS = 96, 768  # three panels, and a chunk and a half


def dequantized(rows, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


@functools.cache
def random_rows(name, rows=ROWS, columns=COLUMNS):
    """Superblocks of random bytes. In a third all codes are alike, which is a narrow sum's worst case."""
    rng, type = np.random.default_rng(0), TYPES[name]
    count = rows * columns // type.weights
    drawn = rng.integers(0, 256, (40 * count, type.size), np.uint8)
    first_sizes = np.abs(dequantized(drawn, name)).max(axis=1)
    for index, kept in enumerate((np.s_[:2], np.s_[:4], np.s_[-2:], np.s_[-4:])):  # where scales may be
        flat = drawn[index::12]
        scales = flat[:, kept].copy()
        flat[:] = rng.choice([0x00, 0x77, 0x7F, 0x80, 0xFF], (len(flat), 1))
        flat[:, kept] = scales
    sizes = np.abs(dequantized(drawn, name)).max(axis=1)
    return drawn[(sizes > 0.01) & (sizes < 100) & (first_sizes < 100)][:count].reshape(rows, -1)


def activations(rows, columns=COLUMNS):
    """With outliers, a row of zeros, and rows in which every level is the largest."""
    values = np.random.default_rng(1).standard_t(2, (rows, columns)).astype(np.float32)
    values[:3] = np.array([[0], [3], [-3]])
    return values


def assert_product(actual, inputs, rows, name):
    """It must be the exact product of the file's weights and activations rounded to 8 bits in stretches."""
    runs = inputs.reshape(len(inputs), -1, 64 if name in LONG_STRETCHES else 32)
    largest = np.maximum(np.abs(runs).max(axis=2, keepdims=True), np.float32(1e-30))
    rounded = (np.rint(runs * (127 / largest)) * (largest / 127)).reshape(inputs.shape).astype(np.float64)
    weights = dequantized(rows, name).astype(np.float64)
    slack = 1e-5 * np.abs(rounded) @ (np.abs(weights.T) + 1) + 1e-20
    np.testing.assert_array_less(np.abs(actual - rounded @ weights.T), slack, err_msg=name)


def assert_table(actual, rows, name):
    expected = dequantized(rows, name)
    slack = 1e-6 * np.abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_array_less(
        np.abs(actual - expected), np.broadcast_to(slack, actual.shape), err_msg=name
    )
