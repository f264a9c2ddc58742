"""The choices of `quantization`: which weight format each part of a model gets.

The formats themselves are entries of the table in native/formats/table.h, named here. A GPU has formats of
its own, and goes by `bits`.
"""

from typing import NamedTuple

# A model this wide loses less to rounding than a narrower one.
WIDE_MODEL = 2048


class Recipe(NamedTuple):
    """The CPU's weight format for each part of a model. None keeps the checkpoint's values exactly."""

    bits: int  # the fewest that a weight of an unquantized checkpoint then takes
    layers: str | None = None  # for the matrices that no other field names, which are mostly attention's
    feed_forward: str | None = None
    wide_up: str | None = None  # a feed-forward block's first matrices, in a model of WIDE_MODEL or more
    encoder: str | None = None  # It runs over many rows at once, where fewer than 8 bits would save no time.
    head: str | None = None  # and the embedding. An error here goes straight into the logits.


RECIPES = {
    "none": Recipe(16),
    "int8": Recipe(8, layers="int8", feed_forward="int8", wide_up="int8", encoder="int8", head="int8"),
    "int5": Recipe(4, layers="int5", feed_forward="int5", wide_up="int4", encoder="int8", head="int8"),
    "int4": Recipe(4, layers="int5", feed_forward="int4", wide_up="int4", encoder="int8", head="int8"),
}


def cpu_quantization(asked: str, *, is_quantized: bool) -> str:
    """The recipe that a setting means on a CPU, where "auto" keeps a quantized checkpoint's values."""
    if asked != "auto":
        return asked
    return "none" if is_quantized else "int8"
