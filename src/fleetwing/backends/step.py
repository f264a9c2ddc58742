"""`Step`: one forward pass, as the engine hands it to a `ModelRunner`.

A step is flat lists of integers: the rows to compute, the sequence that each belongs to, and the blocks
that hold those sequences' keys and values. Logits never come back. The step says how to sample each row
that matters, and the runner answers each `SampleRequest` with a `SampleResult`.

The fields are listed here alone. A step slices, copies and serializes itself by their metadata, and routes
its own rows to the graphs of a Program.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from fleetwing.models.media import EncoderInput

BLOCK_TOKENS = 32
NO_BLOCK = -1
NO_ADAPTER = -1
MOST_RECURRENT_NODES = 64  # in all the trees of a step, if the model has recurrent layers
# What `SampleResult.token` is when no token could be sampled.
NOT_FINITE = -1
NOTHING_ALLOWED = -2
BODY = ""  # the name of a Program's own graph

# The metadata of a step's fields. An optional field is empty or None, or else has an entry for each.
_PER_ROW, _PER_SEQUENCE = {"per": "row"}, {"per": "sequence"}
_PRIVATE = {"private": True}  # It would tell the text, so it never leaves this machine.


class LogitEdits(NamedTuple):
    """Changes to a row's logits before a token is chosen, in this order. Log-probabilities ignore them."""

    repeated: NDArray[np.int32] | None = None  # distinct ids, whose logits `penalty` divides or multiplies
    penalty: float = 1.0
    offset_ids: NDArray[np.int32] | None = None  # an id may come more than once
    offsets: NDArray[np.float32] | None = None  # added; minus infinity forbids
    allowed: NDArray[np.int32] | None = None  # bit i % 32 of word i // 32; ids past its end are forbidden


class SampleRequest(NamedTuple):
    """What to do with the logits of one row of a step. Ids are always those of the full vocabulary.

    The native module reads this and its edits by position.
    """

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
    """The answer to one `SampleRequest`."""

    token: int  # or NOT_FINITE, or NOTHING_ALLOWED
    logprob: float  # NaN unless asked for
    top: list[tuple[int, float]]  # best first
    # Best first, without forbidden ids: the id, its log-probability, and that plus what the edits changed.
    candidates: Sequence[tuple[int, float, float]] = ()

    def best_allowed(self, count: int) -> list[tuple[int, float]]:
        """The first candidates in the form of `top`, with their edits."""
        return [(token, edited) for token, _, edited in self.candidates[:count]]


class Snapshot(NamedTuple):
    """A copy that a step is to make of a sequence's recurrent state."""

    length: int  # It is the state after so many tokens. The last is a row of the step, and in no tree.
    block: int


class OverlayRows(NamedTuple):
    """The rows of a step that stand for an encoder's output, and that output."""

    rows: NDArray[np.int32]  # rising
    values: NDArray[np.float32]  # one row for each

    def renumbered(self, new_row: dict[int, int]) -> "OverlayRows | None":
        """The overlay of the rows in `new_row`, under their new numbers. None if it has none of them."""
        kept = [index for index, row in enumerate(self.rows.tolist()) if row in new_row]
        rows = np.array([new_row[row] for row in self.rows[kept].tolist()], np.int32)
        return OverlayRows(rows, self.values[kept]) if kept else None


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

    A recurrent group comes last. The first entry of its table is the block that has the sequence's state,
    which the rows advance in place, from zeros if they start the sequence. A tree must then lie wholly in
    this step, and its nodes leave the state as it was: `BlockStore.replay` takes it along the accepted ones.

    For a runner that `overlaps`, a token id of -1 - j is a placeholder. It stands for the token that sample j
    of the step before this one gives, or for token 0 if that sample fails.

    In an encoder-only model, a sequence's rows are all its tokens.

    In an encoder-decoder model the first `source_lengths[s]` tokens of a sequence are its source. Their rows
    are all in the overlay, and have no samples.
    """

    token_ids: list[int] = field(metadata=_PER_ROW | _PRIVATE)
    query_offsets: list[int]
    context_lengths: list[int]
    block_tables: list[list[list[int]]]
    samples: list[SampleRequest] = field(default_factory=list, metadata=_PRIVATE)
    adapters: list[int] = field(default_factory=list, metadata=_PER_SEQUENCE)
    trees: list[list[int]] = field(default_factory=list, metadata=_PER_SEQUENCE)
    features: NDArray[np.float32] | None = field(default=None, metadata=_PER_ROW)  # for `Input` ops
    overlay: OverlayRows | None = None
    # [row, 3]: added to its rotary position on each axis
    shifts: NDArray[np.int32] | None = field(default=None, metadata=_PER_ROW)
    source_lengths: list[int] = field(default_factory=list, metadata=_PER_SEQUENCE)
    segments: list[int] = field(default_factory=list)  # only in an encoder's step: their edges, from row 0
    # How many of the next rows each one sees too, in attention that `looks_ahead`: the rest of its image.
    # They are in this step, of its sequence, and in no tree. No row sees further than the next one does.
    lookahead: list[int] = field(default_factory=list, metadata=_PER_ROW)
    token_types: list[int] = field(default_factory=list, metadata=_PER_ROW | _PRIVATE)  # if empty, all are 0
    snapshots: list[list[Snapshot]] = field(default_factory=list, metadata=_PER_SEQUENCE)  # by rising length

    @classmethod
    def for_encoder(cls, input: EncoderInput, adapter: int) -> Self:
        """An encoder's run, as a step of one sequence whose keys and values lie in a pool of their own."""
        rows = input.rows
        table = list(range(-(-rows // BLOCK_TOKENS)))
        step = cls(list(input.token_ids) or [0] * rows, [0, rows], [rows], [[table]], features=input.features)
        if input.keys:
            # A source lies before a step's rows. With each block listed twice, it is their own first ones.
            step.block_tables, step.source_lengths = [[2 * table]], [input.keys]
            step.context_lengths = [len(table) * BLOCK_TOKENS + rows]
        else:
            step.segments = list(input.segments) or [0, rows]
        if input.overlay is not None:
            step.overlay = OverlayRows(np.arange(rows, dtype=np.int32), input.overlay)
        if adapter != NO_ADAPTER:
            step.adapters = [adapter]
        if input.positions is not None:
            step.shifts = (input.positions - np.arange(rows)[:, None]).astype(np.int32)
        return step

    def route(self) -> "dict[str, Step]":
        """The rows that each graph of the Program runs, by the graph's name and in the order to run them.

        All go to the body, except a source's. Those run a graph that reads the encoder's output, and stores
        the keys and values that the body cross-attends to. A graph that has no rows is left out.
        """
        if not self.source_lengths or self.overlay is None:
            return {BODY: self}
        before, after = [], []
        spans = zip(pairwise(self.query_offsets), self.context_lengths, self.source_lengths, strict=True)
        for (start, end), context, source in spans:
            edge = max(end - max(context - source, 0), start)
            before.append(range(start, edge))
            after.append(range(edge, end))
        source_rows = replace(self, overlay=None, trees=[], source_lengths=[]).take(before)
        source_rows.features = self.overlay.values
        parts = {"source": source_rows, BODY: self.take(after)}
        return {name: part for name, part in parts.items() if part.token_ids}

    def encoder_steps(self) -> "list[Step]":
        """Steps as large as the encoder's runs for the sources that start in this one, to count its work."""
        spans = zip(pairwise(self.query_offsets), self.context_lengths, self.source_lengths, strict=False)
        sizes = [source for (start, end), context, source in spans if context == end - start]
        return [Step([0] * rows, [0, rows], [rows], []) for rows in sizes]

    def take(self, spans: Sequence[range]) -> Self:
        """The step of only these rows: a run for each sequence, which is left out if its run is empty."""
        rows = [row for span in spans for row in span]
        sequences = [index for index, span in enumerate(spans) if span]
        new_row = {row: index for index, row in enumerate(rows)}
        part = replace(
            self,
            query_offsets=list(accumulate((len(span) for span in spans if span), initial=0)),
            context_lengths=[
                self.context_lengths[s] - (self.query_offsets[s + 1] - spans[s].stop) for s in sequences
            ],
            block_tables=[_pick(tables, sequences) for tables in self.block_tables],
            samples=[each._replace(row=new_row[each.row]) for each in self.samples if each.row in new_row],
            overlay=self.overlay and self.overlay.renumbered(new_row),
        )
        for each in _FIELDS:
            if per := each.metadata.get("per"):
                setattr(part, each.name, _pick(getattr(self, each.name), rows if per == "row" else sequences))
        return part

    def copy(self) -> Self:
        """A copy that shares no list or array, so that it can run later."""
        return type(self)(*(_copied(getattr(self, each.name)) for each in _FIELDS))

    def resolved(self, previous: Sequence[SampleResult]) -> Self:
        """The step with tokens for its placeholders, given the results of the step before."""
        tokens = [token if token >= 0 else max(previous[-1 - token].token, 0) for token in self.token_ids]
        return replace(self, token_ids=tokens)

    def to_wire(self) -> dict[str, Any]:
        """The fields that another machine may see, as lists and arrays."""
        return {each.name: getattr(self, each.name) for each in _FIELDS if "private" not in each.metadata}

    @classmethod
    def from_wire(cls, values: dict[str, Any]) -> Self:
        """The step that `to_wire` described. Every token id is 0, and it has no samples."""
        step = cls([0] * values["query_offsets"][-1], **values)
        step.overlay = step.overlay and OverlayRows(*step.overlay)
        step.snapshots = [[Snapshot(*each) for each in own] for own in step.snapshots]
        return step


_FIELDS = fields(Step)


def _pick(values: Any, indices: list[int]) -> Any:
    if isinstance(values, np.ndarray):
        return values[indices]
    return values and [values[index] for index in indices]


def _copied(value: Any) -> Any:
    """Many times faster than `copy.deepcopy` on long lists of integers."""
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_copied(each) for each in value]
    if isinstance(value, tuple):
        return type(value)(*map(_copied, value))
    return value.copy() if isinstance(value, list | np.ndarray) else value


class StepHandle(Protocol):
    """A step that may still be running, so that a device can work while the next one is planned."""

    def result(self) -> list[SampleResult]:
        """Waits for this step and no later one, then gives a result for each of its samples."""

    @property
    def device_seconds(self) -> float | None:
        """How long the step took by a GPU's own clock, if one timed it. Read it after `result`."""


@dataclass(slots=True)
class FinishedStep:
    """The handle of a step that has run."""

    sampled: list[SampleResult]
    device_seconds: ClassVar[None] = None

    def result(self) -> list[SampleResult]:
        return self.sampled
