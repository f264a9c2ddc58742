"""Random numbers from a counter, so that a draw depends on nothing but seed, choice and position."""

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(value: int) -> int:
    """SplitMix64's finalizer: a bijection on 64 bits in which every input bit affects every output bit."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def stream_key(seed: int, choice: int) -> int:
    return _mix(_mix(seed + _GOLDEN) + (choice + 1) * _GOLDEN)


def uniform(key: int, position: int) -> float:
    """In [0, 1), for the token at `position` of the sequence."""
    return (_mix(key + position * _GOLDEN) >> 11) / (1 << 53)
