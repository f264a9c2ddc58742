"""Checks a Step and writes it as one run of words, which is all that the GPU learns of it.

First come sections whose sizes follow from the `StepShape` alone, so a CUDA graph finds them where it did
before. Block tables, paths, chains, edits and results vary in size: they come last, and records say where.

A kernel trusts its indices, and a stray one ends the process's use of the GPU, so every one is checked.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import KVGroup
from fleetwing.backends.cuda.chains import CHAIN_FIELDS, StateChains
from fleetwing.backends.cuda.kernels import low_rank
from fleetwing.backends.cuda.sampler import MAX_SAMPLES, SAMPLE_FIELDS, SampleRecords, Words, is_mapped
from fleetwing.backends.cuda.store import TouchedBlocks
from fleetwing.backends.cuda.tiles import TILE_FIELDS, AttentionTiles, AttentionTiling
from fleetwing.backends.sizes import ceil_div, power_of_two, round_up
from fleetwing.backends.step import BLOCK_TOKENS, MOST_RECURRENT_NODES, NO_ADAPTER, Step

_ADAPTED_ROWS: int = low_rank.TILE_ROWS.value
_LONGEST_CONTEXT = 1 << 30
_ROW_STEP = 64
# These sections are padded with -1, which makes a kernel pass over an entry, and the others with 0.
_SKIPPED = {"places", "firsts", "slots", "adapted", "sampled_slots", "sampled_adapted", "overlaid"}
_SKIPPED |= {"trunks", "leaves", "nodes"}

Section = list[int] | Words


class StepLimits(NamedTuple):
    """The sizes of what one graph can take."""

    rows: int
    tokens: int  # that the embedding has
    logits: int
    groups: int  # of attention
    has_states: bool
    feature_width: int
    overlay_width: int
    positions: int | None = None  # that a table of embeddings has, if there is one
    token_types: int | None = None  # the same
    sees_all: bool = False  # Some attention has the mask "all".


class StepShape(NamedTuple):
    """All that decides which kernels a step launches, and with what. Counts include padding.

    A shape with no rows is that of replays, which are its `trunks`.
    """

    rows: int
    samples: int = 0
    narrow: int = 0  # tiles of attention
    wide: int = 0
    has_paths: bool = False
    adapted: int = 0  # tiles of rows that share an adapter
    sampled_adapted: int = 0
    is_reduced: bool = False  # no sample needs more of the head than the vocabulary's map
    has_shifts: bool = False
    overlaid: int = 0
    trunks: int = 0  # chains of the recurrent ops
    leaves: int = 0


def bucket(rows: int) -> int:
    """Steps are padded to few sizes, so that graphs recur. Each fills the same tiles as the true size."""
    return power_of_two(rows) if rows <= _ROW_STEP else round_up(rows, _ROW_STEP)


@lru_cache(1024)
def sections(shape: StepShape, limits: StepLimits) -> dict[str, slice]:
    """Where each section lies. They start at multiples of 16 bytes, or Triton would compile kernels anew."""
    rows = shape.rows
    sizes = {
        **dict.fromkeys(("real rows", "real samples"), 1),
        **dict.fromkeys(("tokens", "positions", "floors", "ceilings", "firsts", "lookahead"), rows),
        "types": rows if limits.token_types else 0,
        "lengths": rows * limits.sees_all,
        **{f"places {group}": rows for group in range(limits.groups)},
        **{f"starts {group}": 2 * rows for group in range(limits.groups)},
        "narrow": TILE_FIELDS * shape.narrow,
        "wide": TILE_FIELDS * shape.wide,
        "selected": shape.samples,
        "samples": SAMPLE_FIELDS * shape.samples,
        "slots": shape.adapted and rows,
        "adapted": (1 + _ADAPTED_ROWS) * shape.adapted,
        "sampled_slots": shape.sampled_adapted and shape.samples,
        "sampled_adapted": (1 + _ADAPTED_ROWS) * shape.sampled_adapted,
        "shifts": 3 * rows * shape.has_shifts,
        "overlaid": shape.overlaid and rows,
        "overlay": shape.overlaid * limits.overlay_width,
        "trunks": CHAIN_FIELDS * shape.trunks,
        "leaves": CHAIN_FIELDS * shape.leaves,
        "nodes": shape.leaves and min(rows, MOST_RECURRENT_NODES),
        "features": rows * limits.feature_width,
    }
    places, end = {}, 0
    for name, size in sizes.items():
        if size:
            places[name] = slice(end, end + size)
            end += round_up(size, 4)
    return places | {"tail": slice(end, None)}


@dataclass
class StagedStep:
    """The contents of a step's sections, ready to be written to a pinned buffer."""

    shape: StepShape
    samples: SampleRecords
    contents: dict[str, Section] = field(default_factory=dict)
    tail: list[int] = field(default_factory=list)
    touched: dict[int, TouchedBlocks] = field(default_factory=dict)
    trees: dict[int, range] = field(default_factory=dict)  # as in `StateChains`

    def write(self, words: Words, places: dict[str, slice]) -> None:
        end = places["tail"].start
        for name, place in places.items():
            content = self.contents.get(name, ())
            filled = place.start + len(content)
            if filled > place.start:
                words[place.start : filled] = content
            if name != "tail" and filled < place.stop:
                words[filled : place.stop] = -1 if name.partition(" ")[0] in _SKIPPED else 0
        parts: list[Section] = [self.tail, *self.samples.edits]
        for part in parts:
            words[end : end + len(part)] = part
            end += len(part)


class Stager:
    """The translator of one graph's steps into sections."""

    def __init__(
        self,
        limits: StepLimits,
        tiling: AttentionTiling,
        groups: Sequence[KVGroup],
        vocab_map: Sequence[int] | None,
    ) -> None:
        self.limits, self._tiling, self._groups = limits, tiling, groups
        self._vocab_map = frozenset(vocab_map) if vocab_map else None

    def blank(self, shape: StepShape) -> StagedStep:
        """A step that is all padding."""
        shape = self._trimmed(shape)
        at = sections(shape, self.limits)["tail"].start
        return StagedStep(shape, SampleRecords([], self.limits.logits, None, at))

    def stage_replays(self, paths: Mapping[int, Sequence[int]]) -> StagedStep:
        """A step that only advances states. `paths` has the kept nodes for each block."""
        staged = self.blank(StepShape(0, trunks=power_of_two(len(paths))))
        chains = StateChains(staged.tail)
        chains.add_replays(paths)
        end = sections(staged.shape, self.limits)["tail"].start + len(staged.tail)
        staged.contents["trunks"], staged.samples = chains.trunks, SampleRecords([], 0, None, end)
        staged.touched[self.limits.groups] = TouchedBlocks.states(list(paths))
        return staged

    def stage(
        self, step: Step, blocks: Sequence[int], adapters: Container[int], last_samples: int = 0
    ) -> StagedStep:
        """Raises a ValueError if the step is malformed. An encoder's step gets no padding.

        `blocks` has the size of each pool, and `last_samples` bounds the placeholders.
        """
        _check_step(step, self.limits, adapters, last_samples)
        tail: list[int] = []
        rows, tiles = len(step.token_ids), AttentionTiles(self._tiling, tail)
        counts = [end - start for start, end in pairwise(step.query_offsets)]
        trees = step.trees or [[]] * len(counts)
        for sequence, parts in enumerate(zip(counts, step.context_lengths, trees, strict=True)):
            tiles.add(sequence, *parts)
        contents: dict[str, Section] = {
            "real rows": [rows],
            "real samples": [len(step.samples)],
            "tokens": step.token_ids,
            "types": step.token_types,
            "lengths": _repeated(step.context_lengths, counts) if self.limits.sees_all else [],
            "lookahead": step.lookahead,
            "positions": tiles.positions,
            "firsts": tiles.firsts,
            "narrow": tiles.narrow,
            "wide": tiles.wide,
            "selected": [sample.row for sample in step.samples],
        }
        touched = {}
        for group, count in enumerate(blocks[: self.limits.groups]):
            starts, touched[group] = self._tables(step, group, counts, trees, tail)
            used = touched[group].blocks
            require(min(used) >= 0 and max(used) < count, "a block id is out of range")
            contents[f"starts {group}"], contents[f"places {group}"] = starts, touched[group].written_places
        chains = StateChains(tail)
        if self.limits.has_states:
            touched[self.limits.groups] = TouchedBlocks.states(_add_chains(step, trees, blocks[-1], chains))
            contents |= {"trunks": chains.trunks, "leaves": chains.leaves, "nodes": chains.nodes}
        if any(slot != NO_ADAPTER for slot in step.adapters):
            slots = contents["slots"] = _repeated(step.adapters, counts)
            sampled = contents["sampled_slots"] = [slots[sample.row] for sample in step.samples]
            contents["adapted"], contents["sampled_adapted"] = _adapter_tiles(slots), _adapter_tiles(sampled)
        contents |= self._media(step, counts)

        shape = StepShape(
            rows=rows if step.segments else bucket(rows),
            samples=bucket(len(step.samples)),
            narrow=power_of_two(len(tiles.narrow) // TILE_FIELDS),
            wide=power_of_two(len(tiles.wide) // TILE_FIELDS),
            has_paths=tiles.has_paths,
            adapted=power_of_two(len(contents.get("adapted", ())) // (1 + _ADAPTED_ROWS)),
            sampled_adapted=power_of_two(len(contents.get("sampled_adapted", ())) // (1 + _ADAPTED_ROWS)),
            is_reduced=bool(self._vocab_map)
            and all(is_mapped(sample, self._vocab_map) for sample in step.samples),
            has_shifts=step.shifts is not None,
            overlaid=bucket(len(step.overlay.rows)) if step.overlay and "overlay" in contents else 0,
            trunks=bucket(len(chains.trunks) // CHAIN_FIELDS),
            leaves=power_of_two(len(chains.leaves) // CHAIN_FIELDS),
        )
        shape = self._trimmed(shape)
        at = sections(shape, self.limits)["tail"].start
        samples = SampleRecords(step.samples, self.limits.logits, self._vocab_map, at + len(tail))
        contents["samples"] = samples.records
        return StagedStep(shape, samples, contents, tail, touched, chains.trees)

    def _trimmed(self, shape: StepShape) -> StepShape:
        """Without the counts for a kind of layer that the graph lacks, which would only multiply shapes."""
        if not self.limits.groups:
            shape = shape._replace(narrow=0, wide=0, has_paths=False)
        return shape._replace(trunks=0, leaves=0) if shape.trunks and not self.limits.has_states else shape

    def _tables(
        self, step: Step, group: int, counts: list[int], trees: list[list[int]], tail: list[int]
    ) -> tuple[list[int], TouchedBlocks]:
        """Adds the entries that some row attends to. Gives where each table starts, and how many it skips."""
        window, sinks = self._groups[group].spec.window, self._groups[group].spec.sink_tokens
        first, sources = len(tail), step.source_lengths or [0] * len(counts)
        starts: list[int] = []
        places: list[int] = []
        for table, rows, context, tree, source in zip(
            step.block_tables[group], counts, step.context_lengths, trees, sources, strict=True
        ):
            end, sink_blocks = ceil_div(context, BLOCK_TOKENS), ceil_div(source + sinks, BLOCK_TOKENS)
            require(len(table) >= end, "a block table is shorter than its context")
            oldest = context - max(rows, len(tree)) + 1 - (window - sinks) if window else 0
            skipped = max(oldest // BLOCK_TOKENS - sink_blocks, 0)
            starts += len(tail), skipped
            tail += table[:sink_blocks] + table[sink_blocks + skipped : end] if skipped else table[:end]
            places += [
                table[slot // BLOCK_TOKENS] * BLOCK_TOKENS + slot % BLOCK_TOKENS
                for slot in range(context - rows, context)
            ]
        return starts, TouchedBlocks(tail[first:], places)

    def _media(self, step: Step, counts: list[int]) -> dict[str, Section]:
        limits, rows = self.limits, len(step.token_ids)
        contents: dict[str, Section] = {}
        if step.source_lengths:
            contents["floors"] = _repeated(step.source_lengths, counts)
        if edges := step.segments:
            sizes = [end - start for start, end in pairwise(edges)]
            require(edges[0] == 0 and edges[-1] == rows and min(sizes) >= 0, "segments must cover the rows")
            contents["floors"], contents["ceilings"] = _repeated(edges, sizes), _repeated(edges[1:], sizes)
        if step.shifts is not None:
            contents["shifts"] = step.shifts.ravel()
        if step.features is not None:
            contents["features"] = _as_words(step.features[:, : limits.feature_width])
        if step.overlay and limits.overlay_width:
            overlaid = contents["overlaid"] = np.full(rows, -1, np.int32)
            overlaid[step.overlay.rows] = np.arange(len(step.overlay.rows))
            contents["overlay"] = _as_words(step.overlay.values[:, : limits.overlay_width])
        return contents


def _add_chains(step: Step, trees: list[list[int]], blocks: int, chains: StateChains) -> list[int]:
    """Checks what a step asks of recurrent states, and adds its chains. Gives the blocks that it writes."""
    snapshots, written = step.snapshots or [[]] * len(trees), []
    require(len(snapshots) == len(trees), "each sequence needs a list of snapshots")
    for table, (start, end), context, tree, own in zip(
        step.block_tables[-1],
        pairwise(step.query_offsets),
        step.context_lengths,
        trees,
        snapshots,
        strict=True,
    ):
        require(table, "a sequence needs a block for its state")
        require(len(tree) <= end - start, "with recurrent layers, a tree must lie within one step")
        written.append(table[0])
        before = context - (end - start)
        for length, block in own:
            require(before < length <= context - len(tree), "a snapshot's length is out of range")
            written.append(block)
            before = length
        chains.add(table[0], range(start, end), context, tree, own)
    require(len(chains.nodes) <= MOST_RECURRENT_NODES, "the trees have too many nodes for recurrent layers")
    require(min(written) >= 0 and max(written) < blocks, "a block id is out of range")
    require(len(set(written)) == len(written), "two states would be written to one block")
    return written


def _repeated(values: Sequence[int], counts: list[int]) -> list[int]:
    return [value for value, count in zip(values, counts, strict=False) for _ in range(count)]


def _as_words(values: NDArray[np.float32]) -> Words:
    return np.ascontiguousarray(values, np.float32).ravel().view(np.int32)


def _adapter_tiles(slots: list[int]) -> list[int]:
    rows_by_slot = defaultdict(list)
    for row, slot in enumerate(slots):
        rows_by_slot[slot].append(row)
    rows_by_slot.pop(NO_ADAPTER, None)
    tiles: list[int] = []
    for slot, rows in rows_by_slot.items():
        rows += [-1] * (-len(rows) % _ADAPTED_ROWS)
        for start in range(0, len(rows), _ADAPTED_ROWS):
            tiles += slot, *rows[start : start + _ADAPTED_ROWS]
    return tiles


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def _check_step(step: Step, limits: StepLimits, adapters: Container[int], last_samples: int) -> None:
    """Checks all but the ids of blocks, which are checked as they are gathered."""
    tokens, offsets, sequences = step.token_ids, step.query_offsets, len(step.context_lengths)
    rows = len(tokens)
    require(0 < rows <= limits.rows, "a step has no tokens, or too many")
    require(-last_samples <= min(tokens) and max(tokens) < limits.tokens, "a token id is out of range")
    covered = len(offsets) == sequences + 1 and offsets[0] == 0 and offsets[-1] == rows
    require(covered, "query offsets do not cover the tokens")
    counts = [end - start for start, end in pairwise(offsets)]
    require(min(counts) > 0, "query offsets must rise")
    fits = (n <= context <= _LONGEST_CONTEXT for n, context in zip(counts, step.context_lengths, strict=True))
    require(all(fits), "a context length is wrong")
    require(len(step.block_tables) == limits.groups + limits.has_states, "each group needs its block tables")
    complete = all(len(tables) == sequences for tables in step.block_tables)
    require(complete, "each sequence needs a block table in each group")
    require(len(step.samples) <= MAX_SAMPLES, "a step has too many samples")
    for sample in step.samples:
        require(0 <= sample.row < rows, "a sample's row is out of range")
        require(sample.token < limits.logits, "a sample's token is out of range")
    if step.adapters:
        require(len(step.adapters) == sequences, "each sequence needs an adapter slot")
        require(all(slot == NO_ADAPTER or slot in adapters for slot in step.adapters), "no such adapter")
    if step.trees:
        require(len(step.trees) == sequences, "each sequence needs a tree")
        for tree, context in zip(step.trees, step.context_lengths, strict=True):
            require(len(tree) <= context, "a tree is longer than its context")
            require(all(-1 <= parent < node for node, parent in enumerate(tree)), "a parent must come first")
    if limits.sees_all:
        require(counts == step.context_lengths, "a sequence that sees all its tokens must be computed whole")
    if limits.positions:
        require(max(step.context_lengths) <= limits.positions, "a position is out of range")
    if limits.token_types and (types := step.token_types):
        require(len(types) == rows, "each token needs its type")
        require(min(types) >= 0 and max(types) < limits.token_types, "a token type is out of range")
    _check_media(step, limits, counts)
    if step.lookahead:
        _check_lookahead(step)


def _check_lookahead(step: Step) -> None:
    require(len(step.lookahead) == len(step.token_ids), "each token needs its lookahead")
    trees = step.trees or [[]] * len(step.context_lengths)
    for (start, end), tree in zip(pairwise(step.query_offsets), trees, strict=True):
        before, tree_start = 0, end - len(tree)
        for row, ahead in enumerate(step.lookahead[start:end], start):
            is_within = ahead == 0 or 0 < ahead < tree_start - row
            require(is_within and ahead >= before - 1, "a lookahead is out of range")
            before = ahead


def _check_media(step: Step, limits: StepLimits, counts: list[int]) -> None:
    rows = len(step.token_ids)
    if limits.feature_width:
        shape = (0, 0) if step.features is None else step.features.shape
        require(shape[0] == rows and shape[1] >= limits.feature_width, "each row needs its features")
    require(step.shifts is None or step.shifts.shape == (rows, 3), "each row needs its shifts")
    if step.overlay:
        overlaid, values = step.overlay
        require(((overlaid >= 0) & (overlaid < rows)).all(), "an overlaid row is out of range")
        require(len(values) == len(overlaid), "each overlaid row needs values")
        require(values.shape[1] >= limits.overlay_width, "the overlay is too narrow")
    if step.source_lengths:
        require(len(step.source_lengths) == len(counts), "each sequence needs a source length")
        for source, context, count in zip(step.source_lengths, step.context_lengths, counts, strict=True):
            require(0 <= source <= context - count, "a source must end before the rows")
