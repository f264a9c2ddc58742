"""A reduced head computes some rows of the full one, and nothing else changes."""

import json
import logging
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.backends.reference import sample
from fleetwing.backends.step import NOTHING_ALLOWED, LogitEdits, SampleRequest, Step
from fleetwing.errors import ModelError
from fleetwing.models import load_model
from fleetwing.sources.adapters import Adapter, LoRAFactors
from fleetwing.sources.huggingface import HuggingFaceSource
from fleetwing.sources.vocab_map import VOCAB_MAP_FILE, find_vocab_map, write_vocab_map

VOCAB_MAP = tuple(range(3, 300, 4))
OFFSETS = LogitEdits(
    offset_ids=np.array([7, 8, 11], np.int32), offsets=np.array([9, 50, -np.inf], np.float32)
)
REQUESTS = [
    SampleRequest(0, logprobs=3),
    SampleRequest(1, token=8, logprobs=2, in_prompt=True),
    SampleRequest(1, token=7, logprobs=2, in_prompt=True),
    SampleRequest(2, temperature=1.5, top_p=0.9, uniform=0.7, logprobs=0, candidates=4),
    SampleRequest(2, token=7, logprobs=1),
    SampleRequest(2, token=8, logprobs=1),  # forced, and outside the map
    SampleRequest(3, logprobs=0, edits=OFFSETS),
    SampleRequest(4, logprobs=0, edits=LogitEdits(allowed=np.array([0, 0b11001], np.int32))),
    SampleRequest(4, edits=LogitEdits(allowed=np.array([1], np.int32))),
]


@pytest.mark.interpreted({"quantization": "int4", "adapted": True})
@pytest.mark.parametrize(
    ("quantization", "dtype"),
    [
        ("none", np.float32),
        ("none", np.float16),
        ("none", ml_dtypes.bfloat16),
        ("int8", np.float16),
        ("int4", np.float16),
    ],
)
@pytest.mark.parametrize("adapted", [False, True])
def test_samples_are_those_of_the_full_logits_within_the_map(tmp_path, target, quantization, dtype, adapted):
    model = load_model(save_random_llama(tmp_path, dtype=dtype, hidden_size=128))
    runner = target.open(model, quantization=quantization, vocab_map=VOCAB_MAP)
    runner.store.allocate([1])
    factors = (
        np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32) for shape in ((4, 128), (300, 4))
    )
    slots = [runner.load_adapter(Adapter({"lm_head": LoRAFactors(*factors)}, b""))] if adapted else []
    step = Step([5, 6, 7, 8, 9], [0, 5], [5], [[[0]]], REQUESTS, slots)

    logits, results = runner.logits(step), runner.step(step).result()

    for request, sampled in zip(REQUESTS, results, strict=True):
        expected = sample(logits[request.row], request, VOCAB_MAP)
        assert sampled.token == expected.token
        for field in ("logprob", "top", "candidates"):
            np.testing.assert_allclose(getattr(sampled, field), getattr(expected, field), atol=1e-5)
    assert [sampled.token for sampled in results[-2:]] == [35, NOTHING_ALLOWED]
    within = [index for index, request in enumerate(REQUESTS) if not request.in_prompt and request.token != 8]
    runner.logits(replace(step, token_ids=[9, 8, 7, 6, 5]))  # so that no logit is left over
    alone = runner.step(replace(step, samples=[REQUESTS[index] for index in within])).result()
    assert repr(alone) == repr([results[index] for index in within])


def test_the_file_is_found_and_read_back(tmp_path):
    (tmp_path / VOCAB_MAP_FILE).write_bytes(write_vocab_map([9, 2, 5]))
    for path in (tmp_path, str(tmp_path / VOCAB_MAP_FILE)):
        assert find_vocab_map(HuggingFaceSource(tmp_path), path, 300) == (2, 5, 9)
    with pytest.raises(ModelError, match="missing"):
        find_vocab_map(HuggingFaceSource(tmp_path), tmp_path / "absent.safetensors", 300)


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"vocab_map": np.array([2, 2], np.int32)}, None, "ascending"),
        ({"vocab_map": np.array([2, 300], np.int32)}, None, "outside"),
        ({"vocab_map": np.array([2.0], np.float32)}, None, "integers"),
        ({"other": np.array([2], np.int32)}, None, "no tensor named"),
        ({"vocab_map": np.array([2], np.int32)}, {"fleetwing_format_version": "2"}, "version 2"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, tensors, metadata, cause):
    save_file(tensors, tmp_path / VOCAB_MAP_FILE, metadata=metadata)
    with pytest.raises(ModelError, match=cause):
        find_vocab_map(HuggingFaceSource(tmp_path), tmp_path, 300)


@pytest.fixture
def with_map(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / VOCAB_MAP_FILE).write_bytes(write_vocab_map(range(300)))
    return folder


def ask_in_config(folder, size):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"reduced_vocab_size": size}))


def highest_token(folder, **options):
    with LLM(folder, threads=1, quantization="none", **options) as llm:
        return max(llm.generate("Hi", SamplingParams(max_tokens=8, seed=1))[0].outputs[0].token_ids)


def test_a_map_is_used_only_when_asked_for_and_is_then_logged(with_map, caplog):
    caplog.set_level(logging.INFO, "fleetwing")
    assert highest_token(with_map) >= 300
    assert "is not used" in caplog.text
    assert highest_token(with_map, vocab_map=with_map) < 300
    ask_in_config(with_map, 300)
    assert highest_token(with_map) < 300
    assert caplog.text.count(f"300 of 49152 tokens in the vocabulary map {with_map / VOCAB_MAP_FILE}") == 2


@pytest.mark.parametrize(("size", "cause"), [(299, "holds 300 ids"), ("300", "whole number"), (5, "missing")])
def test_a_config_that_asks_for_another_map_is_refused(with_map, size, cause):
    ask_in_config(with_map, size)
    if cause == "missing":
        (with_map / VOCAB_MAP_FILE).unlink()
    with pytest.raises(ModelError, match=f"reduced_vocab_size.*{cause}"):
        highest_token(with_map)


def test_a_greedy_answer_changes_only_at_a_token_outside_the_map(smol_folder, tmp_path):
    params = SamplingParams(max_tokens=12, temperature=0)
    with LLM(smol_folder) as llm:
        full = llm.generate("Once upon a", params)[0].outputs[0].token_ids
    left_out = full.index(full[-1])
    (tmp_path / "map").write_bytes(write_vocab_map(sorted({*full, *range(2000)} - {full[left_out]})))
    with LLM(smol_folder, vocab_map=tmp_path / "map") as llm:
        reduced = llm.generate("Once upon a", params)[0].outputs[0].token_ids
    assert reduced[:left_out] == full[:left_out] != []
    assert reduced[left_out] != full[left_out]
