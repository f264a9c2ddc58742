"""The choices of `quantization`: which weight format each part of a model gets.

The formats themselves are entries of the table in native/formats/table.h, named here. A GPU takes the same
levels, in layouts of its own.
"""

from typing import NamedTuple


class Recipe(NamedTuple):
    """The weight format for each part of a model. None keeps the checkpoint's values exactly."""

    bits: int  # the fewest that a weight of an unquantized checkpoint then takes
    layers: str | None = None  # for the matrices that no other field names, which are mostly attention's
    up: str | None = None  # the matrices of a feed-forward block before its activation,
    down: str | None = None  # and after it
    encoder: str | None = None  # It runs over many rows at once, where fewer than 8 bits would save no time.
    head: str | None = None  # and the embedding. An error here goes straight into the logits.


RECIPES = {
    "none": Recipe(16),
    "int8": Recipe(8, layers="int8", up="int8", down="int8", encoder="int8", head="int8"),
    "int5": Recipe(4, layers="int5", up="int4", down="int5", encoder="int8", head="int8"),
    "int4": Recipe(4, layers="int4", up="int4", down="int4", encoder="int8", head="int8"),
}
_F16 = Recipe(16, layers="f16", up="f16", down="f16")  # No choice of a user's: see cpu/short_texts.py.
_LEAST_WIDE = 2048


def recipe_for(quantization: str, hidden_size: int, stored_as: str | None = None) -> Recipe:
    """Narrow models lose more to rounding, and a bit costs them little, so their int5 has no 4-bit part.

    gpt-oss's experts were trained in MXFP4, so any other format would hold them worse, and hardly smaller.
    """
    recipe = _F16 if quantization == "f16" else RECIPES[quantization]
    if stored_as == "mxfp4":
        return recipe._replace(up=None, down=None)
    return recipe._replace(up="int5") if quantization == "int5" and hidden_size < _LEAST_WIDE else recipe


def cpu_quantization(asked: str, stored_as: str | None) -> str:
    """The recipe that a setting means on a CPU, where "auto" keeps a quantized checkpoint's values.

    MXFP4 covers only the experts. In 16 bits, the rest would be two thirds of what a token reads.
    """
    if asked != "auto":
        return asked
    return "int8" if stored_as in (None, "mxfp4") else "none"
