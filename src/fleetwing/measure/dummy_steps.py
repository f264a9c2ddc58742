"""Predicts a model's speed on this CPU by timing its ops on dummy weights.

A model repeats a few kinds of op. A share of each kind runs here, in the model's order and weight formats, on
as much memory as outgrows the CPU's caches. A matrix that is too large is cut short. Each time is then scaled
up to the whole model, so the cost is the same for any size of model.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing import system
from fleetwing.backends.cpu._native import GROUP, PANEL
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.cpu.reading import READ_PATTERNS, ReadPattern
from fleetwing.backends.cpu.runner import CPURunner
from fleetwing.backends.cpu.store import allocate_pool
from fleetwing.backends.cpu.weights import MatrixSlot, Names, WeightLayout
from fleetwing.backends.sizes import round_up
from fleetwing.backends.step import BLOCK_TOKENS, Step
from fleetwing.ir.cache_spec import FullAttentionSpec
from fleetwing.ir.ops import Attention, CacheSlots, Experts, Gather, Input, Linear, Op, Value
from fleetwing.ir.program import Graph, Program

STREAM_CONTEXT = 128
PROMPT_TOKENS = 512
_ROWS = 128  # of a prompt's step. They lie around its middle, where attention costs what it does on average.
_PROMPT_CONTEXT = (PROMPT_TOKENS + _ROWS) // 2
_MOST_BYTES = 384 << 20
_MOST_SHARE_OF_ONE = 1 / 8  # of those bytes, for one op
_FILLER = 0x3C  # In every type of float, this makes a number that is neither large nor denormal.
_ENGINE_SECONDS = 0.0004  # a step's sampling, scheduling and detokenizing
_TRIES = 3  # of each read pattern
_SUSTAINED_SECONDS, _MOST_STEPS = 0.7, 128


class Speeds(NamedTuple):
    """Tokens a second: of one stream's reply, if the model writes any, and of a prompt or a text to embed."""

    decode: float | None
    prefill: float


class _Use(NamedTuple):
    """An op of the model, and whether it runs for each token of a reply, and for each token of a prompt."""

    op: Op
    in_reply: bool
    in_prompt: bool


def predict_speeds(runner: CPURunner) -> Speeds:
    """The runner may be blank. Only its layout, its threads and its KV type are used."""
    layout, budget = runner.layout, min(_MOST_BYTES, system.available_memory() // 4)
    uses = _uses(layout.model.program)
    kinds = [_kind(use.op, layout) for use in uses]
    totals, taken = Counter(kinds), Counter[Hashable]()
    whole = _Dummy(layout, int(budget * _MOST_SHARE_OF_ONE))
    for use in uses:
        whole.add(use.op)
    share = min(budget / whole.size, 1)

    dummy, in_reply, in_prompt = _Dummy(layout, whole.most_op_bytes), [], []
    replies = Counter(kind for use, kind in zip(uses, kinds, strict=True) if use.in_reply)
    prompts = Counter(kind for use, kind in zip(uses, kinds, strict=True) if use.in_prompt)
    for use, kind in zip(uses, kinds, strict=True):
        if taken[kind] < (quota := max(round(totals[kind] * share), 1)):
            taken[kind] += 1
            scale = dummy.add(use.op) / quota
            in_reply.append(scale * replies[kind])
            in_prompt.append(scale * prompts[kind])
    lowered = dummy.lower(runner)

    decode = None
    if any(in_reply):
        step = partial(_seconds, lowered, in_reply, 1, STREAM_CONTEXT)
        rounds = [[step(pattern) for pattern in READ_PATTERNS] for _ in range(_TRIES)]
        # Each op's own median counts here, so that a pause in one condemns no pattern.
        best = READ_PATTERNS[np.median(rounds, axis=0).sum(axis=1).argmin()]
        decode = 1 / (_sustained(partial(step, best)) + _ENGINE_SECONDS)
    prompt = partial(_seconds, lowered, in_prompt, _ROWS, _PROMPT_CONTEXT, READ_PATTERNS[0])
    prompt()  # The first step pays for touching the scratch.
    return Speeds(decode, _ROWS / _sustained(prompt))


def _sustained(step: Callable[[], NDArray[np.float64]]) -> float:
    """A step's mean seconds over a while. Memory is faster for moments, and a real run pays for pauses."""
    deadline, seconds = perf_counter() + _SUSTAINED_SECONDS, [step().sum()]
    while len(seconds) < _MOST_STEPS and perf_counter() < deadline:
        seconds.append(step().sum())
    return float(np.mean(seconds))


def _uses(program: Program) -> list[_Use]:
    """The ops that take time for text. T5's prompt goes through other graphs than its reply."""
    uses = [
        _Use(op, program.head is not None, not (op.output.selected or program.before)) for op in program.ops
    ]
    uses += [_Use(op, False, True) for graph in program.before for op in graph.ops_of(Linear)]
    if program.encoder and program.encoder.reads_tokens:
        uses += [_Use(op, False, True) for op in program.encoder.ops]
    return [use for use in uses if not isinstance(use.op, Gather)]


def _kind(op: Op, layout: WeightLayout) -> Hashable:
    """Ops of one kind take equally long."""
    slots = [slot for each in op.tensors if each.role == "matrix" for slot in layout.slots(each.names)]
    matrices = tuple((slot.format.name, slot.panels) for slot in slots)
    return type(op).__name__, op.output.width, tuple(x.width for x in op.inputs), matrices


def _seconds(
    lowered: LoweredProgram, scales: list[float], rows: int, context: int, pattern: ReadPattern
) -> NDArray[np.float64]:
    """Runs one step, and gives each op's time times its scale."""
    tables = [[list(range(math.ceil(context / BLOCK_TOKENS)))] for _ in lowered.graph.cache_groups]
    lowered.plan.set_read_pattern(pattern)
    lowered.plan.start_timing()
    lowered.plan.run(Step([0] * rows, [0, rows], [context], tables))
    return np.multiply(lowered.plan.stop_timing()[: len(scales)], scales)


class _Dummy:
    """A graph of stand-ins for a model's ops. Each reads random inputs, so that experts are chosen evenly."""

    def __init__(self, layout: WeightLayout, most_op_bytes: int) -> None:
        self._real, self.most_op_bytes = layout, most_op_bytes
        self._layout = copy.copy(layout)
        self._layout.matrices, self._layout.stacks = {}, {}
        self._layout.vectors = {names: slot._replace(offset=0) for names, slot in layout.vectors.items()}
        self._ops: list[Op] = []
        self._inputs: dict[int, Value] = {}  # by width
        self.size = 0

    def add(self, op: Op) -> float:
        """Adds its stand-in, and returns how many times longer the op itself takes."""
        scale = 1.0
        if isinstance(op, Linear):
            op, scale = self._linear(op)
        elif isinstance(op, Experts):
            op, scale = self._experts(op)
        elif isinstance(op, Attention):  # At these lengths, masks and windows change little.
            qkv = Value(0, (op.heads.query + 2 * op.heads.kv) * op.heads.size)
            slots = CacheSlots(sum(isinstance(each, Attention) for each in self._ops), FullAttentionSpec())
            op = Attention(op.output, qkv, op.heads, op.frequencies, op.scale, slots, norms=op.norms)
        self._ops.append(op.rewired(Value(1, op.output.width), self._input))
        return scale

    def lower(self, runner: CPURunner) -> LoweredProgram:
        longest = max((slot.size for slot in self._layout.vectors.values()), default=0)
        columns = max(slot.columns for slot in self._layout.matrices.values())
        weights = np.frombuffer(system.reserve_memory(max(self.size, 4 * longest, 4 * columns)), np.uint8)
        weights[:] = _FILLER  # Untouched pages are all the same page.
        graph = Graph((*(Input(value, 0) for value in self._inputs.values()), *self._ops))
        lowered = LoweredProgram(
            runner.context,
            graph,
            self._layout,
            weights,
            max_rows=_ROWS,
            kv_type=runner.kv_type,
            keep_values=True,
        )
        for width, value in self._inputs.items():
            lowered.arrays[value][:, :width] = np.resize(_noise(), (_ROWS, width))
        for index, spec in enumerate(graph.cache_groups):
            blocks = _PROMPT_CONTEXT // BLOCK_TOKENS if spec in graph.attention_groups else 1
            allocate_pool([lowered], index, blocks)[:] = 0
        return lowered

    def _input(self, value: Value) -> Value:
        return self._inputs.setdefault(value.width, Value(0, value.width))

    def _linear(self, op: Linear) -> tuple[Linear, float]:
        slots = self._real.slots(op.weights)
        size = sum(slot.nbytes for slot in slots)
        if size <= self.most_op_bytes:
            return replace(op, weights=self._place(slots), soft_cap=0), 1
        whole = 2 * GROUP // PANEL  # panels, which give whole groups of outputs even if they are gated
        cut = [
            slot._replace(panels=round_up(math.ceil(slot.panels * self.most_op_bytes / size), whole))
            for slot in slots
        ]
        output = Value(0, sum(slot.panels for slot in cut) * PANEL // (1 + op.gated))
        short = replace(op, output=output, weights=self._place(cut), biases=(), residual=None, soft_cap=0)
        return short, size / sum(slot.nbytes for slot in cut)

    def _experts(self, op: Experts) -> tuple[Experts, float]:
        """Fewer experts, of which a row chooses as many. That takes as long if each gets enough rows."""
        slots = [*self._real.slots(op.ups), *self._real.slots(op.downs)]
        fitting = max(2 * self.most_op_bytes * op.count // sum(slot.nbytes for slot in slots), 1)
        count = min(fitting, math.ceil(op.count * _ROWS / PROMPT_TOKENS))
        count = max(count, min(op.chosen, fitting))
        up, down = (slot._replace(panels=slot.panels // op.count * count, experts=count) for slot in slots)
        chosen, scores = min(op.chosen, count), Value(0, count)
        ups, downs = self._place([up]), self._place([down], count)
        few = Experts(
            op.output, op.input, scores, chosen, op.inner, ups, downs, op.activation, gated=op.gated
        )
        return few, op.chosen / chosen

    def _place(self, slots: list[MatrixSlot], copies: int = 1) -> Names:
        """Gives matrices memory of their own, and returns the name of their stack, so many times over."""
        stack = self._layout.stacks[(f"stack {self.size}",) * copies] = list[Names]()
        name = f"stack {self.size}"
        for slot in slots:
            stack.append((f"matrix {self.size}",))
            scales = slot.input_scales and slot.input_scales._replace(offset=0)
            self._layout.matrices[stack[-1]] = slot._replace(
                offset=self.size, input_scales=scales, input_order=None
            )
            self.size += slot.nbytes
        return (name,) * copies


@cache
def _noise() -> NDArray[np.float32]:
    """Its length is a prime, so rows of no usual width repeat."""
    return np.random.default_rng(0).standard_normal(100_003, np.float32)
