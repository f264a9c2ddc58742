"""The record of one block, and how much it is worth keeping."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.params import Retention

PRIMARY, SECONDARY = 0, 1


class Worth(NamedTuple):
    priority: int
    seconds: float | None = None  # how long the priority lasts once the block is free


ORDINARY = Worth(35)


@dataclass(slots=True, eq=False)
class Block:
    """Private to its holders until it is stored in the tree. From then on it is never written."""

    slot: int  # in the primary pool; meaningless at the secondary level
    holders: int = 1
    level: int = PRIMARY
    key: bytes = b""  # empty unless stored, and so is the hash
    hash: bytes = b""
    parent: bytes = b""  # the hash of a block that must outlive this one, if there is one
    worth: Worth = ORDINARY
    released: int = 0  # when it last became free, on a counter
    data: NDArray[np.uint8] | None = None  # the exported contents, at the secondary level


def requested_worth(retention: Retention | None, position: int, prompt_length: int) -> Worth | None:
    """What a request asks for the block that starts at `position`, if anything."""
    if retention is None:
        return None
    if position >= prompt_length:
        priority = retention.decode_priority
        return None if priority is None else Worth(priority, retention.decode_seconds)
    for span in retention.ranges:
        if span.start <= position and (span.end is None or position < span.end):
            return Worth(span.priority, span.seconds)
    return None
