"""Runs one launch in Triton's interpreter, made to round as a GPU does and to notice a stray access.

As it comes, the interpreter has no bf16 arithmetic, sums a `dot` in an order that depends on its shape, and
cannot loop to a bound in a tensor under NumPy 2.4. This leans on the insides of the Makefile's Triton.
"""

import bisect
import itertools
import threading
import warnings
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import triton.language as tl
from support.ptx import run_ptx
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_MMA_DEPTH = 16
_running = threading.RLock()  # The interpreter has one program id for the whole process.


class Pointer(NamedTuple):
    """All that a launch keeps of a tensor."""

    address: int
    dtype: tl.dtype


class Memory:
    """The allocations that are alive. Each starts out as NaNs, which are also invalid indices."""

    def __init__(self):
        self._starts, self._ends, self._freed = [], {}, []
        self.taken = self.peak = 0

    def allocate(self, size):
        self._sweep()
        room = np.full(size + 512, 0xFF, np.uint8)
        array = room[256 - room.ctypes.data % 256 :][:size]
        start = array.ctypes.data
        bisect.insort(self._starts, start)
        self._ends[start] = start + size
        self.taken += size
        self.peak = max(self.peak, self.taken)
        weakref.finalize(room, self._freed.append, start)
        return array

    def holds(self, first, last):
        self._sweep()
        index = bisect.bisect_right(self._starts, first) - 1
        return index >= 0 and last < self._ends[self._starts[index]]

    def in_use(self):
        self._sweep()
        return self.taken

    def _sweep(self):
        with _running:
            while self._freed:
                start = self._freed.pop()
                self._starts.remove(start)
                self.taken -= self._ends.pop(start) - start


MEMORY = Memory()


def _values(handle):
    return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _handle(values, dtype):
    if dtype == tl.bfloat16:
        return TensorHandle(values.astype(np.float32).astype(ml_dtypes.bfloat16).view(np.uint16), dtype)
    return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)


class Builder(interpreter.InterpreterBuilder):
    def cast_impl(self, source, target, rounding=None):
        return _handle(_values(source), target.scalar)

    create_fp_to_fp = cast_impl

    def binary_op(self, left, right, op):
        if left.data.dtype == np.uint16 and left.dtype.scalar == tl.bfloat16:
            return _handle(op(_values(left), _values(right)), tl.bfloat16)
        return super().binary_op(left, right, op)

    def create_dot(self, left, right, total, *_):
        """A tensor core adds exact products to an fp32 sum, some at a time."""
        a, b, sums = _values(left).astype(np.float64), _values(right).astype(np.float64), total.data
        for start in range(0, a.shape[-1], _MMA_DEPTH):
            some = slice(start, start + _MMA_DEPTH)
            sums = (sums + a[..., some] @ b[..., some, :]).astype(np.float32)
        return TensorHandle(sums, total.dtype.scalar)

    def create_inline_asm(self, text, constraints, values, types, is_pure, pack):
        """Runs PTX whose one input and two outputs are words of four bytes."""
        [given] = values
        assert (constraints, pack, given.data.itemsize) == ("=r,=r,r", 4, 1)
        registers = run_ptx(text, {"$2": np.ascontiguousarray(given.data).view(np.uint32)})
        results = [TensorHandle(registers[name].view(np.uint8), tl.uint8) for name in ("$0", "$1")]
        return SimpleNamespace(get_result=results.__getitem__)

    def create_masked_load(self, pointers, mask, *others):
        _check(pointers, mask)
        return super().create_masked_load(pointers, mask, *others)

    def create_masked_store(self, pointers, value, mask, *others):
        _check(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *others)


def _check(pointers, mask):
    used = pointers.data[mask.data.astype(bool, copy=False)]
    if used.size and not MEMORY.holds(int(used.min()), int(used.max())):
        raise AssertionError("a kernel reached outside its memory, or into some that was freed")


def _prepare():
    """The interpreter would patch the language on every call of a function, which takes most of its time."""
    builder = interpreter.interpreter_builder
    builder.__class__ = Builder
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter._patch_lang(eval("lambda: None", {"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    interpreter.TensorHandle.__post_init__ = lambda _: None
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    _remember_types()


def _remember_types():
    """Most of the rest goes into working out the same few types over and over."""
    blocks, results, types = {}, {}, {}
    new_block, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    broadcast, as_numpy = TritonSemantic.broadcast_impl_value, interpreter._get_np_dtype

    def block(self, element, shape):
        key = element.name, *shape
        if key not in blocks:
            new_block(self, element, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def tensor(self, handle, kind):
        if kind.name not in results:
            new_tensor(self, handle, kind)
            results[kind.name] = vars(self).copy()
        self.__dict__ = {**results[kind.name], "handle": handle}

    def stretched(value, shape, like):
        if value.type.name == like.name:
            return value
        data = np.empty(shape, value.handle.data.dtype)
        data[...] = value.handle.data
        return tl.tensor(TensorHandle(data, value.handle.dtype), like)

    def broadcast_both(self, left, right):
        key = left.type.name, right.type.name
        if key not in results:
            both = broadcast(self, left, right)
            results[key] = both[0].handle.data.shape, both[0].type, both[1].type
        shape, left_type, right_type = results[key]
        return stretched(left, shape, left_type), stretched(right, shape, right_type)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    TritonSemantic.broadcast_impl_value = broadcast_both
    interpreter._get_np_dtype = lambda kind: (
        types.get(kind.name) or types.setdefault(kind.name, as_numpy(kind))
    )


def _argument(value):
    if isinstance(value, Pointer):
        kind = tl.pointer_type(value.dtype)
        return tl.tensor(TensorHandle(np.array([value.address], np.uint64), kind), kind)
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return interpreter._implicit_cvt(value)


def interpret(kernel, grid, arguments, constants):
    """Programs run last to first, since a GPU promises no order."""
    builder, grid = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
    # Rows that only pad a step hold NaNs.
    with (
        _running,
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        if not isinstance(builder, Builder):
            _prepare()
        function, arguments = kernel.rewrite(), [_argument(value) for value in arguments]
        builder.set_grid_dim(*grid)
        for index in itertools.product(*(range(size)[::-1] for size in grid)):
            builder.set_grid_idx(*index)
            function(*arguments, **constants)
