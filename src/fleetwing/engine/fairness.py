"""Fair shares: how concurrent calls divide the sequence budget, a step's prefill time and the KV blocks.

A call is one HTTP body, one Python call or one batch file. It may take all that no other call wants.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.queues import MOST_OVERTAKES, RequestQueues
from fleetwing.engine.sequence import CallId, Sequence

SHORTER_CALLS_SHARE = 0.75  # of a step's prefill budget, for calls with less to compute than the one in front
# A call gives up blocks only if it has this many times what the other would, so they never go back and forth.
_LARGER = 2
_SMALLER = 4  # A sequence overtakes one that is held up only if it needs this many times fewer blocks.


class StepCandidates(NamedTuple):
    """The sequences that have a place in the next step."""

    decodes: list[Sequence]  # each call's first, then each call's second, and so on
    prefills: list[Sequence]
    heads: list[Sequence]  # the first waiting sequence of each call that may start one, in the queue's order
    spare_sequences: int  # places left for those behind the heads
    calls: set[CallId]  # of all these, and of the awaiting sequences
    num_prefill_calls: int  # how many of them have a prefill or a head


class FairShares:
    """Decides who has a place in a step, who gives way when blocks run out, and who may overtake whom."""

    def __init__(self, queues: RequestQueues, cache: KVCacheCoordinator, max_batch_size: int) -> None:
        self._queues = queues
        self._cache = cache
        # The first in the queue may be calls that have their share already, which are fewer than a batch.
        self._max_heads = 2 * max_batch_size

    def share_sequences(self, budget: int, awaiting: Iterable[Sequence]) -> StepCandidates:
        """Deals the sequence budget to the calls in turn. A running sequence that gets none keeps its blocks.

        Those `awaiting` have their places already. One that is about to fork asks for its forks' too.
        """
        ready = [sequence for sequence in self._queues.running if sequence.num_uncomputed]
        heads = self._queues.waiting.heads(self._max_heads)
        asked: defaultdict[CallId, int] = defaultdict(int)
        for sequence in awaiting:
            asked[sequence.group.call] += sequence.strategy.num_sequences
        calls = set(asked)
        rounds: list[list[Sequence]] = []
        for sequence in (*ready, *heads):
            call = sequence.group.call
            first = asked[call]
            asked[call] = end = first + sequence.strategy.num_sequences
            while len(rounds) < end:
                rounds.append([])
            for turn in range(first, end):
                rounds[turn].append(sequence)
        dealt = [sequence for turn in rounds for sequence in turn]
        placed, waiting = set(dealt[:budget]), set(heads)
        heads = [head for head in heads if head in placed]
        # Places that are kept for forks keep out new sequences, but not running ones.
        running = [each for each in dict.fromkeys(dealt) if each not in waiting][: budget - len(heads)]
        prefills = [sequence for sequence in running if sequence.is_prefill]
        decodes = [sequence for sequence in running if not sequence.is_prefill] if prefills else running
        prefill_calls = {sequence.group.call for sequence in (*prefills, *heads)}
        calls |= prefill_calls | {sequence.group.call for sequence in decodes}
        return StepCandidates(
            decodes, prefills, heads, max(budget - len(dealt), 0), calls, len(prefill_calls)
        )

    def shorter_calls(
        self,
        prefills: list[Sequence],
        heads: list[Sequence],
        stalled: Set[CallId],
        seconds: Callable[[Sequence, int, int], float],
    ) -> list[CallId]:
        """The calls whose prefills would take less time than those of the call in front, shortest first."""
        work: defaultdict[CallId, float] = defaultdict(float)
        for each in prefills:
            work[each.group.call] += seconds(each, each.blocks.computed, len(each.tokens))
        for each in heads:
            if each.num_cached is None:
                each.num_cached = self._cache.count_cached(each.hashes, each.max_reuse)
            # At worst those behind it are as one prompt with it, and not cached.
            behind = self._queues.waiting.prompt_tokens(each.group.call) - len(each.group.request.prompt)
            work[each.group.call] += seconds(each, each.num_cached, len(each.tokens) + max(behind, 0))
        calls = [call for call in work if call not in stalled]
        return sorted((call for call in calls if work[call] < work[calls[0]]), key=work.__getitem__)

    def may_overtake(self, sequence: Sequence, busy: set[CallId]) -> bool:
        """Whether it may start before the calls that are held up. Those that are `busy` advance anyway."""
        waiting = self._queues.waiting
        return all(
            call in busy
            or (
                waiting.held_up[call] < MOST_OVERTAKES
                and self._need(sequence) * _SMALLER <= self._need(waiting.head(call))
            )
            for call in waiting.held_up_before(sequence.group.call)
        )

    def preempt_for(self, call: CallId, head: Sequence | None = None, *, has_begun: bool = False) -> bool:
        """Preempts a sequence of a call with more than its share, if any, for `call` and its waiting `head`.

        Once that `has_begun`, it goes on until the two are level, as half of the room would be of no use.
        A call's only sequence gives way only if it dwarfs all the rest together, and only until it has
        recomputed as many tokens as it can have. Past that limit, a call's oldest request gives way once a
        token if its sequences advance in lockstep. So every call finishes, however many others come.
        """
        by_call: defaultdict[CallId, list[Sequence]] = defaultdict(list)
        for sequence in self._queues.running:
            by_call[sequence.group.call].append(sequence)
        if by_call.keys() <= {call}:
            return False
        need = self._need(head) if head else 0
        claims = {each: self._cache.blocks_claimed([s.blocks for s in own]) for each, own in by_call.items()}
        total = sum(claims.values())
        for other in sorted(claims, key=claims.__getitem__, reverse=True):
            if other == call or claims[other] < (1 if has_begun else _LARGER) * (claims.get(call, 0) + need):
                break
            *older, newest = by_call[other]
            group = newest.group
            in_lockstep = newest.strategy.in_lockstep and by_call[other][0].group is group
            if older and (not in_lockstep or has_begun or len(newest.tokens) > group.preempted_at):
                group.preempted_at = len(newest.tokens)
                self._queues.preempt(newest)
                return True
            is_dominant = claims[other] >= _LARGER * (total - claims[other] + need)
            can_lose = group.tokens_lost <= len(group.request.prompt) + group.request.max_tokens
            if can_lose and (older or is_dominant):
                group.tokens_lost += self._cache.block_tokens  # even if it finds all its tokens again
                self._queues.preempt(newest)
                return True
        return False

    def _need(self, sequence: Sequence) -> int:
        """The blocks that a waiting sequence would be promised, if it shared none."""
        length = max(self._queues.reservation(sequence), len(sequence.tokens))
        return self._cache.blocks_needed(sequence.hashes, length)
