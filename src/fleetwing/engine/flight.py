"""A batch written down as a `Step`, with the notes by which its results find their sequences."""

from dataclasses import dataclass

from fleetwing.backends.base import NO_ADAPTER, Draw, Step, StepHandle
from fleetwing.cache.lease import Lease
from fleetwing.engine.sequence import Sequence
from fleetwing.engine.task import RequestFailure
from fleetwing.engine.verification import Verifier
from fleetwing.speculation.drafter import Track

# A sequence's share of a step: the lease that it had, the start and end of its positions without any
# guesses, and which of the draws are its own. It is a plain tuple because one is made for every token.
Part = tuple[Sequence, Lease, int, int, slice]


@dataclass(slots=True)
class Flight:
    """A step, from its launch until its results are handed out."""

    handle: StepHandle
    parts: list[Part]
    tracks: dict[int, Track]  # by their ids, of the sequences that speculate
    started: float  # on the engine's clock, moved up by the time that drafts and encoders took

    def guesses(self, sequence: Sequence) -> int:
        return len(self.tracks[sequence.id].tree) if sequence.id in self.tracks else 0


def write_step(
    batch: list[Sequence], tracks: dict[int, Track], verifier: Verifier | None
) -> tuple[Step, list[Part]]:
    """A sequence whose guide fails has its rows run all the same. It loses its track, and ends after them."""
    token_ids: list[int] = []
    query_offsets = [0]
    context_lengths = []
    block_tables: list[list[list[int]]] = [[] for _ in batch[0].lease.tables]
    draws: list[Draw] = []
    adapters: list[int] = []
    parts = []
    for sequence in batch:
        lease = sequence.lease
        start, end, first_draw = lease.computed, lease.length, len(draws)
        try:
            sequence.add_draws(draws, len(token_ids), start, end)
        except RequestFailure as failure:
            sequence.task.error = str(failure)
            tracks.pop(sequence.id, None)
        token_ids += [sequence.placeholder] if sequence.placeholder else sequence.tokens[start:end]
        if verifier and (track := tracks.get(sequence.id)):
            verifier.attach(sequence, track, draws)
            token_ids += track.tree.tokens
        parts.append((sequence, lease, start, end, slice(first_draw, len(draws))))
        query_offsets.append(len(token_ids))
        context_lengths.append(lease.length)
        for table in lease.tables:
            block_tables[table.pool.group].append(table.slots)
        if sequence.adapter_slot != NO_ADAPTER and not adapters:
            adapters = [other.adapter_slot for other in batch]
    step = Step(token_ids, query_offsets, context_lengths, block_tables, draws, adapters)
    if tracks and any(track.tree for track in tracks.values()):
        step.trees = [tracks[each.id].tree.parents if each.id in tracks else [] for each in batch]
    return step, parts
