"""A model cut in three gives what the whole one does, bit for bit. The cloud is in this process."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from cluster.local_cloud import LocalTransport
from speculation.drafts import alphabet_ids, save_narrow_llama, save_random_head
from support import random_vision_models as vision
from support.quantized_models import gptq, save_quantized
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.backends.split import connection as messages
from fleetwing.backends.split import runner as split_runner
from fleetwing.backends.step import BODY
from fleetwing.errors import ConfigError
from fleetwing.sources.huggingface import HuggingFaceSource

SAMPLED = SamplingParams(max_tokens=24, temperature=2.0, top_k=8, seed=5, logprobs=2, ignore_eos=True)
KINDS = [
    replace(SAMPLED, temperature=0, prompt_logprobs=1),
    replace(SAMPLED, n=3),
    replace(SAMPLED, adapter="tuned"),
    replace(SAMPLED, frequency_penalty=0.1, repetition_penalty=1.2),
    replace(SAMPLED, temperature=0, beam_width=3, max_tokens=8),
]
PROMPTS = [[(7 * seed + 3 * at) % 200 + 10 for at in range(30 * seed + 5)] for seed in range(len(KINDS))]
TREE = {"draft_top_k": 4, "draft_steps": 3, "draft_tree_size": 12}


@pytest.fixture(autouse=True)
def transports(monkeypatch):
    made = []
    monkeypatch.setattr(split_runner, "open_transport", lambda *_: made.append(LocalTransport()) or made[-1])
    yield made
    assert all(transport.is_closed for transport in made)


def save_adapter(model, folder):
    """For every projection of every layer, and without PyTorch."""
    rng, tensors = np.random.default_rng(0), {}
    for name, info in HuggingFaceSource(model).checkpoint().tensors.items():
        if name.endswith(("_proj.weight", ".q.weight", ".k.weight", ".v.weight")) and "visual" not in name:
            layer, (rows, columns) = f"base_model.model.{name.removesuffix('.weight')}", info.shape
            for factor, shape in (("A", (4, columns)), ("B", (rows, 4))):
                tensors[f"{layer}.lora_{factor}.weight"] = rng.normal(0, 0.05, shape).astype(np.float32)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return {"tuned": folder}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Six layers, a tied head, and a width that is no multiple of a group."""
    shape = {"num_hidden_layers": 6, "hidden_size": 96, "vocab_size": 320}
    vision.save_tokenizer(folder := save_random_llama(tmp_path_factory.mktemp("six"), **shape), "smolvlm")
    return folder


@pytest.fixture(scope="module")
def common(folder, tmp_path_factory):
    return {"threads": 1, "adapters": save_adapter(folder, tmp_path_factory.mktemp("adapter") / "tuned")}


def answers(results):
    assert [result.error for result in results] == [None] * len(results)
    return [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.fixture(scope="module")
def whole(folder, common):
    with LLM(folder, **common) as llm:
        return answers(llm.generate(PROMPTS, KINDS))


def steps_in(transport):
    return [
        call[1].get(BODY)
        for message in transport.sent
        for call in messages.unpack(message)
        if call[0] == "step"
    ]


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ((1, None), {}),
        ((2, 3), {"quantization": "int4", "kv_dtype": "int4"}),
        ((None, 2), {"quantization": "none"}),
        ((1, 1), {"attention_window": [0, 40, 40, 64, 40, 64], "sink_tokens": 4}),
    ],
)
def test_every_kind_of_request_in_every_format(folder, common, transports, layers, options):
    with LLM(folder, **common, **options) as llm:
        expected = answers(llm.generate(PROMPTS, KINDS))
    split = dict(zip(("edge_first_layers", "edge_last_layers"), layers, strict=True))
    with LLM(folder, **common, **options, **split, kv_cache_tokens=256, max_step_tokens=48) as llm:
        assert answers(llm.generate(PROMPTS, KINDS)) == expected
        assert llm.cache_stats().preemptions
        assert llm.cache_stats().held_blocks == 0
    assert transports[0].most_in_flight == 2


def test_a_quantized_checkpoint(tmp_path):
    plain = save_random_llama(tmp_path / "plain", num_hidden_layers=3)
    vision.save_tokenizer(plain, "smolvlm")
    save_quantized(plain, tmp_path / "gptq", gptq(64))
    with (
        LLM(tmp_path / "gptq", threads=1) as one,
        LLM(tmp_path / "gptq", threads=1, edge_last_layers=1) as two,
    ):
        assert answers(two.generate(PROMPTS, SAMPLED)) == answers(one.generate(PROMPTS, SAMPLED))


def test_the_tiers_hold_the_layers_of_both_sides(folder, common, whole, tmp_path):
    options = {"kv_cache_tokens": 192, "kv_host_memory": "4MiB", "kv_cache_dir": tmp_path}
    for hits in ("secondary_hits", "disk_hits"):
        with LLM(folder, **common, **options, edge_first_layers=1) as llm:
            for _ in range(2):
                assert answers(llm.generate(PROMPTS, KINDS)) == whole
            assert getattr(llm.cache_stats(), hits)


def test_an_adapter_takes_the_slot_of_another(folder, common, whole):
    with LLM(folder, threads=1, edge_first_layers=1) as llm:
        llm.load_adapter("other", common["adapters"]["tuned"])
        llm.unload_adapter("other")
        assert answers(llm.generate(PROMPTS[:2], KINDS[:2])) == whole[:2]
        llm.load_adapter("tuned", common["adapters"]["tuned"])
        assert answers(llm.generate(PROMPTS, KINDS)) == whole


def test_trees_cut_round_trips_and_a_head_reads_taps_from_both_sides(tmp_path, smol_folder, transports):
    base = save_narrow_llama(tmp_path / "base", smol_folder, num_hidden_layers=6)
    head = save_random_head(tmp_path / "head", base, alphabet_ids(base))
    options = {"threads": 1, "draft_model": head, "speculation": "eagle", "quantization": "none", **TREE}
    results = []
    for split in ({}, {"edge_first_layers": 1}, {"edge_first_layers": 2, "edge_last_layers": 3}):
        with LLM(base, **options, **split) as llm:
            results += llm.generate("3141592653", replace(SAMPLED, max_tokens=48))
    assert answers(results[1:]) == answers(results[:1]) * 2
    assert len({result.metrics.tokens_per_step for result in results}) == 1
    assert len(steps_in(transports[0])) < 40


def test_an_image_whose_tokens_see_each_other_in_the_cloud_too(tmp_path, transports):
    folder = vision.save_random_gemma3(tmp_path, layers=4)
    parts = [{"type": "image", "image": vision.random_image(56, 40, seed)} for seed in range(2)]
    chats = [[{"role": "user", "content": parts[:count]}] for count in (1, 2)]
    with (
        LLM(folder, threads=1) as one,
        LLM(folder, threads=1, edge_first_layers=1, max_step_tokens=20) as two,
    ):
        assert answers(two.chat(chats, SAMPLED)) == answers(one.chat(chats, SAMPLED))
    assert max(max(step.lookahead, default=0) for step in steps_in(transports[0]) if step) == 63


def test_the_edge_alone_decides_on_an_optional_tower(tmp_path, transports):
    folder, chat = vision.save_random_gemma3(tmp_path, layers=4), [[{"role": "user", "content": "Hello"}]]
    with LLM(folder, threads=1) as one:
        expected = answers(one.chat(chat, SAMPLED))
    vision.write_json(folder / "preprocessor_config.json", {"size": {"height": 9}})
    with LLM(folder, threads=1, edge_first_layers=1) as two:
        assert not two._runtime.renderer.takes_images
        assert answers(two.chat(chat, SAMPLED)) == expected


def test_images_with_features_that_are_added_in_the_cloud(tmp_path, monkeypatch, transports):
    monkeypatch.setitem(vision._TEXT, "num_hidden_layers", 4)
    folder = vision.save_random_qwen_vl(tmp_path, version="3")
    # Two more layers need head norms, and a second addition falls after the cloud's first layer.
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for old, new in (
        ("layers.0.self", "layers.2.self"),
        ("layers.1.self", "layers.3.self"),
        ("list.0", "list.1"),
    ):
        tensors = {
            name.replace(old, new): values for name, values in tensors.items() if old in name
        } | tensors
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = [0, 1]
    vision.write_json(folder / "config.json", config)
    parts = [{"type": "image", "image": vision.random_image(56, 40)}, {"type": "text", "text": "What is it?"}]
    chat = [[{"role": "user", "content": parts}]]
    with (
        LLM(folder, threads=1) as one,
        LLM(folder, threads=1, edge_first_layers=1, max_step_tokens=20) as two,
    ):
        assert answers(two.chat(chat, SAMPLED)) == answers(one.chat(chat, SAMPLED))
    assert {step.overlay.values.shape[1] for step in steps_in(transports[0]) if step.overlay} == {64}


@pytest.mark.parametrize("windows", [{}, {"attention_window": [5, 0, 7], "sink_tokens": 2}], ids=str)
def test_an_encoder_decoder_model(tmp_path, windows):
    from models.checkpoints import save_t5

    save_t5(folder := tmp_path / "t5", num_decoder_layers=4)
    vision.save_tokenizer(folder, "smolvlm")
    common, kinds = (
        {"threads": 1, "adapters": save_adapter(folder, tmp_path / "tuned"), **windows},
        [SAMPLED, *KINDS[1:]],
    )
    with LLM(folder, **common) as one, LLM(folder, **common, edge_last_layers=1, max_step_tokens=40) as two:
        assert answers(two.generate(PROMPTS, kinds)) == answers(one.generate(PROMPTS, kinds))


def test_no_token_id_crosses_while_calibrating_or_answering(
    folder, common, transports, tmp_path, monkeypatch
):
    """Two prompts of one length cause the very same messages, but for the hidden states."""
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path))
    params, outputs = replace(SAMPLED, logit_bias={11: 1.0}, prompt_logprobs=0, adapter="tuned"), []
    for prompt in (PROMPTS[2], [token + 1 for token in PROMPTS[2]]):
        with LLM(folder, **common, edge_first_layers=1, speculation="off") as llm:
            outputs += llm.generate([prompt], params)[0].outputs
    assert outputs[0].token_ids != outputs[1].token_ids
    cold, warm = ([safetensors.numpy.load(message) for message in transport.sent] for transport in transports)
    texts = [[arrays.pop("json").tobytes() for arrays in each] for each in (cold, warm)]
    assert {array.dtype for arrays in cold + warm for array in arrays.values()} == {np.dtype(np.float32)}
    assert texts[0][-params.max_tokens - 1 :] == texts[1][1:]
    # A new field of a step crosses unless it is private, so docs/cluster.md must be checked against it.
    *_, (_, parts) = json.loads(texts[1][-1])[1]
    sizes = {"query_offsets", "context_lengths", "block_tables", "source_lengths", "segments"}
    shapes = {"trees", "shifts", "lookahead", "snapshots"}
    assert parts[BODY]["$step"].keys() == sizes | shapes | {"adapters", "features", "overlay"}
    # The calibration text's two rounds write different tokens, and a later start needs none.
    measured = [text for text in texts[0] if b'"measure"' in text]
    assert len(measured) == 128
    assert measured[:64] == measured[64:]
    assert not any(b'"measure"' in text for text in texts[1])


def test_each_side_packs_and_caches_only_its_own_layers(folder, transports):
    with LLM(folder, threads=1) as one, LLM(folder, threads=1, edge_first_layers=2) as two:
        whole, edge = one._runtime.engine.runner, two._runtime.engine.runner
        cloud = transports[0].cloud._runner.layout
        assert edge.weight_bytes + cloud.size == whole.weight_bytes
        assert {name.split(".")[2] for names in cloud.matrices for name in names} == {"2", "3", "4"}
        [group] = edge.store.groups
        assert 2 * group.remote_bytes == group.block_bytes == whole.store.groups[0].block_bytes


@pytest.mark.parametrize("failure", [None, ConnectionError("The actor died"), TimeoutError()])
def test_requests_outlive_the_cloud(folder, common, whole, transports, tmp_path, monkeypatch, failure):
    with LLM(folder, **common, edge_first_layers=1, max_step_tokens=48, kv_cache_dir=tmp_path / "kv") as llm:
        [transport], pin = transports, llm.pin_prefix(PROMPTS[3])
        monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path))  # It comes back on a machine that has nothing.
        start = len(transport.sent)

        def fail_twice():
            if len(transport.sent) - start in (4, 25):
                transport.failure = failure
                if not failure:
                    transport.restart()
            elif isinstance(transport.failure, ConnectionError) and len(transport.sent) - start not in (
                5,
                6,
                26,
            ):
                transport.restart()

        transport.before_message = fail_twice
        assert answers(llm.generate(PROMPTS, KINDS)) == whole
        assert (transport.restarts, pin.num_tokens, llm.cache_stats().held_blocks) == (2, 0, 0)


def test_requests_fail_if_the_cloud_stays_away_and_later_ones_try_again(folder, common, whole, transports):
    with LLM(folder, **common, edge_first_layers=1, cloud_timeout=0.1) as llm:
        transports[0].failure = ConnectionError("The node is gone")
        for result in llm.generate(PROMPTS, KINDS):
            assert "did not come back within cloud_timeout (0.1 s)" in result.error
        assert llm.cache_stats().held_blocks == 0
        transports[0].restart()
        assert answers(llm.generate(PROMPTS, KINDS)) == whole


def test_a_step_that_kills_the_cloud_is_not_tried_for_ever(folder, transports):
    with LLM(folder, threads=1, edge_first_layers=1) as llm:
        [transport] = transports
        transport.before_message = lambda: b'"step"' in transport.sent[-1] and transport.restart()
        assert "lost 5 times" in llm.generate(PROMPTS[:1], SAMPLED)[0].error


def test_other_kernels_are_a_warning_at_the_start_and_refused_after_a_restart(folder, monkeypatch, caplog):
    transport, cloud_kernels = LocalTransport(), ["portable"]
    monkeypatch.setattr(split_runner, "open_transport", lambda *_: transport)
    transport.before_message = lambda: monkeypatch.setenv("FLEETWING_ISA", *cloud_kernels)
    with LLM(folder, threads=1, edge_first_layers=1, quantization="none") as llm:
        if llm._runtime.engine.runner.settings["instruction_set"] == "portable":
            pytest.skip("this CPU has one instruction set")
        assert "not bit for bit those of one engine" in caplog.text
        assert llm.generate(PROMPTS[:1], SAMPLED)[0].error is None
        cloud_kernels[0] = ""
        transport.restart()
        assert "other weights or kernels" in llm.generate(PROMPTS[:1], SAMPLED)[0].error
        assert "other weights or kernels" in llm._runtime.outage()


def test_another_model_or_release_in_the_cloud_is_refused(folder, tmp_path, monkeypatch):
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    tensors = safetensors.numpy.load_file(tuned / "model.safetensors")
    tensors["model.layers.3.mlp.up_proj.weight"] *= 1.01
    safetensors.numpy.save_file(tensors, tuned / "model.safetensors")
    monkeypatch.setattr("fleetwing.backends.split.cloud.fetch_model", lambda *_: HuggingFaceSource(tuned))
    with pytest.raises(ConfigError, match="differs from the edge's"):
        LLM(folder, edge_first_layers=1)
    monkeypatch.setattr(split_runner, "RELEASE", "0.0.1")
    with pytest.raises(ConfigError, match=r"the edge has 0\.0\.1"):
        LLM(folder, edge_first_layers=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge_first_layers": 5}, "none of the model's 6 layers"),
        ({"edge_first_layers": 0}, "edge_first_layers must be"),
        ({"edge_last_layers": 1, "device": "cuda"}, "no NVIDIA GPU was found"),
        ({"cloud_device": "cuda"}, "cloud_device needs edge_first_layers"),
        ({"ray_address": "127.0.0.1:6379"}, "ray_address needs edge_first_layers"),
        ({"cloud_threads": 2}, "cloud_threads needs edge_first_layers"),
    ],
)
def test_settings_that_cannot_work(folder, transports, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(folder, **options)
    assert not transports


def test_the_cache_fits_the_cloud_too(folder, monkeypatch):
    transport = LocalTransport()
    monkeypatch.setattr(split_runner, "open_transport", lambda *_: transport)
    load = transport.cloud._on_load
    transport.cloud._on_load = lambda scales: load(scales) | {"room": 1 << 20}
    with LLM(folder, threads=1, edge_first_layers=1) as llm:
        [group] = llm._runtime.engine.runner.store.groups
        assert 1 << 18 < llm.cache_stats().total_blocks * group.remote_bytes <= 1 << 20
    with pytest.raises(ConfigError, match="the edge and the cloud have room for"):
        LLM(folder, threads=1, edge_first_layers=1, max_model_len=2048)
