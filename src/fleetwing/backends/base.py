"""What the engine asks of a back end. Only integers and opaque bytes cross this line."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 32
NO_BLOCK = -1


@dataclass(frozen=True)
class BackendOptions:
    device: str = "auto"
    quantization: str = "auto"
    threads: int | None = None
    kv_dtype: str = "auto"
    max_step_tokens: int = 512


@dataclass(frozen=True)
class KVGroup:
    """The layers that share one attention window, and so one pool and one block table.

    With a window, the token at position p attends to the first `sink_tokens` positions and to the
    last `window - sink_tokens` up to and including p. With none it attends to all up to p.
    """

    window: int | None
    sink_tokens: int
    layers: int
    block_bytes: int


class Draw(NamedTuple):
    """What to do with the logits of one row of a step."""

    row: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    uniform: float = 0.0  # the random number, in [0, 1)
    token: int = -1  # when not negative, this token is scored and nothing is sampled
    logprobs: int = -1  # how many alternatives to list; negative skips log-probabilities altogether


class Drawn(NamedTuple):
    token: int  # negative when the logits were not finite
    logprob: float  # NaN unless asked for
    top: list[tuple[int, float]]  # best first


@dataclass(slots=True)
class Step:
    """One forward pass over the next uncomputed tokens of some sequences.

    Sequence s owns rows `query_offsets[s]:query_offsets[s + 1]` of `token_ids`. They are the last of
    its `context_lengths[s]` tokens. Position p is stored in block `block_tables[group][s][p // BLOCK_TOKENS]`;
    an entry that no row of this step attends to may be NO_BLOCK. `draws` are in rising order of row.
    """

    token_ids: list[int]
    query_offsets: list[int]
    context_lengths: list[int]
    block_tables: list[list[list[int]]]
    draws: list[Draw] = field(default_factory=list)


class StepHandle(Protocol):
    """A step that may still be running, so that a device can work while the next one is planned."""

    def result(self) -> list[Drawn]:
        """Waits, then gives one entry for each of the step's draws."""


@dataclass(slots=True)
class FinishedStep:
    drawn: list[Drawn]

    def result(self) -> list[Drawn]:
        return self.drawn


class Backend(Protocol):
    """Runs a Program. One thread at a time calls it, and calls take effect in the order made."""

    kv_groups: Sequence[KVGroup]
    weight_bytes: int
    scratch_bytes: int
    fingerprint: str  # covers all that changes a block's bytes: weights, formats, windows, kernels, release
    settings: dict[str, str | int]  # what the options resolved to

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        """Makes a pool of that many blocks for each group. Memory is taken as blocks are first written."""

    def step(self, step: Step) -> StepHandle: ...

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        """Copies the first `tokens` slots, bit for bit, and leaves the target's other slots alone."""

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        """A copy of the blocks, of shape [len(blocks), block_bytes], in a layout private to the back end."""

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None: ...

    def close(self) -> None: ...
