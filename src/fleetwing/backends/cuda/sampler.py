"""Sampling on the GPU: the records that its kernel reads and writes, its memory, and its launch."""

import math
import struct
from collections.abc import Container, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import sampling
from fleetwing.backends.cuda.linear import LOGIT_ROWS
from fleetwing.backends.sizes import ceil_div, power_of_two, round_up
from fleetwing.backends.step import LogitEdits, SampleRequest, SampleResult

MAX_SAMPLES = 1 << 16  # in one step
MOST_LANES = 4096
SAMPLE_FIELDS: int = sampling.SAMPLE_FIELDS.value
# 0: where the answer goes; 1: token; 2: logprobs; 3: candidates; 4: words of the vocabulary's map, or -1;
# 5 to 10: where the repeated ids, the offsets and the allowed bits lie, each with its count; 11: top-k;
# 12: penalty; 13: 1 / temperature, or 0; 14: top-p; 15: how far below the top min-p reaches; 16: uniform
_RECORD = struct.Struct("12i5f")
_NO_EDITS = (0, 0, 0, 0, 0, -1)
_LARGEST, _BELOW_ONE = 1e30, 1 - 2**-24

Words = NDArray[np.int32]


class SampleRecords:
    """A step's sample requests as words. `edits` go at the word `at`, and the results right after them."""

    def __init__(
        self, samples: Sequence[SampleRequest], vocab_size: int, vocab_map: Container[int] | None, at: int
    ) -> None:
        self.edits: list[Words] = []
        self._vocab_size, self._end = vocab_size, at
        self._sizes = [(min(each.logprobs, vocab_size), min(each.candidates, vocab_size)) for each in samples]
        edits = [self._add_edits(sample.edits) if sample.edits else _NO_EDITS for sample in samples]
        start, records = self._end, []
        for sample, (logprobs, candidates), edited in zip(samples, self._sizes, edits, strict=True):
            mapped = ceil_div(vocab_size, 32) if is_mapped(sample, vocab_map) else -1
            top_k = sample.top_k if sample.top_k < vocab_size else 0
            counts = self._end, sample.token, logprobs, candidates, mapped, *edited, top_k
            records.append(_RECORD.pack(*counts, *_real_fields(sample)))
            self._end += 2 + 3 * (max(logprobs, 0) + max(candidates, 0))
        self.records: Words = np.frombuffer(b"".join(records), np.int32)
        self.answer_at = slice(start, self._end)
        self._scored = [sample.token >= 0 for sample in samples]

    def read(self, answer: Words) -> list[SampleResult]:
        ids, reals, at, results = answer.tolist(), answer.view(np.float32).tolist(), 0, []
        for (logprobs, candidates), is_scored in zip(self._sizes, self._scored, strict=True):
            token, logprob = ids[at], reals[at + 1] if logprobs >= 0 else math.nan
            best = range(at + 2, at + 2 + 3 * max(logprobs, 0), 3)
            edited = range(best.stop, best.stop + 3 * max(candidates, 0), 3)
            at = edited.stop
            if token < 0:
                results.append(SampleResult(token, math.nan, []))
                continue
            top = [(ids[i], reals[i + 1]) for i in best if ids[i] >= 0]
            listed = [(ids[i], reals[i + 1], reals[i + 2]) for i in edited if ids[i] >= 0 and not is_scored]
            results.append(SampleResult(token, logprob, top, listed))
        return results

    def _add_edits(self, edits: LogitEdits) -> tuple[int, ...]:
        repeated, offsets, allowed = (0, 0), (0, 0), (0, -1)
        if edits.repeated is not None:
            ids = edits.repeated[self._known(edits.repeated)]
            repeated = self._add(ids), len(ids)
        if edits.offset_ids is not None and edits.offsets is not None:
            known = self._known(edits.offset_ids)
            ids, which = np.unique(edits.offset_ids[known], return_inverse=True)
            sums = np.bincount(which, edits.offsets[known], len(ids)).astype(np.float32)
            offsets = self._add(ids), len(ids)
            self._add(sums.view(np.int32))
        if edits.allowed is not None:
            allowed = self._add(edits.allowed), len(edits.allowed)
        return *repeated, *offsets, *allowed

    def _known(self, ids: Words) -> NDArray[np.bool_]:
        return (ids >= 0) & (ids < self._vocab_size)

    def _add(self, words: Words) -> int:
        self.edits.append(words)
        self._end += len(words)
        return self._end - len(words)


def is_mapped(sample: SampleRequest, vocab_map: Container[int] | None) -> bool:
    """Whether the reduced vocabulary is enough for it."""
    return vocab_map is not None and not sample.in_prompt and (sample.token < 0 or sample.token in vocab_map)


def _real_fields(sample: SampleRequest) -> tuple[float, ...]:
    scale = _bounded(1 / sample.temperature) if sample.temperature > 0 else 0.0
    depth = -math.log(min(sample.min_p, 1)) / scale if scale and sample.min_p > 0 else math.inf
    penalty = _bounded(sample.edits.penalty) if sample.edits else 1.0
    return penalty, scale, sample.top_p, depth, min(sample.uniform, _BELOW_ONE)


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / _LARGEST), _LARGEST)


class CUDASampler:
    """The sampling kernel with its buffers, among them the logits and the last step's tokens.

    A reduced head writes its logits where the full one would, and the kernel reads no others.
    """

    def __init__(self, device: CUDADevice, vocab_size: int, vocab_map: Sequence[int] | None) -> None:
        self._device, self._vocab_size, self.vocab_map = device, vocab_size, vocab_map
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
        """Launches these samples of a step, whose logits are the first rows of `logits`."""
        stride = self.logits.shape[1]
        self._device.launch(
            sampling.sample,
            (len(samples),),
            *(self.last_sampled[samples.start :], self.logits, self._work, self._listed, self._mapped_bits),
            *(records[SAMPLE_FIELDS * samples.start :], words),
            VOCAB=self._vocab_size,
            STRIDE=stride,
            LANES=self._lanes,
            DEPTH=max(2, power_of_two(stride // self._lanes)),
            num_warps=max(1, self._lanes // 256),
        )
