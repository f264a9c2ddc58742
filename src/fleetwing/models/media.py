"""What a sequence is made of besides text: an encoder's input, and where its output belongs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.sources.config import ModelConfig

MOST_IMAGE_BYTES = 3 << 30  # With so much, every image within the limits can be decoded.


class ImageMemory(NamedTuple):
    """How the bytes that the budget has for images are divided."""

    queued: int  # for files and HTTP bodies whose requests have not ended
    resized: int  # for images that the tower is working through
    small: int  # for decoding a small image
    large: int  # and, at the same time, a large one

    @classmethod
    def of(cls, total: int) -> "ImageMemory":
        queued, resized = min(total * 3 // 10, 768 << 20), min(total // 20, 128 << 20)
        small = min(total // 10, 96 << 20)
        return cls(queued, resized, small, total - queued - resized - small)


@dataclass(frozen=True, kw_only=True)
class EncoderInput:
    """The rows of one run of an encoder: token ids if it starts with `Embed`, and otherwise features."""

    token_ids: Sequence[int] = ()
    features: NDArray[np.float32] | None = None
    positions: NDArray[np.int32] | None = None  # [row, 3] for the rotation; by default, each row's number
    segments: Sequence[int] = ()  # rising offsets from 0 to the number of rows, for the mask "segment"
    keys: int = 0  # for the mask "cross": so many of the first rows are seen by all, and the rest by none
    overlay: NDArray[np.float32] | None = None  # a row for each, for an `Overlay` op
    order: NDArray[np.intp] | None = None  # output row i is row `order[i]` of the taps

    @property
    def rows(self) -> int:
        return len(self.token_ids if self.features is None else self.features)


class StitchedInput(NamedTuple):
    """Several runs of an encoder whose outputs interleave, as those of crops that lie side by side may."""

    runs: Sequence[Callable[[], EncoderInput]]  # Each is made when its turn comes.
    order: NDArray[np.intp]  # output row i is row `order[i]` of their outputs, laid end to end


@dataclass(frozen=True, kw_only=True)
class MediaSpan:
    """A run of a prompt's tokens that stand for one output of the encoder, such as an image or a tile."""

    start: int
    length: int
    digest: bytes  # a strong hash, of 16 bytes or more, over all that `load`'s result depends on
    # It is called only if the output is in no cache, so a queue holds no pixels.
    load: Callable[[], EncoderInput | StitchedInput]
    run_tokens: int = 0  # if it is stitched, the most that one of its runs gives
    modality: Literal["image", "text"] = "image"
    grid: tuple[int, int] | None = None  # its rows and columns of tokens, if positions have three axes
    # Its tokens attend to each other in both directions, so a step that computes one computes all after it.
    is_bidirectional: bool = False
    can_shrink: bool = True  # whether a user has a way to make it shorter
    opens_image: bool = False  # it is an image's first tile, or all of it
    # Starts the slow part of `load` on another thread. Its result, of `resized_bytes`, lasts as long as the
    # future does, and serves all the tiles of one image.
    prefetch: Callable[[], Future[Any]] | None = None
    resized_bytes: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length


class SequenceFormat:
    """How a family joins a prompt and its answer in one sequence. By default the answer just continues it."""

    kind: str | None = None  # what errors call such a model; None is a causal language model

    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    @property
    def separator(self) -> Sequence[int]:
        """The tokens between the prompt and the answer."""
        return ()

    def for_scoring(self, text: list[int]) -> tuple[list[int], list[MediaSpan]]:
        """A sequence of the text's length, in which its second half is predicted from its first."""
        return text, []
