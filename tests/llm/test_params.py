import math

import numpy as np
import pytest

from fleetwing import RequestError, Retention, RetentionRange, SamplingParams

BAD = {
    "max_tokens": [0, -1, 1.0, True, "5"],
    "temperature": [-0.1, math.nan, math.inf, 10**400, True, "1"],
    "top_k": [-2, 0.5, False],
    "top_p": [0, 1.01, math.nan],
    "seed": [2**64, -(2**63) - 1, 1.5, True],
    "stop": ["", [""], [1], b"x", {"x"}, ["x"] * 65, "x" * 1025, "\ud800"],
    "ignore_eos": [1, None, "false"],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [-1, 21, True],
    "retention": [50, {}],
    "cache_salt": ["", 7, "\ud800"],
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_names_its_field(field):
    for value in BAD[field]:
        with pytest.raises(RequestError, match=f"^{field} "):
            SamplingParams(**{field: value})


def test_values_become_plain_and_cannot_change_afterwards():
    stops = ["a"]
    params = SamplingParams(max_tokens=np.int64(3), temperature=np.float32(0.5), stop=stops)
    stops.append("")
    assert (type(params.max_tokens), type(params.temperature)) == (int, float)
    assert {params} == {SamplingParams(max_tokens=3, temperature=0.5, stop=("a",))}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RetentionRange(-1, None, 50), "start"),
        (lambda: RetentionRange(4, 4, 50), "end"),
        (lambda: RetentionRange(0, 4, 101), "priority"),
        (lambda: RetentionRange(0, 4, None), "priority"),
        (lambda: RetentionRange(0, 4, 50, seconds=0), "seconds"),
        (lambda: Retention(ranges=[(0, 4, 50)]), "ranges"),
        (lambda: Retention(ranges=[RetentionRange(8, 9, 1), RetentionRange(0, None, 1)]), "overlap"),
        (lambda: Retention(decode_priority=-1), "decode_priority"),
        (lambda: Retention(decode_seconds=1), "decode_priority"),
    ],
)
def test_bad_retention_is_named(make, message):
    with pytest.raises(RequestError, match=message):
        make()
