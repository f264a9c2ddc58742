"""The edge/cloud split with a GPU on one side or both. The cloud is in this process."""

import sys
from unittest import mock

import numpy as np
import pytest
from cluster.local_cloud import LocalTransport
from cluster.test_edge_cloud import save_adapter
from cuda.conftest import SMALL
from cuda.test_llm import answers, params
from models import mamba_hybrids
from speculation.drafts import save_random_head
from support import random_vision_models as vision
from support.random_embedders import save_embedder
from support.random_models import save_random_llama

from fleetwing import LLM, ConfigError
from fleetwing.backends.cuda.matrix import CUDAMatrix
from fleetwing.backends.split import runner as split_runner
from fleetwing.cluster import placement

COMMON = {"speculation": "off", "max_model_len": 64}
ON_GPUS = {"edge_first_layers": 1, "cloud_device": "cuda"}
PROMPTS = [[5, 6, 7], [9]]


@pytest.fixture(autouse=True)
def transports(monkeypatch):
    made = []
    monkeypatch.setattr(split_runner, "open_transport", lambda *_: made.append(LocalTransport()) or made[-1])
    return made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_random_llama(tmp_path_factory.mktemp("three"), num_hidden_layers=3, **SMALL)
    vision.save_tokenizer(folder, "smolvlm")
    return folder


def whole_and_split(folder, ask, **options):
    results = []
    for split in ({}, ON_GPUS):
        with LLM(folder, device="cuda", **COMMON | options | split) as llm:
            results.append(answers(ask(llm)))
    return results


@pytest.mark.interpreted({"formats": "int4"})
@pytest.mark.parametrize("formats", ["auto", "int8", "int4"])
def test_two_gpus_give_what_one_does(gpu, folder, tmp_path, formats):
    requests = [params(max_tokens=2, temperature=1.0, seed=1, n=2), params(max_tokens=1, adapter="tuned")]
    options = {"adapters": save_adapter(folder, tmp_path / "tuned"), "quantization": formats}
    whole, split = whole_and_split(
        folder, lambda llm: llm.generate(PROMPTS, requests), **options, kv_dtype=formats
    )
    assert split == whole


@pytest.mark.interpreted()  # Each would take the interpreter many seconds.
@pytest.mark.parametrize("kind", ["t5", "image", "eagle"])
def test_encoders_and_heads_stay_on_the_edges_gpu(gpu, folder, tmp_path, monkeypatch, kind):
    options, ask = {}, lambda llm: llm.generate(PROMPTS[:1], params(max_tokens=gpu.sized(8, 1)))
    if kind == "t5":
        from models.checkpoints import save_t5

        save_t5(folder := tmp_path, num_layers=1, num_decoder_layers=3, num_heads=1)
        vision.save_tokenizer(folder, "smolvlm")
    elif kind == "image":
        monkeypatch.setitem(vision._TEXT, "num_hidden_layers", 3)
        folder = vision.save_random_qwen_vl(tmp_path)
        chat = [{"role": "user", "content": [{"type": "image", "image": vision.random_image(16, 16)}]}]
        options, ask = {"max_model_len": 256}, lambda llm: llm.chat([chat], params(max_tokens=2))
    else:
        head = save_random_head(tmp_path, folder, list(range(40)))
        options = {"speculation": kind, "draft_model": head, "draft_top_k": 2, "draft_steps": 2}
        options, ask = options | {"draft_tree_size": 4}, lambda llm: llm.generate([[9]], params())
    whole, split = whole_and_split(folder, ask, **options)
    assert split == whole


@pytest.mark.parametrize(("edge", "cloud"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_gpu_and_a_cpu_agree_within_the_tolerance(gpu, folder, transports, caplog, edge, cloud):
    options, request = COMMON | {"quantization": "none"}, params(max_tokens=2)
    with LLM(folder, device="cpu", **options) as llm:
        [(tokens, logprobs)] = answers(llm.generate(PROMPTS[:1], request))
    with LLM(folder, device=edge, cloud_device=cloud, edge_last_layers=1, **options) as llm:
        transports[0].restart()  # The new cloud must be taken for the same.
        [ours], runner = answers(llm.generate(PROMPTS[:1], request)), llm._runtime.engine.runner
        assert (runner.settings["device"], runner.settings["cloud_device"]) == (edge, cloud)
        assert (runner.device.memory is None) == (edge == "cpu")
    assert ours[0] == tokens and "not bit for bit" in caplog.text
    np.testing.assert_allclose(ours[1], logprobs, atol=0.02)


@pytest.mark.parametrize(("edge", "cloud"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_gpu_runs_the_text_that_calibrates_a_cpu(
    gpu, folder, tmp_path, monkeypatch, transports, edge, cloud
):
    if gpu.is_interpreted:  # Two steps, not 128.
        monkeypatch.setattr("fleetwing.backends.cpu.loading.BLOCK_TOKENS", 1)
        monkeypatch.setattr("fleetwing.backends.cpu.loading._ROUNDS", 1)
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path))
    request = params(max_tokens=1, prompt_logprobs=0)
    with LLM(folder, device="cpu", quantization="none", **COMMON) as llm:
        expected = llm.generate(PROMPTS[0], request)[0].prompt_logprobs[1:]
    split = {"device": edge, "cloud_device": cloud, "edge_last_layers": 1}
    loaded, load = [], CUDAMatrix.load
    monkeypatch.setattr(CUDAMatrix, "load", lambda self: loaded.append(self._names) or load(self))
    with LLM(folder, **split, **COMMON) as llm:
        settings = llm._runtime.engine.runner.settings
        ours = llm.generate(PROMPTS[0], request)[0].prompt_logprobs[1:]
    formats = {edge: settings["quantization"], cloud: settings["cloud_quantization"]}
    assert formats == {"cpu": "int8", "cuda": "none"}
    assert loaded and len(loaded) == len(set(loaded))
    np.testing.assert_allclose(ours, expected, atol=0.25)
    LLM(folder, **split, **COMMON).close()
    assert [any(b'"measure"' in message for message in transport.sent) for transport in transports] == [
        True,
        False,
    ]


def test_a_gpu_calibrates_and_runs_parts_with_only_a_state_or_no_cache(gpu, tmp_path, monkeypatch):
    if gpu.is_interpreted:
        monkeypatch.setattr("fleetwing.backends.cpu.loading.BLOCK_TOKENS", 1)
        monkeypatch.setattr("fleetwing.backends.cpu.loading._ROUNDS", 1)
    layers = {"num_hidden_layers": 3, "hybrid_override_pattern": "M*-"}
    mamba_hybrids.save(tmp_path, "Nemotron-H", vocab_size=vision.VOCAB_SIZE, **layers)
    vision.save_tokenizer(tmp_path, "smolvlm")
    request, scores = params(max_tokens=1, prompt_logprobs=0), []
    for options in ({"device": "cpu", "quantization": "none"}, {"device": "cuda", "edge_last_layers": 1}):
        with LLM(tmp_path, kv_cache_states=2, **options, **COMMON) as llm:
            scores.append(llm.generate(PROMPTS[0], request)[0].prompt_logprobs[1:])
    np.testing.assert_allclose(*scores, atol=0.25)


@pytest.mark.parametrize(("edge", "cloud"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_gpu_calibrates_and_runs_part_of_an_embedder(gpu, tmp_path, monkeypatch, transports, edge, cloud):
    if gpu.is_interpreted:  # One step, not 16.
        monkeypatch.setattr("fleetwing.backends.cpu.loading.CALIBRATION_SEQUENCES", 1)
        monkeypatch.setattr("fleetwing.backends.cpu.loading._ROUNDS", 1)
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    folder, vectors = save_embedder(tmp_path / "model", num_hidden_layers=3, intermediate_size=32), []
    split = {"device": edge, "cloud_device": cloud, "edge_last_layers": 1}
    for options in ({"device": "cpu", "quantization": "none"}, split):
        with LLM(folder, **options) as llm:
            vectors.append(llm.embed(["Hi", "A text of more than a few tokens"]))
    assert any(b'"measure"' in message for message in transports[0].sent)
    assert (vectors[0] * vectors[1]).sum(axis=1).min() > 0.999


def test_unasked_both_sides_stay_on_the_cpu(gpu, folder):
    with LLM(folder, edge_first_layers=1, quantization="none", threads=1) as llm:
        settings = llm._runtime.engine.runner.settings
    assert (settings["device"], settings["cloud_device"]) == ("cpu", "cpu")


def test_each_cloud_asks_ray_for_a_whole_gpu(monkeypatch):
    ray = mock.Mock()
    ray.get_runtime_context().get_node_id.return_value = "edge"
    monkeypatch.setitem(sys.modules, "ray", ray)
    nodes = {"edge": {"CPU": 4.0, "GPU": 1.0}, "large": {"CPU": 64.0}}
    monkeypatch.setattr(placement, "_free_resources", lambda: dict(nodes))
    with pytest.raises(ConfigError, match="no free GPU for the cloud"):
        placement.place_cloud("head", None, True)
    nodes["gpu"] = {"CPU": 8.0, "GPU": 1.0}
    asked = placement.place_cloud("head", None, True)
    assert (asked["num_cpus"], asked["num_gpus"]) == (1, 1)
    assert "num_gpus" not in placement.place_cloud("head", None)
    assert placement.share_of_cluster(2, ON_GPUS).gpus == 0
    assert placement.share_of_cluster(1, ON_GPUS | {"device": "cuda"}).gpus == 1
    with pytest.raises(ConfigError, match="need 4 free GPUs, and Ray has 2"):
        placement.share_of_cluster(2, ON_GPUS | {"device": "cuda"})
