"""A kernel trusts its indices, and a stray one ends the process's use of the card. So all are checked."""

from collections.abc import Container
from itertools import pairwise
from typing import NamedTuple

from fleetwing.backends.step import NO_ADAPTER, Step

MAX_SAMPLES = 1 << 16
_LONGEST_CONTEXT = 1 << 30


class StepLimits(NamedTuple):
    rows: int
    tokens: int  # that the embedding has
    logits: int
    groups: int
    feature_width: int
    overlay_width: int


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def check_step(step: Step, limits: StepLimits, adapters: Container[int], last_samples: int) -> None:
    """All but the ids of blocks, which are checked as they are gathered."""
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
    require(len(step.block_tables) == limits.groups, "each group needs its block tables")
    complete = all(len(tables) == sequences for tables in step.block_tables)
    require(complete, "each sequence needs a block table in each group")
    require(len(step.samples) <= MAX_SAMPLES, "a step has too many draws")
    for sample in step.samples:
        require(0 <= sample.row < rows, "a draw's row is out of range")
        require(sample.token < limits.logits, "a draw's token is out of range")
    if step.adapters:
        require(len(step.adapters) == sequences, "each sequence needs an adapter slot")
        require(all(slot == NO_ADAPTER or slot in adapters for slot in step.adapters), "no such adapter")
    if step.trees:
        require(len(step.trees) == sequences, "each sequence needs a tree")
        for tree, context in zip(step.trees, step.context_lengths, strict=True):
            require(len(tree) <= context, "a tree is longer than its context")
            require(all(-1 <= parent < node for node, parent in enumerate(tree)), "a parent must come first")
    _check_media(step, limits, counts)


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
