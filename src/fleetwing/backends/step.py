"""What the engine asks of a back end. Only integers and opaque bytes cross this line."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import EngineError
from fleetwing.ir.ops import Attention, Value
from fleetwing.ir.program import Graph
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter

BLOCK_TOKENS = 32
NO_BLOCK = -1
NO_ADAPTER = -1
# What `SampleResult.token` is when no token could be drawn.
NOT_FINITE = -1
NOTHING_ALLOWED = -2


@dataclass(frozen=True)
class KVGroup:
    """The layers that share one attention window, and so one pool and one block table.

    With a window, the token at position p attends to the first `sink_tokens` positions and to the
    last `window - sink_tokens` up to and including p. With none it attends to all up to p.
    Positions count from the end of a source, which is always attended to.
    """

    window: int | None
    sink_tokens: int
    layers: int
    block_bytes: int
    remote_bytes: int = 0  # how much of a block lies on another machine
    remote_room: int | None = None  # the bytes that machine has for all groups, if it is known


def widest_group(groups: Sequence[KVGroup]) -> int:
    """Which group's blocks stay longest."""
    return max(range(len(groups)), key=lambda index: groups[index].window or math.inf)


class LogitEdits(NamedTuple):
    """Changes to a row's logits before a token is chosen, in this order. Log-probabilities ignore them."""

    repeated: NDArray[np.int32] | None = None  # distinct ids, whose logits `penalty` divides or multiplies
    penalty: float = 1.0
    offset_ids: NDArray[np.int32] | None = None  # an id may come more than once
    offsets: NDArray[np.float32] | None = None  # added; minus infinity forbids
    allowed: NDArray[np.int32] | None = None  # bit i % 32 of word i // 32; ids past its end are forbidden


class SampleRequest(NamedTuple):
    """What to do with the logits of one row of a step. Ids are always those of the full vocabulary."""

    row: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    uniform: float = 0.0  # the random number, in [0, 1)
    token: int = -1  # when not negative, this token is scored and nothing is sampled
    logprobs: int = -1  # how many alternatives to list; negative skips log-probabilities altogether
    min_p: float = 0.0
    candidates: int = 0  # how many of the best tokens after the edits to list, for beams and drafts
    in_prompt: bool = False  # scored over the full vocabulary even under a `vocab_map`
    edits: LogitEdits | None = None


class SampleResult(NamedTuple):
    token: int  # or NOT_FINITE, or NOTHING_ALLOWED
    logprob: float  # NaN unless asked for
    top: list[tuple[int, float]]  # best first
    # Best first, without forbidden ids: the id, its log-probability, and that plus what the edits changed.
    candidates: Sequence[tuple[int, float, float]] = ()


class OverlayRows(NamedTuple):
    """The rows of a step that stand for an encoder's output, and that output."""

    rows: NDArray[np.int32]  # rising
    values: NDArray[np.float32]  # one row for each


@dataclass(slots=True)
class Step:
    """One forward pass over the next uncomputed tokens of some sequences.

    Sequence s owns rows `query_offsets[s]:query_offsets[s + 1]` of `token_ids`. They are the last of
    its `context_lengths[s]` tokens. Position p is in block `block_tables[group][s][p // BLOCK_TOKENS]`; an
    entry that no row of this step attends to may be NO_BLOCK. `samples` are in order of row, and several
    may share one. `adapters` has a slot or NO_ADAPTER for each sequence, or is empty if none has one.

    `trees` has a list for each sequence, or is empty. It gives the parent of each of the last slots of the
    context: an earlier index in that list, or -1 for the token before the tree. Earlier steps may have
    computed some of them. A node takes the position that follows its parent's, sees its ancestors but no
    other node, and gets the logits that plain decoding along its path would.

    For a back end that `overlaps`, a token id of -1 - j is a placeholder. It stands for the token that draw j
    of the step before this one gives, or for token 0 if that draw fails.

    In an encoder-decoder model the first `source_lengths[s]` tokens of a sequence are its source. Their rows
    are all in the overlay, and have no draws.
    """

    token_ids: list[int]
    query_offsets: list[int]
    context_lengths: list[int]
    block_tables: list[list[list[int]]]
    samples: list[SampleRequest] = field(default_factory=list)
    adapters: list[int] = field(default_factory=list)
    trees: list[list[int]] = field(default_factory=list)
    features: NDArray[np.float32] | None = None  # a row for each token, if the Program has an `Input`
    overlay: OverlayRows | None = None
    shifts: NDArray[np.int32] | None = None  # [token, 3]: added to its rotary position on each axis
    source_lengths: list[int] = field(default_factory=list)


class BlocksLost(EngineError):
    """A back end has lost its KV memory, as when a machine that held a part of it has restarted.

    Only what gives results raises this: `step`, `result`, `taps` and `export_blocks`. They do so until
    `allocate_kv` is called again. If `is_final`, the open requests should wait no longer.
    """

    def __init__(self, message: str, *, is_final: bool = False) -> None:
        super().__init__(message)
        self.is_final = is_final


class StepHandle(Protocol):
    """A step that may still be running, so that a device can work while the next one is planned."""

    def result(self) -> list[SampleResult]:
        """Waits for this step and no later one, then gives one entry for each of its draws."""


@dataclass(slots=True)
class FinishedStep:
    sampled: list[SampleResult]

    def result(self) -> list[SampleResult]:
        return self.sampled


class DeviceMemory(Protocol):
    """The memory of a GPU, in bytes."""

    is_shared: bool  # It is the host's own, as on a Jetson.

    def free(self) -> int: ...

    def peak(self) -> int:
        """The most that this process has held."""


class ModelRunner(Protocol):
    """Runs a Program. One thread at a time calls it, and calls take effect in the order made.

    One that `overlaps` returns from `step` without waiting, takes placeholder tokens, and allows two steps
    whose results have not been asked for. Results are asked for in order, and once. Any other call may come
    while steps are outstanding, and acts as if they had finished.

    If it `encodes_concurrently`, other threads may be in `encode` meanwhile: one with a piece that fits the
    scratch, and one with a piece that does not.
    """

    overlaps: bool
    encodes_concurrently: bool
    kv_groups: Sequence[KVGroup]
    weight_bytes: int
    scratch_bytes: int
    fingerprint: str  # covers all that changes a block's bytes: weights, formats, windows, kernels, release
    settings: dict[str, str | int]  # what the options resolved to

    @property
    def device_memory(self) -> DeviceMemory | None:
        """Only a back end on a GPU has any."""

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        """Makes a pool of that many blocks for each group. Memory is taken as blocks are first written."""

    def step(self, step: Step) -> StepHandle:
        """The caller may change the step's lists and arrays as soon as this returns."""

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        """Runs the Program's encoder, and gives its output. It touches no block."""

    def encoding_bytes(self, tokens: int) -> int:
        """The memory that `encode` takes beyond the scratch, for a piece of so many tokens."""

    def taps(self, rows: int) -> NDArray[np.float32]:
        """A copy of the first rows of the Program's taps, side by side, as the last step left them."""

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        """Copies the first `tokens` slots, bit for bit, and leaves the target's other slots alone."""

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        """Copies each (source, target) of one sequence's slots in turn, to bring a tree's path into line."""

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        """A copy of the blocks, of shape [len(blocks), block_bytes], in a layout private to the back end."""

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None: ...

    def load_adapter(self, adapter: Adapter) -> int:
        """Gives the slot by which steps name it."""

    def unload_adapter(self, slot: int) -> None: ...

    def close(self) -> None: ...


# MERGED: Encoder-decoder models: which rows of a step are a source's, and where their keys and values lie.


def borrowed_slots(graph: Graph, source: Graph | None) -> dict[Value, Value]:
    """Each op that writes or reads a source's keys and values, to the op of its layer that owns the slots."""
    if not source:
        return {}
    readers = [op for op in graph.body if isinstance(op, Attention) and op.mask == "source"]
    layers = zip(graph.cached_attention, readers, source.cached_attention, strict=True)
    return {op.output: owner.output for owner, *borrowers in layers for op in borrowers}


def split_sources(step: Step) -> tuple[Step | None, Step | None]:
    """A step for `Program.source`, which must run first, and one for the body. None stands for no rows."""
    if not step.source_lengths or step.overlay is None:
        return None, step
    sources = Step([], [0], [], [[] for _ in step.block_tables], features=step.overlay.values)
    answers = Step([], [0], [], [[] for _ in step.block_tables])
    removed = []  # for each sequence, the source rows up to its end
    for index, (context, source) in enumerate(zip(step.context_lengths, step.source_lengths, strict=True)):
        start, end = step.query_offsets[index : index + 2]
        cut = end - min(end - start, max(context - source, 0))
        if start < cut:
            _add(sources, step, index, slice(start, cut), min(context, source))
        if cut < end:
            _add(answers, step, index, slice(cut, end), context)
            answers.source_lengths.append(source)
            answers.trees += step.trees[index : index + 1]
        removed.append(len(sources.token_ids))
    samples = [
        sample._replace(row=sample.row - removed[bisect_right(step.query_offsets, sample.row) - 1])
        for sample in step.samples
    ]
    return sources, replace(answers, samples=samples) if answers.token_ids else None


def _add(part: Step, step: Step, sequence: int, rows: slice, context: int) -> None:
    part.token_ids += step.token_ids[rows]
    part.query_offsets.append(len(part.token_ids))
    part.context_lengths.append(context)
    part.adapters += step.adapters[sequence : sequence + 1]
    for tables, all_tables in zip(part.block_tables, step.block_tables, strict=True):
        tables.append(all_tables[sequence])


# MERGED: A run of an encoder is a step of one sequence, whose keys and values lie in a pool of their own.


def encoder_step(input: EncoderInput, adapter: int) -> Step:
    rows = input.rows
    step = Step(
        list(input.token_ids) or [0] * rows, [0, rows], [rows], [[list(range(-(-rows // BLOCK_TOKENS)))]]
    )
    step.features = input.features
    if adapter != NO_ADAPTER:
        step.adapters = [adapter]
    if input.positions is not None:
        step.shifts = (input.positions - np.arange(rows)[:, None]).astype(np.int32)
    return step


def in_order(taps: Sequence[NDArray[np.float32]], input: EncoderInput) -> NDArray[np.float32]:
    output = np.concatenate(taps, axis=1)
    return output if input.order is None else output[input.order]
