"""Encoder-decoder models: which rows of a step are a source's, and where their keys and values lie."""

from bisect import bisect_right
from dataclasses import replace

from fleetwing.backends.base import Step
from fleetwing.ir.program import Attention, Graph, Value


def borrowed_slots(graph: Graph, source: Graph | None) -> dict[Value, Value]:
    """Each op that writes or reads a source's keys and values, to the op of its layer that owns the slots."""
    if not source:
        return {}
    readers = [op for op in graph.body if isinstance(op, Attention) and op.reach == "source"]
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
    draws = [
        draw._replace(row=draw.row - removed[bisect_right(step.query_offsets, draw.row) - 1])
        for draw in step.draws
    ]
    return sources, replace(answers, draws=draws) if answers.token_ids else None


def _add(part: Step, step: Step, sequence: int, rows: slice, context: int) -> None:
    part.token_ids += step.token_ids[rows]
    part.query_offsets.append(len(part.token_ids))
    part.context_lengths.append(context)
    part.adapters += step.adapters[sequence : sequence + 1]
    for tables, all_tables in zip(part.block_tables, step.block_tables, strict=True):
        tables.append(all_tables[sequence])
