"""`fleetwing bench --device cuda`: what is counted and which steps are timed, not how long they take."""

import json

import pytest
from cuda.test_llm import on_gpu, params

from fleetwing.cli.bench import bench
from fleetwing.measure.speed import Probe


def test_every_workload_is_timed_against_the_gpus_ceilings(gpu, small_folder, tmp_path, monkeypatch, capsys):
    if gpu.is_interpreted:
        monkeypatch.setattr("fleetwing.measure.speed.STREAM_CONTEXT", 32)
        monkeypatch.setattr("fleetwing.measure.speed._DECODE_STEPS", 1)
    sizes = {"prompt_tokens": 4, "context_tokens": 40, "batch_sizes": ["2"]}
    assert (
        bench(str(small_folder), seconds=0, json_path=str(tmp_path / "out.json"), device="cuda", **sizes) == 0
    )
    figures, report = json.loads((tmp_path / "out.json").read_bytes()), capsys.readouterr().out
    assert figures["settings"]["device"] == "cuda" and figures["multiply_adds_per_second"].keys() == {"f16"}
    assert [each["streams"] for each in figures["workloads"]] == [1, 1, 1, 2]
    for each in figures["workloads"]:
        share = each["tokens_per_second"] / each["ceiling_tokens_per_second"]
        assert each["share_of_ceiling"] == pytest.approx(share) and each["ops"] == []
    assert "Decode 2 x" in report and "share of ceiling" not in report


def test_timed_steps_overlap_and_decode_from_real_contexts(gpu, small_folder):
    prompt = list(range(32))
    with on_gpu(small_folder, prefix_caching=False) as llm:
        probe = Probe(llm._runtime.engine)
        with probe.keeping_blocks():
            llm.generate(prompt, params(max_tokens=1))
        with probe.timing_decode(streams=1, steps=2) as timed:
            first, *decoded = (
                llm.generate(prompt, params(max_tokens=5, logprobs=None))[0].outputs[0].token_ids
            )
        assert decoded[:2] == llm.generate([*prompt, first], params(max_tokens=2))[0].outputs[0].token_ids
    assert [each.step.token_ids for each in timed] == [[first], [-1]]
    assert all(each.kernel_seconds > 0 for each in timed)
