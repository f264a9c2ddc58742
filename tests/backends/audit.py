"""Checks a native run op by op, each on the inputs that the kernel really had.

Across a whole model, quantization noise would hide a kernel that rounds wrongly or saturates now and
then. Here nothing accumulates, and the rounding is modelled, so even 4-bit kernels are held to fp32's error.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from backends.layouts import (
    BITS,
    GROUP,
    LEVELS,
    PANEL,
    RUNS,
    TILE,
    Packed,
    in_panel_order,
    padded,
    read_layers,
    rotated,
    row_rotation,
)
from backends.running import log_softmax, logits_of
from scipy.special import expit, ndtr, softmax

from fleetwing.backends.key_bias import key_waves
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.ir.ops import Embed, Linear, Norm, SelectRows, Value

# What fp32 may lose in a sum, as a share of the sum of its terms' sizes.
ROUNDING = 2e-6
# How close to half a step a value must be for fp32 to round it either way.
TIE = 1e-3
# The highest level of an activation of two digits. So large a number leaves fp32 fewer bits for its fraction.
TWO_DIGITS, TWO_DIGIT_TIE = 127 * 254, 1e-2
# The best levels for normal values leave 5.0% of their size at 5 bits, and 9.7% at 4.
TABLE_NOISE = {"int5": 0.053, "int4": 0.1}
# AVX2 sums products in 16 bits, so the levels of one sum may be at most this long.
NARROW_LENGTH, NARROW_WEIGHT_NOISE = 178, 0.01
NARROW_TERMS = {"int8": 16, "int5": 32, "int4": 32}
# In int16 attention: the length of a query or key, the highest value and weight, and the terms of a sum.
INT16_LENGTH, INT16_VALUE, INT16_WEIGHTS, SPAN = 32700, 8191, 32767, 256
# The mean error of logits that each step of the model adds up to, as a share of their spread.
ACTIVATION_NOISE, NARROW_ACTIVATION_NOISE = 0.03, 0.05  # Narrow sums make steps 1.7 times as coarse.
KV_NOISE = {"fp16": 0.001, "int16": 0.001, "int8": 0.025, "int4": 0.3, "fp8": 0.1}
# The kernels' cosine, by the square of an angle in turns.
COSINE = np.float32([45.595549, -82.378033, 64.669441, -19.730842, 0.99995823])
# Each with its greatest slope.
ACTIVATIONS = {
    "silu": (lambda x: x * expit(x), 1.1),
    "gelu": (lambda x: x * ndtr(x), 1.13),
    "gelu_tanh": (lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), 1.13),
}


@dataclass
class Recording:
    """One sequence's run. Values have a row for each token, and blocks are in order of position."""

    instruction_set: str
    ids: list[int]
    kv_type: str
    values: dict[Value, np.ndarray]
    matrices: dict[tuple[str, ...], Packed]
    blocks: list[np.ndarray]
    best_logprobs: np.ndarray

    def sums_are_narrow(self, matrix):
        return self.instruction_set == "avx2" and matrix.format in LEVELS

    @property
    def attends_in_integers(self):
        return self.kv_type == "int16" or (
            self.kv_type == "int8" and self.instruction_set not in ("neon", "i8mm")
        )


def audit(model, run):
    program = model.program
    cache = {}
    for layers, blocks in zip(program.cache_groups.values(), run.blocks, strict=True):
        cache |= zip(layers, read_layers(blocks, run.kv_type, layers), strict=True)
    values = {value: rows[:, : value.width].astype(np.float64) for value, rows in run.values.items()}

    for op in (*program.body, program.head):
        match op:
            case Embed():
                _check_packing(run, (op.table,), [model.checkpoint.read(op.table)], gated=False)
                expected, slack = _embed(run.matrices[(op.table,)], run.ids, op.output.width)
            case SelectRows():
                expected, slack = values[op.input], 0
            case Norm():
                expected, slack = _norm(op, values[op.input], model.checkpoint)
            case Linear():
                parts = [model.checkpoint.read(name) for name in op.weights]
                _check_packing(run, op.weights, parts, op.gated)
                expected, slack = _linear(op, values, run, model.checkpoint)
            case _:
                expected, slack = _attention(op, values[op.input], model.checkpoint, run, *cache[op])
        _assert_within(values[op.output], expected, slack, f"{type(op).__name__} giving {op.output}")
        assert not run.values[op.output][:, op.output.width :].any(), f"{op.output} has dirty padding"

    logits = values[program.head.output]
    _assert_within(run.best_logprobs, log_softmax(logits).max(axis=1), 1e-5, "the log-probability")
    _check_against_reference(model, run, logits)


def _assert_within(actual, expected, slack, what):
    excess = np.abs(actual - expected) - slack
    at = np.unravel_index(np.argmax(excess), excess.shape)
    assert excess[at] <= 1e-12, f"{what}: {actual[at]} at {at}, but {expected[at]} was expected"


def _embed(table, ids, width):
    """Only undoing a rotation adds anything up, and that happens before the input scales."""
    scales = 0 if table.steps is None else np.abs(table.input_scales[:width])
    return table.dequantized()[ids, :width], ROUNDING * np.linalg.norm(table.stored[ids], axis=1)[
        :, None
    ] * scales


def _norm(op, x, checkpoint):
    mean, mean_slack = (part.mean(axis=1, keepdims=True) * (op.kind == "layer") for part in (x, np.abs(x)))
    gains = checkpoint.read(op.weight) / _size(x - mean, op.epsilon)
    bias = checkpoint.read(op.bias) if op.bias else 0
    return (x - mean) * gains + bias, ROUNDING * (
        (np.abs(x - mean) + mean_slack) * np.abs(gains) + np.abs(bias)
    )


def _size(x, epsilon):
    return np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def _check_packing(run, names, parts, gated):
    matrix = run.matrices[names]
    weights = padded(in_panel_order(parts, gated), GROUP).astype(np.float64)
    if matrix.steps is None:
        np.testing.assert_array_equal(matrix.dequantized(), weights)
        return
    target, levels = weights / matrix.input_scales @ row_rotation(weights.shape[1]), LEVELS[matrix.format]
    used = target.any(axis=1)
    assert np.abs(matrix.stored[~used]).max(initial=0) < 1e-30
    exact, stored = (part[used] / matrix.steps[used] for part in (target, matrix.stored))
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, exact)]
    _assert_within(stored, exact, np.abs(nearest - exact) + TIE, "a weight's level")
    noise = np.linalg.norm(stored - exact, axis=1) / np.linalg.norm(exact, axis=1)
    # The largest of n normal values is below sqrt(2 ln n), and rounding leaves 1 / sqrt(12) of a step.
    at_8_bits = np.sqrt(2 * np.log(weights.shape[1]) / 12) / 127
    at_8_bits = NARROW_WEIGHT_NOISE if run.sums_are_narrow(matrix) else at_8_bits
    assert np.median(noise) < TABLE_NOISE.get(matrix.format, at_8_bits)


def _activation_steps(rows, narrow_terms):
    steps = np.maximum(np.abs(rows).max(axis=1), 1e-30) / 127
    if narrow_terms:
        by_sum = rows.reshape(len(rows), -1, narrow_terms // 2, 2, 2)
        pairs = np.abs(by_sum.sum(axis=4)).max(axis=(1, 2, 3))
        lengths = np.sqrt(np.square(by_sum).sum(axis=(2, 4))).max(axis=(1, 2))
        steps = np.maximum.reduce([steps, pairs / 127, lengths / NARROW_LENGTH])
    return steps[:, None]


def _in_two_digits(x, matrix):
    runs = x[:, matrix.input_order].reshape(len(x), -1, RUNS[matrix.format])
    steps = np.maximum(np.abs(runs).max(axis=2, keepdims=True), 1e-30) / TWO_DIGITS
    levels = np.rint(runs / steps)
    doubt = steps * (np.abs(runs / steps - levels) > 0.5 - TWO_DIGIT_TIE)
    if not matrix.format.startswith("uint4"):  # The second digit has a scale of its own, which is no wider.
        levels, doubt = runs / steps, np.broadcast_to(steps * (0.5 + TWO_DIGIT_TIE), runs.shape)
    return (part.reshape(x.shape)[:, np.argsort(matrix.input_order)] for part in (levels * steps, doubt))


def _linear(op, values, run, checkpoint):
    matrix, x, doubt = run.matrices[op.weights], padded(values[op.input], GROUP), 0
    x = x if matrix.input_scales is None else x * matrix.input_scales
    if matrix.steps is not None:
        x = x @ row_rotation(x.shape[1])
        steps = _activation_steps(x, run.sums_are_narrow(matrix) and NARROW_TERMS[matrix.format])
        levels = np.rint(x / steps)
        x, doubt = levels * steps, steps * (np.abs(x / steps - levels) > 0.5 - TIE)
    elif matrix.format in RUNS:
        x, doubt = _in_two_digits(x, matrix)
    bias = in_panel_order([checkpoint.read(name) for name in op.biases], op.gated) if op.biases else 0
    y = x @ matrix.stored.T + bias
    slack = (ROUNDING * np.abs(x) + doubt) @ np.abs(matrix.stored.T) + ROUNDING * np.abs(bias)
    if op.gated:
        (gate, up), (gate_slack, up_slack) = (_halves(rows, axis=1) for rows in (y, slack))
        activated, slope = ACTIVATIONS[op.activation][0](gate), ACTIVATIONS[op.activation][1]
        y = activated * up
        slack = slope * gate_slack * (np.abs(up) + up_slack) + np.abs(activated) * up_slack
    residual = values[op.residual] if op.residual else 0
    return y[:, : op.output.width] + residual, slack[:, : op.output.width] + ROUNDING * np.abs(residual)


def _halves(array, axis):
    """Gates and ups, which take turns along an axis."""
    is_gate = np.arange(array.shape[axis]) % PANEL < PANEL // 2
    return array.compress(is_gate, axis), array.compress(~is_gate, axis)


def _attention(op, qkv, checkpoint, run, levels, steps):
    """Checks what was stored, and attends to that."""
    heads, at, kv_type = op.heads, np.arange(len(qkv)), run.kv_type
    q, k, v = np.split(qkv.reshape(len(at), -1, heads.size), [heads.query, heads.query + heads.kv], axis=1)
    if op.norms:
        q = q / _size(q, op.norms.epsilon) * checkpoint.read(op.norms.query)
        k = k / _size(k, op.norms.epsilon) * checkpoint.read(op.norms.key)
    levels, steps = levels[:, at], steps[:, at]
    waves = key_waves(op, checkpoint.read(op.key_bias)) if op.key_bias and kv_type in BITS else []
    left_out = padded(np.stack([_sum_of_waves(waves, k.shape), np.zeros_like(v)]), TILE)
    _check_stored(padded(np.stack([_turned(k, at, op), v]), TILE), left_out, kv_type, levels, steps)
    stored = rotated(levels * steps, TILE) + left_out if kv_type in BITS else levels * steps
    keys, values = padded(stored, TILE).repeat(heads.query // heads.kv, axis=2).swapaxes(1, 2)

    def scores(positions):
        queries = padded(_turned(q, positions, op), TILE).swapaxes(0, 1)
        return queries @ keys.swapaxes(1, 2) / np.sqrt(heads.size)

    window, age, is_sink = op.window or len(at), at[:, None] - at, at < op.sink_tokens
    seen = (age >= 0) & (is_sink | (age < window - op.sink_tokens))
    both = np.where(is_sink, scores(np.minimum(at, window - 1)), scores(at))
    if op.bias:
        table = checkpoint.read(op.bias)
        both += table[:, np.clip(table.shape[1] // 2 - age, 0, table.shape[1] - 1)]
    weights = softmax(np.where(seen, both, -np.inf), axis=2)
    # An error in a score is a relative error in its weight.
    spread = 1 + np.abs(both * seen).max(axis=2, keepdims=True)
    slack = ROUNDING * spread * (weights @ np.abs(values).max(axis=2, keepdims=True))
    if run.attends_in_integers:
        query_steps = np.linalg.norm(q, axis=2).T[..., None] / np.sqrt(heads.size) / INT16_LENGTH
        slack = slack + _int16_slack(weights, query_steps, keys, values, seen)
    mixed = np.broadcast_arrays(weights @ values, slack)
    return (part[..., : heads.size].swapaxes(0, 1).reshape(len(at), -1) for part in mixed)


def _int16_slack(weights, query_steps, keys, values, seen):
    """The most that rounding the queries, and then the weights, can move an output."""
    sizes = np.abs(values).max(axis=2, keepdims=True)
    moved = weights * np.expm1(query_steps / 2 * np.abs(keys).sum(axis=2)[:, None])
    from_queries = moved @ sizes + moved.sum(axis=2, keepdims=True) * (weights @ sizes)
    terms = np.minimum(seen.sum(axis=1, keepdims=True), SPAN)
    return from_queries + (weights @ sizes) * 1.01 * terms / 2 / INT16_WEIGHTS


def _sum_of_waves(waves, shape):
    total = np.zeros(shape)
    for head, own in enumerate(waves):
        for wave in own:
            turns = (wave.phase / 2**32 + wave.rate / 2**64 * np.arange(len(total)) + 0.5) % 1 - 0.5
            total[:, head, wave.channel] = wave.amplitude * np.polyval(COSINE, turns**2)
    return total


def _turned(x, positions, op):
    first, second = np.split(x, 2, axis=2)
    turned = (first + 1j * second) * np.exp(1j * positions[:, None, None] * np.array(op.frequencies))
    return np.concatenate([turned.real, turned.imag], axis=2)


def _check_stored(exact, left_out, kv_type, levels, steps):
    if kv_type == "fp16":
        half_step = np.spacing(np.abs(exact).astype(np.float16)).astype(np.float64) / 2
        slack = half_step + ROUNDING / 4 * np.abs(exact).max(axis=3, keepdims=True)
        _assert_within(levels, exact, slack, "a stored key or value")
        return
    if kv_type == "int16":
        slack = steps / 2 + ROUNDING / 4 * np.abs(exact).max(axis=3, keepdims=True)
        _assert_within(levels * steps, exact, slack, "a stored key or value")
        reach = np.linalg.norm(levels[0], axis=2) / INT16_LENGTH, np.abs(levels[1]).max(axis=2) / INT16_VALUE
        _assert_within(np.array(reach), np.full(np.shape(reach), 0.9962), 0.0041, "the reach of the levels")
        return
    highest, in_steps = 2 ** (BITS[kv_type] - 1) - 1, rotated(exact - left_out, TILE) / steps
    doubt = ROUNDING * np.abs(left_out).max(axis=3, keepdims=True) / steps  # A key may be all bias.
    if kv_type == "fp8":
        nearest = np.clip(in_steps, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
        _assert_within(levels, in_steps, np.abs(nearest - in_steps) + 2 * (TIE + doubt), "a stored code")
        extent = 448
    else:
        _assert_within(levels, np.clip(in_steps, -highest - 1, highest), 0.5 + TIE + doubt, "a stored level")
        extent = highest + 0.25
    reach = np.abs(in_steps).reshape(-1, TILE).max(axis=1)
    slack = 0.5 + doubt.reshape(-1, TILE).max(axis=1)
    _assert_within(reach, np.full_like(reach, extent), slack, "the largest level of a tile")


def _check_against_reference(model, run, logits):
    """End to end against the reference back end, which is given the same rounded weights."""
    tensors = {name: model.checkpoint.read(name) for name in model.checkpoint.tensors}
    gated = {op.weights for op in model.program.body if isinstance(op, Linear) and op.gated}
    for names, matrix in run.matrices.items():
        edges = np.cumsum([len(tensors[name]) for name in names[:-1]], dtype=int)
        weights = matrix.dequantized().astype(np.float32)
        parts = _halves(weights, axis=0) if names in gated else np.split(weights, edges)
        for name, part in zip(names, parts, strict=True):
            tensors[name] = part[: tensors[name].shape[0], : tensors[name].shape[1]]
    rounded = SimpleNamespace(
        **vars(model.checkpoint), read=tensors.get, digest=str, size=model.checkpoint.size
    )
    expected = logits_of(ReferenceRunner(replace(model, checkpoint=rounded)), run.ids, [len(run.ids)])
    quantized = any(matrix.steps is not None for matrix in run.matrices.values())
    noise = np.abs(logits - expected).mean() / expected.std()
    narrow = run.sums_are_narrow(run.matrices[model.program.body[2].weights])
    assert noise < KV_NOISE[run.kv_type] + (
        NARROW_ACTIVATION_NOISE if narrow else quantized * ACTIVATION_NOISE
    )
