"""Each sampler against the reference, which sorts the whole vocabulary."""

import numpy as np
import pytest

from fleetwing.backends.cpu._native import CPUContext
from fleetwing.backends.reference import sample
from fleetwing.backends.step import NOT_FINITE, NOTHING_ALLOWED, LogitEdits, SampleRequest, SampleResult


@pytest.fixture
def sample_natively(each_target):
    if not each_target.is_cpu:
        from support.gpu_sampler import gpu_sampler

        return gpu_sampler()
    context = CPUContext(each_target.name, 1)
    return lambda logits, request: SampleResult(*context.sample(logits, request))


def random_edits(rng, size):
    offset_ids = rng.integers(0, size, 6, dtype=np.int32)
    return LogitEdits(
        repeated=rng.permutation(size)[: size // 3].astype(np.int32),
        penalty=float(rng.choice([1.0, 1.25, 0.5])),
        offset_ids=offset_ids,
        offsets=rng.choice([-np.inf, -3, 2, 5], 6).astype(np.float32),
        allowed=rng.integers(-(2**31), 2**31, (size + 31) // 32, dtype=np.int32)
        if rng.random() < 0.5
        else None,
    )


def random_case(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 7, 64, 333, 5000]))
    logits = rng.normal(0, rng.choice([0.1, 2, 8]), size)
    if rng.random() < 0.4:
        logits = np.round(logits)  # many ties
    request = SampleRequest(
        row=0,
        temperature=float(rng.choice([0, 0.2, 1, 3])),
        top_k=int(rng.choice([0, 0, 1, 5, 200])),
        top_p=float(rng.choice([1, 0.937, 0.513, 0.011])),
        uniform=float(rng.random()),
        logprobs=int(rng.choice([-1, 0, 5])),
        min_p=float(rng.choice([0, 0, 0.07, 1])),
        candidates=int(rng.choice([0, 8])),
        edits=random_edits(rng, size) if rng.random() < 0.4 else None,
    )
    return logits.astype(np.float32), request


def test_agrees_with_the_reference(sample_natively, each_target):
    for seed in range(each_target.sized(1500, 60)):
        logits, request = random_case(seed)
        ours, expected = sample_natively(logits, request), sample(logits, request)
        assert ours.token == expected.token, seed
        np.testing.assert_allclose(ours.logprob, expected.logprob, atol=2e-5)
        np.testing.assert_allclose(ours.top, expected.top, atol=2e-5)
        np.testing.assert_allclose(ours.candidates, expected.candidates, atol=2e-5)


def test_a_scored_token_ignores_edits_and_temperature(sample_natively):
    logits = np.log(np.array([0.5, 0.25, 0.25], np.float32))
    forbid_all = LogitEdits(allowed=np.zeros(1, np.int32))
    sampled = sample_natively(logits, SampleRequest(0, temperature=5, token=2, logprobs=0, edits=forbid_all))
    assert (sampled.token, sampled.logprob) == (2, pytest.approx(np.log(0.25)))


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_reported(sample_natively, fault):
    logits = np.zeros(200, np.float32)
    logits[197] = fault
    assert sample_natively(logits, SampleRequest(0)).token == NOT_FINITE


def test_an_empty_mask_is_reported(sample_natively):
    request = SampleRequest(0, temperature=1, edits=LogitEdits(allowed=np.zeros(2, np.int32)))
    assert sample_natively(np.zeros(200, np.float32), request).token == NOTHING_ALLOWED


@pytest.mark.interpreted({"uniform": 1 - 2**-53}, {"uniform": 0.0, "top_p": 1.0})
@pytest.mark.parametrize("temperature", [1e-300, 1e-9, 1e9, 1e300])
@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-53])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (0, 0.9), (50, 0.9), (0, 1e-300)])
def test_extreme_settings_never_sample_a_forbidden_token(sample_natively, temperature, uniform, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, 500).astype(np.float32)
    only_5_and_70 = LogitEdits(allowed=np.array([1 << 5, 0, 1 << 6], np.int32))
    assert sample_natively(
        logits, SampleRequest(0, temperature, top_k, top_p, uniform, edits=only_5_and_70)
    ).token in (
        5,
        70,
    )
