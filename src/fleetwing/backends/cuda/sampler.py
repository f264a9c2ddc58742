"""The memory in which tokens are drawn, and the launch that draws them."""

from collections.abc import Sequence

import numpy as np
import torch

from fleetwing.backends.cuda.checks import MAX_SAMPLES
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels.sampling import sample
from fleetwing.backends.cuda.linear import LOGIT_ROWS
from fleetwing.backends.cuda.samples import SAMPLE_FIELDS
from fleetwing.backends.cuda.sizes import power_of_two, round_up

MOST_LANES = 4096


class CUDASampler:
    """A reduced head writes its logits where the full one would, and the kernel reads no others."""

    def __init__(self, device: CUDADevice, vocab_size: int, vocab_map: Sequence[int] | None) -> None:
        self._device, self._vocab_size = device, vocab_size
        self._lanes = min(max(power_of_two(vocab_size), 128), MOST_LANES)
        stride = round_up(vocab_size, self._lanes)
        self.logits, self._work = (device.empty(LOGIT_ROWS, stride, dtype=torch.float32) for _ in range(2))
        self._listed = device.empty(LOGIT_ROWS, stride, dtype=torch.int32)
        self.last_sampled = device.empty(MAX_SAMPLES, dtype=torch.int32).zero_()
        self.mapped_ids = device.upload(np.array(vocab_map, np.int32)) if vocab_map else None
        mapped = np.zeros(stride, np.bool_)
        mapped[list(vocab_map or ())] = True
        self._mapped_bits = device.upload(np.packbits(mapped, bitorder="little").view(np.int32))
        self.nbytes = 3 * self.logits.nbytes + self.last_sampled.nbytes

    def run(self, samples: range, records: torch.Tensor, words: torch.Tensor) -> None:
        """Their logits are the first rows of `logits`."""
        stride = self.logits.shape[1]
        self._device.launch(
            sample,
            (len(samples),),
            *(self.last_sampled[samples.start :], self.logits, self._work, self._listed, self._mapped_bits),
            *(records[SAMPLE_FIELDS * samples.start :], words),
            VOCAB=self._vocab_size,
            STRIDE=stride,
            LANES=self._lanes,
            DEPTH=max(2, power_of_two(stride // self._lanes)),
            num_warps=max(1, self._lanes // 256),
        )
