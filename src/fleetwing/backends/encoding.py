"""A run of an encoder is a step of one sequence, whose keys and values lie in a pool of their own."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BLOCK_TOKENS, NO_ADAPTER, Step
from fleetwing.models.media import EncoderInput


def encoder_step(input: EncoderInput, adapter: int) -> Step:
    rows = input.rows
    step = Step(
        list(input.token_ids) or [0] * rows, [0, rows], [rows], [[list(range(-(-rows // BLOCK_TOKENS)))]]
    )
    step.features = input.features
    if adapter != NO_ADAPTER:
        step.adapters = [adapter]
    if input.positions is not None:
        step.shifts = (input.positions - np.arange(rows)[:, None]).astype(np.int32)
    return step


def in_order(taps: Sequence[NDArray[np.float32]], input: EncoderInput) -> NDArray[np.float32]:
    output = np.concatenate(taps, axis=1)
    return output if input.order is None else output[input.order]
