"""A vocabulary that the sampling kernel reads in several turns. tests/backends has the smaller ones."""

import numpy as np
from backends.test_sampler import random_case
from support.gpu_sampler import gpu_sampler

from fleetwing.backends.reference import sample


def test_a_row_of_many_turns_agrees_with_the_reference(gpu, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.cuda.sampler.MOST_LANES", 128)
    sample_one = gpu_sampler()
    cases = [case for case in map(random_case, range(gpu.sized(1500, 200))) if len(case[0]) == 333]
    assert len(cases) > 30
    for logits, request in cases:
        ours, expected = sample_one(logits, request), sample(logits, request)
        assert ours.token == expected.token
        np.testing.assert_allclose(ours.top, expected.top, atol=2e-5)
        np.testing.assert_allclose(ours.candidates, expected.candidates, atol=2e-5)
