"""A checkpoint's own MTP head: its arithmetic, its memory, and when `auto` uses it."""

import re
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from cluster.local_cloud import LocalTransport
from models import qwen_hybrids
from models.checkpoints import SMALL, edit_config
from safetensors.torch import load_file
from speculation.hybrids import ALPHABET, MTPOracle, edit_weights
from speculation.test_eagle import candidates  # noqa: F401
from speculation.test_hybrids import GREEDY, SAMPLED, TREE, hybrid, plain, prompt_for  # noqa: F401
from speculation.test_same_output import answers
from support.chat_models import save_chat_model
from support.random_vision_models import random_image
from vision.oracles import QWEN_3_5, build

from fleetwing import LLM, ConfigError, ModelError
from fleetwing.backends.cpu.runner import CPURunner
from fleetwing.backends.step import BODY
from fleetwing.engine.engine import Engine
from fleetwing.sources.vocab_map import write_vocab_map

# ruff: noqa: F811


def head_of(llm):
    """The head's runner, if the engine has one."""
    return next(iter(llm._runtime.engine._loop._runners[1:]), None)


@pytest.fixture
def copied(tmp_path, hybrid):
    return shutil.copytree(hybrid, tmp_path / "model")


@pytest.mark.parametrize(
    "variant", ["Qwen3.5", "Qwen3.5, experts", "Qwen3-Next", "Nemotron-H, latent experts"]
)
def test_logits_match_pytorch_at_every_level(tmp_path, candidates, variant):
    oracle = MTPOracle(tmp_path, variant)
    with LLM(tmp_path, speculation="mtp", quantization="none", draft_top_k=2, draft_steps=3) as llm:
        llm.generate([prompt_for(0, 50)], replace(GREEDY, max_tokens=6))
    assert {len(path) for _, path, _ in candidates} == {0, 1, 2}
    for known, path, found in candidates:
        expected = oracle.logprobs(known, path).tolist()
        assert found == [(token, pytest.approx(expected[token], abs=0.02)) for token, _ in found]
        assert found[0][1] == pytest.approx(max(expected), abs=0.02)


def test_it_shares_the_embedding_and_the_head_and_changes_no_packed_weight(tmp_path, hybrid, monkeypatch):
    files = {}
    for speculation in "off", "auto":
        monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / speculation))
        with LLM(hybrid, speculation=speculation, threads=1) as llm:
            head = head_of(llm)
        files[speculation] = {path.read_bytes() for path in (tmp_path / speculation).rglob("*.packed")}
    assert all(name.startswith("mtp.") for names in head.layout.matrices for name in names)
    assert len(files["auto"]) == 2
    assert files["off"] < files["auto"]


def test_a_prefix_hit_from_disk_changes_no_draft(tmp_path, hybrid, candidates):
    runs = []
    for _ in range(2):
        candidates.clear()
        with LLM(hybrid, speculation="mtp", kv_cache_dir=tmp_path, **TREE) as llm:
            [result] = llm.generate([prompt_for(0, 75)], SAMPLED)
        runs.append(candidates.copy())
    assert result.num_cached_tokens == 74
    assert runs[0] == runs[1] != []


def test_a_large_vocabulary_is_cut_short_unless_the_text_needs_the_rest(
    hybrid, plain, candidates, monkeypatch
):
    monkeypatch.setattr("fleetwing.models.mtp.SHORTLIST", 64)
    with LLM(hybrid, speculation="mtp", **TREE | {"draft_top_k": 16}) as llm:
        for prompt, is_cut in (prompt_for(0), True), ([*range(100, 150)], False):
            candidates.clear()
            params = replace(SAMPLED, max_tokens=12)
            assert answers(llm.generate([prompt], params)) == answers(plain.generate([prompt], params))
            assert (max(token for *_, found in candidates for token, _ in found) < 64) == is_cut


def test_it_follows_a_vocabulary_map(tmp_path, hybrid, candidates, monkeypatch):
    monkeypatch.setattr("fleetwing.models.mtp.SHORTLIST", 64)
    (tmp_path / "map").write_bytes(write_vocab_map(ids := [*ALPHABET[:3], 200]))
    with LLM(hybrid, speculation="mtp", vocab_map=tmp_path / "map", **TREE) as llm:
        llm.generate([[*range(100, 150)]], replace(SAMPLED, max_tokens=6))
    assert {token for *_, found in candidates for token, _ in found} == set(ids)


def test_at_the_edge_of_a_split_it_drafts_the_same_but_only_if_asked(hybrid, candidates, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.split.runner.open_transport", lambda *_: LocalTransport())
    monkeypatch.setattr("fleetwing.engine.verifier._REST_STEPS", 0)
    runs = []
    for split in {}, {"edge_first_layers": 1}:
        candidates.clear()
        with LLM(hybrid, speculation="mtp", quantization="none", **TREE, **split) as llm:
            runs.append((answers(llm.generate([prompt_for(0)], SAMPLED)), candidates.copy()))
    assert runs[0] == runs[1]
    with LLM(hybrid, quantization="none", threads=1, **split) as llm:
        assert head_of(llm) is None


def test_on_a_gpu(gpu, tmp_path, candidates):
    oracle = MTPOracle(tmp_path, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    tree, params = {"draft_top_k": 1, "draft_steps": 2}, replace(GREEDY, max_tokens=4)
    with LLM(tmp_path, device="cuda", speculation="mtp", max_model_len=32, **tree) as llm:
        ours, bases = (each.resources.weights.matrices for each in (head_of(llm), llm._runtime.engine.runner))
        assert sum(matrix is bases.get(names) for names, matrix in ours.items()) == 2
        drafted, alone = llm.generate([[40, 41]] * 2, [params, replace(params, speculate=False)])
    assert answers([drafted]) == answers([alone])
    assert {len(path) for _, path, _ in candidates} == {0, 1}
    for known, path, [(token, logprob)] in candidates:
        assert logprob == pytest.approx(oracle.logprobs(known, path)[token].item(), abs=0.02)


def test_with_images(tmp_path, hybrid, candidates):
    sizes = {key: value for key, value in SMALL.items() if key != "vocab_size"} | qwen_hybrids.DENSE
    build(QWEN_3_5.but(text=sizes), tmp_path)
    head = {name: v for name, v in load_file(hybrid / "model.safetensors").items() if name.startswith("mtp.")}
    edit_weights(tmp_path, lambda tensors: tensors.update(head))
    chat = [{"role": "user", "content": [{"type": "image", "image": random_image(64, 48)}]}]
    found = []
    for options in {"speculation": "off"}, TREE:
        with LLM(tmp_path, quantization="none", **options) as llm:
            found.append(answers(llm.chat([chat], replace(SAMPLED, max_tokens=8))))
    assert found[0] == found[1]
    assert candidates


def test_a_model_without_a_head(tmp_path, copied):
    edit_config(copied, mtp_num_hidden_layers=1)
    edit_weights(copied, lambda tensors: [tensors.pop(name) for name in [*tensors] if "mtp." in name])
    with LLM(copied) as llm:
        assert head_of(llm) is None
    for model, options, message in [
        (copied, {}, "have no MTP head"),
        (save_chat_model(tmp_path / "llama"), {}, "family has no MTP head"),
        (copied, {"draft_model": copied}, "uses no draft_model"),
    ]:
        with pytest.raises(ConfigError, match=message):
            LLM(model, speculation="mtp", **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("mtp.norm.weight"), "mtp.norm.weight is missing"),
        (lambda tensors: tensors.update({"mtp.gain": torch.ones(3)}), "hold tensor mtp.gain"),
        (lambda tensors: tensors["mtp.fc.weight"].fill_(torch.nan), "mtp.fc.weight holds NaN"),
    ],
)
def test_auto_goes_without_a_head_that_cannot_run(copied, plain, caplog, change, message):
    edit_weights(copied, change)
    with pytest.raises(ModelError, match=message):
        LLM(copied, speculation="mtp")
    with LLM(copied) as llm:
        assert answers(llm.generate("12", SAMPLED)) == answers(plain.generate("12", SAMPLED))
        assert head_of(llm) is None
    assert re.search(f"Going without the model's MTP head.*{message}", caplog.text)


def test_auto_goes_without_a_head_that_would_take_from_a_short_context(hybrid):
    def start(**options):
        with LLM(hybrid, threads=1, **options) as llm:
            return llm._runtime.engine.max_model_len, bool(head_of(llm))

    length, _ = start(speculation="off", memory="170MiB")
    assert length < 8192
    assert start(memory="170MiB") == start(memory="170MiB", max_model_len=length) == (length, False)
    assert start(memory="200MiB") == (8192, True)
    with pytest.raises(ConfigError, match="draft"):
        start(speculation="mtp", memory="170MiB", max_model_len=length)


def count_up(tensors):
    """Makes a model that writes the id after the last, so that lookup has nothing to go by."""
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor *= 0.01
        elif name in ("model.norm.weight", "mtp.norm.weight", "mtp.pre_fc_norm_embedding.weight"):
            tensor.zero_()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)


@pytest.mark.parametrize("is_good", [True, False])
def test_auto_keeps_a_head_only_if_it_pays(copied, monkeypatch, is_good):
    """The clock is simulated: a step of the head takes a fifth of the model's, whose first rows are cheap."""
    edit_weights(copied, count_up)
    if is_good:
        edit_weights(copied, lambda tensors: tensors.update({"mtp.fc.weight": torch.eye(64, 128)}))
    spent, run = Counter(), CPURunner.run

    def timed(self, parts):
        rows, is_base = len(parts[BODY].token_ids), bool(self.payload)
        spent[is_base] += (0.01 if is_base else 0.002) * max(1, rows / 6)
        return run(self, parts)

    monkeypatch.setattr(CPURunner, "run", timed)
    monkeypatch.setattr("fleetwing.loader.Engine", partial(Engine, clock=spent.total))
    for module in "speculator", "drafters.model":
        monkeypatch.setattr(f"fleetwing.speculation.{module}.time", SimpleNamespace(perf_counter=spent.total))
    with LLM(copied, threads=1, quantization="none") as llm:
        for salt in "ab":  # The first answer is the head's trial.
            before = spent.total()
            [result] = llm.generate([[10]], replace(GREEDY, max_tokens=300, cache_salt=salt))
    assert result.outputs[0].token_ids == [*range(11, 311)]
    speedup = 300 * 0.01 / (spent.total() - before)
    assert speedup > 2 if is_good else 0.98 < speedup < 1
