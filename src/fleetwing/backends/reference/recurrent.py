"""What the recurrent ops mean, a token at a time, and the memory of their states."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import KVGroup
from fleetwing.backends.reference.activations import ACTIVATIONS, Floats, sigmoid
from fleetwing.backends.sizes import round_up
from fleetwing.backends.step import BLOCK_TOKENS, Step
from fleetwing.backends.store import ArrayStore
from fleetwing.ir.cache_spec import RecurrentSpec
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, Recurrence, RecurrentOp, ShortConv

Tensors = Callable[[str], Floats]


def _short_conv(op: ShortConv, tensor: Tensors, state: Floats, row: Floats) -> Floats:
    width = op.output.width
    x, gate = row[op.start : op.start + width], np.ones(width, np.float32)
    if op.gated:
        b, gate, x = row[op.start : op.start + 3 * width].reshape(3, width)
        x = b * x
    window = np.concatenate([state, x])
    state[:] = window[width:]
    y = (window * tensor(op.weight).ravel()).reshape(op.taps, width).sum(axis=0)
    return gate * ACTIVATIONS[op.activation](y + tensor(op.bias) if op.bias else y)


def _delta_net(op: DeltaNet, tensor: Tensors, state: Floats, row: Floats, gates: Floats) -> Floats:
    heads, keys = op.heads, op.heads.keys * op.heads.key_size
    q, k = (_by_head(op, part) for part in np.split(row[: 2 * keys], 2))
    q, k = (x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6) for x in (q, k))
    matrices = _decay(op, tensor, state, _steps(op, tensor, gates))
    error = row[2 * keys :].reshape(heads.values, -1) - (k[:, None] @ matrices)[:, 0]
    strengths = sigmoid(gates[op.start + heads.values : op.start + op.gate_width])
    matrices += k[:, :, None] * (strengths[:, None] * error)[:, None]
    return np.ravel(q[:, None] @ matrices * heads.key_size**-0.5)


def _mamba2(op: Mamba2, tensor: Tensors, state: Floats, row: Floats, gates: Floats) -> Floats:
    v = row[: op.output.width].reshape(op.heads.values, -1)
    k, q = (_by_head(op, part) for part in np.split(row[op.output.width :], 2))
    steps = np.clip(_steps(op, tensor, gates), *op.step_limits)
    matrices = _decay(op, tensor, state, steps)
    matrices += k[:, :, None] * (steps[:, None] * v)[:, None]
    return np.ravel((q[:, None] @ matrices)[:, 0] + tensor(op.skip)[:, None] * v)


def _by_head(op: Recurrence, keys: Floats) -> Floats:
    return keys.reshape(op.heads.keys, -1)[list(map(op.heads.key_head, range(op.heads.values)))]


def _steps(op: Recurrence, tensor: Tensors, gates: Floats) -> Floats:
    return np.asarray(np.logaddexp(0, gates[op.start : op.start + op.heads.values] + tensor(op.step_bias)))


def _decay(op: Recurrence, tensor: Tensors, state: Floats, steps: Floats) -> Floats:
    matrices = state.reshape(op.heads.values, op.heads.key_size, -1)
    matrices *= np.exp(-steps * tensor(op.rates))[:, None, None]
    return matrices


# Each takes one token's row of every input, changes the state in place, and gives a row of output.
ONE_TOKEN: dict[type[RecurrentOp], Callable[..., Floats]] = {
    ShortConv: _short_conv,
    DeltaNet: _delta_net,
    Mamba2: _mamba2,
}


class ReferenceStates(ArrayStore):
    """A pool in which each block has the states of some ops, end to end."""

    def __init__(self, ops: Sequence[RecurrentOp], tensor: Tensors) -> None:
        self._tensor, self._places, size = tensor, {}, 0
        for op in ops:
            self._places[op] = slice(size, size := size + op.state_size)
        super().__init__([KVGroup(RecurrentSpec(), len(ops), 4 * round_up(size, BLOCK_TOKENS))], np.float32)
        self._nodes: dict[tuple[int, RecurrentOp], list[Any]] = {}  # by block: the inputs of its last tree

    def scan(self, op: RecurrentOp, step: Step, inputs: Sequence[Floats]) -> Floats:
        """Runs an op over a step's rows."""
        outputs, rows = [], list(zip(*inputs, strict=True))
        for sequence, (block, *_) in enumerate(step.block_tables[-1]):
            first, end = step.query_offsets[sequence : sequence + 2]
            tree = step.trees[sequence] if step.trees else []
            snapshots = dict(step.snapshots[sequence]) if step.snapshots else {}
            before, state = step.context_lengths[sequence] - (end - first), self._state(op, block)
            if not before:
                state[:] = 0
            for length, row in enumerate(rows[first : end - len(tree)], before + 1):
                outputs.append(self._take(op, state, row))
                if length in snapshots:
                    self._state(op, snapshots[length])[:] = state
            states = [state]  # after the tokens before the tree, and then after each node
            for parent, row in zip(tree, rows[end - len(tree) : end], strict=True):
                states.append(states[parent + 1].copy())
                outputs.append(self._take(op, states[-1], row))
            if tree:
                self._nodes[block, op] = rows[end - len(tree) : end]
        return np.stack(outputs)

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        for op in self._places:
            for node in path:
                self._take(op, self._state(op, block), self._nodes[block, op][node])

    def _take(self, op: RecurrentOp, state: Floats, row: Sequence[Floats]) -> Floats:
        return ONE_TOKEN[type(op)](op, self._tensor, state, *row)

    def _state(self, op: RecurrentOp, block: int) -> NDArray[np.float32]:
        return self.pools[0][block].reshape(-1)[self._places[op]]  # type: ignore[no-any-return]
