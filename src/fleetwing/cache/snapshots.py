"""Where a sequence leaves snapshots of its recurrent state, and which of them other traffic may not evict.

A snapshot is as large as the keys and values of a thousand tokens, so there is room for only a few. They go
where a later prompt is likely to part from this one, and at a few routine places besides. Routine ones are at
round lengths, so that prompts with a common start agree on them, and are further apart the further back.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fleetwing.backends.sizes import power_of_two
from fleetwing.cache.blocks import SequenceBlocks

_LEAST_GAIN = 8  # tokens. To copy a state takes about as long as to compute a few.
_LEAST_ROUTINE_GAIN = 32
_CHANGED_END = 64  # A prompt whose last so many tokens change still finds the nearest routine snapshot.
_LEAST_INTERVAL = 128
_THINNING = 4
_PATIENCE = 8  # An end gives way to shorter ones once so many times its tokens have been computed.


@dataclass(slots=True)
class SnapshotPlan:
    """The lengths at which one sequence wants snapshots, whether or not they exist already."""

    boundaries: tuple[int, ...] = ()  # rising; those that its request named
    routine: tuple[int, ...] = ()
    ahead: dict[int, bool] = field(default_factory=dict)  # still to take, with whether it is not routine
    next_routine: float = math.inf  # the round length at which its answer is next to leave one


class Favourites:
    """The names of the few snapshots that would cost most to lose. They are kept from growing old.

    By age alone, a burst of short requests would evict the start that they all share, and the end of a long
    chat that waits for a tool. So a quarter of the `headroom` is for the first kind and half for the second.
    """

    def __init__(self, headroom: int) -> None:
        self._most_shared, self._most_ends = -(-headroom // 4), headroom // 2
        self._users: Counter[bytes] = Counter()  # how many live sequences start with each
        self._ends: dict[bytes, int] = {}  # with the time on the clock at which each has no claim left
        self._clock = 0  # the tokens that finished sequences have computed

    def names(self) -> list[bytes]:
        """The dearest come last."""
        shared = [name for name, users in self._users.most_common(self._most_shared) if users > 1]
        return [*sorted(self._ends.keys() - shared, key=self._ends.__getitem__), *reversed(shared)]

    def begin_use(self, names: Iterable[bytes]) -> None:
        self._users.update(names)

    def end_use(self, names: Iterable[bytes]) -> None:
        self._users -= Counter(names)

    def add_ends(self, lengths: Mapping[bytes, int], computed: int) -> None:
        """Offers the snapshots from which a sequence may go on, which ends having `computed` tokens."""
        self._clock += computed
        self._ends |= {name: self._clock + _PATIENCE * length for name, length in lengths.items()}
        while len(self._ends) > self._most_ends:
            del self._ends[min(self._ends, key=self._ends.__getitem__)]


def snapshot_interval(capacity: int, states: int) -> int:
    """The distance at which half of a pool of `states` covers all of a KV pool of `capacity` tokens."""
    return max(power_of_two(2 * capacity // states), _LEAST_INTERVAL)


def plan_snapshots(seq: SequenceBlocks, reused: int, matched: int, interval: int) -> SnapshotPlan:
    """The plan of a sequence that resumes after `reused` tokens, where keys and values had `matched`."""
    known, prompt = len(seq.hashes.tokens), seq.prompt_length
    ranges = seq.retention.ranges if seq.retention else ()
    ends = (seq.hashes.reportable(span.end or 0) for span in ranges)  # A user's could test a guess.
    boundaries = sorted({length for length in (*seq.boundaries, *ends) if 0 < length < known})
    routine, spacing = set(range(interval, known, interval)), _LEAST_INTERVAL
    while spacing < min(interval, prompt - _CHANGED_END + 1):
        routine.add((prompt - _CHANGED_END) // spacing * spacing)
        spacing *= _THINNING
    ahead = {length: True for length in boundaries if length > reused}

    def gain(length: int) -> int:
        return length - max(other for other in (reused, *ahead) if other <= max(length, reused))

    # Another prompt has parted from this one where the match ended, and this one may come again.
    for length in (matched, prompt - 1):
        if gain(length) >= _LEAST_GAIN:
            ahead[length] = True
    ahead |= {length: False for length in routine if gain(length) >= _LEAST_ROUTINE_GAIN}
    return SnapshotPlan(tuple(boundaries), tuple(sorted(routine)), ahead, (known // interval + 1) * interval)
