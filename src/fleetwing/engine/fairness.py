"""Fair shares: how the calls that are in the engine at once divide its seats and its KV blocks.

A call is one HTTP body, one Python call or one batch file. It may take all that no other call wants.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.queues import MOST_OVERTAKES, RequestQueues
from fleetwing.engine.sequence import CallId, Sequence

# A call gives up blocks only if it has this many times what the other would, so they never go back and forth.
_LARGER = 2
_SMALLER = 4  # A sequence passes one that is held up only if it needs this many times fewer blocks.


class Seating(NamedTuple):
    running: list[Sequence]  # each call's first, then each call's second, and so on
    heads: list[Sequence]  # of the lines that may have one admitted, in the queue's order
    spare: int  # seats left for those behind the heads


def deal_seats(
    seats: int, awaited: Iterable[Sequence], running: list[Sequence], heads: list[Sequence]
) -> Seating:
    """Deals one seat to each call in turn. A running sequence that gets none keeps its blocks and waits.

    Those `awaited` have theirs already. One that is about to fork asks for its forks' seats too.
    """
    asked: defaultdict[CallId, int] = defaultdict(int)
    for sequence in awaited:
        asked[sequence.task.call] += sequence.strategy.seats
    rounds: list[list[Sequence]] = []
    for sequence in (*running, *heads):
        call = sequence.task.call
        first = asked[call]
        asked[call] = end = first + sequence.strategy.seats
        while len(rounds) < end:
            rounds.append([])
        for turn in range(first, end):
            rounds[turn].append(sequence)
    dealt = [sequence for turn in rounds for sequence in turn]
    lucky, waiting = set(dealt[:seats]), set(heads)
    seated_heads = [head for head in heads if head in lucky]
    # Seats that are kept for forks keep out new sequences, but not running ones.
    in_turn = [sequence for sequence in dict.fromkeys(dealt) if sequence not in waiting]
    return Seating(in_turn[: seats - len(seated_heads)], seated_heads, max(seats - len(dealt), 0))


class BlockShares:
    """Decides who gives way when blocks run out, and who may pass a sequence that waits for some."""

    def __init__(self, roster: RequestQueues, cache: KVCacheCoordinator) -> None:
        self._queues = roster
        self._cache = cache

    def need(self, sequence: Sequence) -> int:
        """The blocks that a waiting sequence would be promised, if it shared none."""
        length = max(self._queues.reservation(sequence), len(sequence.tokens))
        source = sequence.hashes.source_length
        return sum(pool.geometry.after_source(source).beam_blocks(length) for pool in self._cache.pools)

    def may_pass(self, sequence: Sequence, busy: set[CallId]) -> bool:
        """Whether it may start before the lines that are held up. Those of `busy` calls advance anyway."""
        waiting = self._queues.waiting
        return all(
            call in busy
            or (
                waiting.held_up[call] < MOST_OVERTAKES
                and self.need(sequence) * _SMALLER <= self.need(waiting.head(call))
            )
            for call in waiting.held_up_before(sequence.task.call)
        )

    def take_back(self, call: CallId, need: int = 0, *, has_begun: bool = False) -> bool:
        """Preempts one sequence of a call that has more than its share, if there is one, for this call.

        Once that `has_begun`, it goes on until the two are level, as half of the room would be of no use.
        A call's only sequence gives way only if it dwarfs all the rest together, and only until it has
        computed as many tokens again as it can have. No beam advances without the others, so past that
        limit its oldest beam search gives way once a round. So every call ends, however many others come.
        """
        by_call: defaultdict[CallId, list[Sequence]] = defaultdict(list)
        for sequence in self._queues.running:
            by_call[sequence.task.call].append(sequence)
        if by_call.keys() <= {call}:
            return False
        claims = {each: self._claim(sequences) for each, sequences in by_call.items()}
        total = sum(claims.values())
        for other in sorted(claims, key=claims.__getitem__, reverse=True):
            if other == call or claims[other] < (1 if has_begun else _LARGER) * (claims.get(call, 0) + need):
                break
            *older, newest = by_call[other]
            task = newest.task
            is_search = task.request.beam_width and by_call[other][0].task is task
            if older and (not is_search or has_begun or len(newest.tokens) > task.gave_way_at):
                task.gave_way_at = len(newest.tokens)
                self._queues.preempt(newest)
                return True
            is_dominant = claims[other] >= _LARGER * (total - claims[other] + need)
            can_lose = task.tokens_lost <= len(task.request.prompt) + task.request.max_tokens
            if can_lose and (older or is_dominant):
                task.tokens_lost += self._cache.block_tokens  # even if it finds all its tokens again
                self._queues.preempt(newest)
                return True
        return False

    def _claim(self, sequences: list[Sequence]) -> int:
        """The blocks that they hold or have been promised."""
        live = [sequence.blocks for sequence in sequences]
        return sum(
            len({block.slot for blocks in live for block in blocks.tables[group].blocks.values()})
            + sum(blocks.outlook(group)[0] for blocks in live)
            for group in range(len(self._cache.pools))
        )
