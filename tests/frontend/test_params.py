import math

import numpy as np
import pytest

from fleetwing import RequestError, Retention, RetentionRange, SamplingParams

BAD = {
    "max_tokens": [0, -1, 1.0, True, "5"],
    "temperature": [-0.1, math.nan, math.inf, 10**400, True, "1"],
    "top_k": [-2, 0.5, False],
    "top_p": [-0.1, 1.01, math.nan],
    "seed": [2**64, -(2**63) - 1, 1.5, True],
    "stop": ["", [""], [1], b"x", {"x"}, ["x"] * 65, "x" * 1025, "\ud800"],
    "ignore_eos": [1, None, "false"],
    "logprobs": [-1, 51, True],
    "prompt_logprobs": [-1, 21, True],
    "min_tokens": [-1, None, 1.5],
    "min_p": [-0.1, 1.1],
    "logit_bias": [[1], {"1": 1}, {-1: 1}, {1: 101}, {1: math.nan}, {1: True}, dict.fromkeys(range(5000), 1)],
    "presence_penalty": [2.1, None],
    "frequency_penalty": [-2.1, math.nan],
    "repetition_penalty": [0, math.inf],
    "stop_token_ids": [1, [-1], [True], ["1"], range(300)],
    "n": [0, 129, None],
    "best_of": [0, 129],
    "beam_width": [0, 33],
    "length_penalty": [11, None],
    "thinking_budget": [-1],
    "json_schema": [
        "{",
        "[]",
        7,
        int,
        {"const": math.nan},
        {"const": {1}},
        "[" * 10**5,
        {"title": "x" * 2**18},
    ],
    "regex": ["", 1, "x" * 2**19],
    "choice": ["yes", [], [""], [1], ["\ud800"]],
    "grammar": ["", b"x"],
    "adapter": ["", 1],
    "priority": [1001, None, 0.5],
    "retention": [50, {}],
    "cache_salt": ["", 7, "\ud800"],
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_names_its_field(field):
    for value in BAD[field]:
        with pytest.raises(RequestError, match=f"^{field} "):
            SamplingParams(**{field: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"n": 3, "beam_width": 2}, "n must be at most beam_width"),
        ({"beam_width": 2, "temperature": 0.5}, "sampling"),
        ({"beam_width": 2, "top_p": 0.5}, "sampling"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
    ],
)
def test_fields_that_contradict_each_other_are_refused(fields, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**fields)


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
