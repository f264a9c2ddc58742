"""What a model keeps from one step to the next.

Each stateful op declares a `CacheSpec`. Ops with equal specs form a cache group: a back end lays out one pool
of blocks for the group, and the cache gives it a manager of the spec's kind, which knows how long those
blocks are needed. Specs are all that the two sides know of each other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FullAttentionSpec:
    """Keys and values that every later token attends to."""

    window: ClassVar[None] = None
    sink_tokens: ClassVar[int] = 0


@dataclass(frozen=True)
class SlidingWindowSpec:
    """Keys and values of which a token attends to the first `sink_tokens`, and to the latest.

    The sinks and the token itself count towards `window`.
    """

    window: int
    sink_tokens: int = 0


@dataclass(frozen=True)
class CrossAttentionSpec:
    """The keys and values of an encoder-decoder layer, whose cross- and self-attention share one table.

    A sequence starts with the encoder's input, the source, whose slots every later token cross-attends to.
    The decoder's own tokens follow. Their window and sinks count from the end of the source.
    """

    window: int | None = None
    sink_tokens: int = 0


@dataclass(frozen=True)
class RecurrentSpec:
    """A state of fixed size that sums up all the tokens so far. One block holds it, for every such layer.

    It cannot be taken back to an earlier token, so a prefix is reusable only where a snapshot was kept.
    """

    window: ClassVar[int] = 1  # A token reads no other token's slot.
    sink_tokens: ClassVar[int] = 0


@dataclass(frozen=True)
class EncoderOnlySpec:
    """The keys and values of a model whose tokens also attend to later ones, such as BERT.

    A sequence is computed whole in one step, and no prefix of it is reusable. So a block holds only the layer
    that is running.
    """

    window: ClassVar[None] = None
    sink_tokens: ClassVar[int] = 0


CacheSpec = FullAttentionSpec | SlidingWindowSpec | CrossAttentionSpec | RecurrentSpec | EncoderOnlySpec


@dataclass(frozen=True)
class PayloadSpec:
    """`width` values for each token that depend only on the tokens so far, such as EAGLE's features.

    A payload forms no group. It lies in the blocks of the `widest` one, so it is shared, copied, offloaded
    and written to disk with them.
    """

    width: int


def attention_spec(window: int | None, sink_tokens: int = 0) -> CacheSpec:
    """The spec of causal self-attention, with or without a window."""
    return FullAttentionSpec() if window is None else SlidingWindowSpec(window, sink_tokens)


def widest(specs: Sequence[CacheSpec]) -> int:
    """The index of the group whose blocks stay longest."""
    return max(range(len(specs)), key=lambda index: specs[index].window or math.inf)
