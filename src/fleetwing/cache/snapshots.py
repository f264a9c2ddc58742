"""Where a sequence leaves snapshots of its recurrent state.

A snapshot is as large as the keys and values of a thousand tokens, so there is room for only a few. They go
where a later prompt is likely to part from this one, and at a few routine places besides. Routine ones are at
round lengths, so that prompts with a common start agree on them, and are further apart the further back.
"""

from dataclasses import dataclass, field

from fleetwing.backends.sizes import power_of_two
from fleetwing.cache.blocks import SequenceBlocks

_LEAST_GAIN = 8  # tokens. To copy a state takes about as long as to compute a few.
_LEAST_ROUTINE_GAIN = 32
_CHANGED_END = 64  # A prompt whose last so many tokens change still finds the nearest routine snapshot.
_LEAST_INTERVAL = 128
_THINNING = 4


@dataclass(slots=True)
class SnapshotPlan:
    """The lengths at which one sequence wants snapshots, whether or not they exist already."""

    boundaries: tuple[int, ...] = ()  # rising; those that its request named
    routine: tuple[int, ...] = ()
    ahead: dict[int, bool] = field(default_factory=dict)  # still to take, with whether it is not routine


def snapshot_interval(capacity: int, states: int) -> int:
    """The distance at which half of a pool of `states` covers all of a KV pool of `capacity` tokens."""
    return max(power_of_two(2 * capacity // states), _LEAST_INTERVAL)


def plan_snapshots(seq: SequenceBlocks, reused: int, matched: int, interval: int) -> SnapshotPlan:
    """The plan of a sequence that resumes after `reused` tokens, where keys and values had `matched`."""
    known, prompt = len(seq.hashes.tokens), seq.prompt_length
    ends = (span.end or 0 for span in seq.retention.ranges) if seq.retention else ()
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
    return SnapshotPlan(tuple(boundaries), tuple(sorted(routine)), ahead)
