"""The GPU's sampling kernel alone, on logits that a test chooses."""

import functools

import numpy as np

from fleetwing.backends.cuda import device
from fleetwing.backends.cuda.sampler import SAMPLE_FIELDS, CUDASampler, SampleRecords


def gpu_sampler():
    gpu = device.CUDADevice()
    sampler_for = functools.cache(lambda size: CUDASampler(gpu, size, None))

    def sample_one(logits, request):
        sampler = sampler_for(len(logits))
        samples = SampleRecords([request], len(logits), None, at=SAMPLE_FIELDS)
        room = np.full(samples.answer_at.stop - samples.answer_at.start, -7, np.int32)
        words = gpu.upload(np.concatenate([samples.records, *samples.edits, room]))
        sampler.logits[0, : len(logits)] = gpu.upload(logits)
        sampler.run(range(1), words, words)
        return samples.read(gpu.download(words[samples.answer_at]))[0]

    return sample_one
