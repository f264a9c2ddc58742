"""Rounding of counts."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def power_of_two(count: int) -> int:
    """The least that holds `count`, or 0 for 0."""
    return count and 1 << (count - 1).bit_length()
