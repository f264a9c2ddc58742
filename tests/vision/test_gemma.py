"""What sets the Gemma models apart: images seen in both directions, and a tower that text can do without."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import peft
import pytest
import safetensors.torch
from backends.running import cpu_runner
from cluster.local_replicas import LocalCluster
from models.oracle import TOLERANCE
from safetensors.numpy import load_file, save_file
from support.pictures import turn
from support.random_vision_models import random_image, save_random_gemma3, save_random_qwen_vl
from vision.oracles import GEMMA_3, GEMMA_4, GEMMA_4_SMALL, GEMMA_4_UNIFIED, build, oracle_logprobs
from vision.prompts import assert_as_the_oracle, logprobs_of
from vision.test_families import IMAGES, Case, edit_config, rename_tensors

from fleetwing import LLM, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.vision import load_processor
from fleetwing.ir.ops import Attention, Clamp
from fleetwing.models import load_model
from fleetwing.models.adapters import read_adapter

SCORED = SamplingParams(max_tokens=6, temperature=0, logprobs=2, ignore_eos=True)
TEXT, SHOWN = [turn("Hello there. " * 5)], [turn("Look", IMAGES[0], "and", IMAGES[1], "now")]


def answer(llm, chat, **changes):
    [result] = llm.chat([chat], replace(SCORED, **changes))
    return result.error or result.outputs


def with_ops(model, change, encoder=False):
    graph = model.program.encoder if encoder else model.program
    graph = replace(graph, body=tuple(map(change, graph.body)))
    return replace(model, program=replace(model.program, encoder=graph) if encoder else graph)


@pytest.mark.parametrize(
    ("recipe", "both_ways"),
    [(GEMMA_3, [True] * 3), (GEMMA_4, [True, False] * 2), (GEMMA_4_SMALL, [False] * 4)],
    ids=["3", "4", "4, small"],
)
def test_a_wrong_mask_in_any_layer_would_show(recipe, both_ways, tmp_path):
    case = Case(recipe, tmp_path)
    layers = case.model.program.ops_of(Attention)
    assert [op.looks_ahead for op in layers] == both_ways
    assert [span.is_bidirectional for span in case.media] == [any(both_ways)] * 2
    media = [replace(span, is_bidirectional=True) for span in case.media]
    for layer in layers:
        wrong = replace(layer, looks_ahead=not layer.looks_ahead)
        model = with_ops(case.model, lambda op, layer=layer, wrong=wrong: wrong if op is layer else op)
        assert case.error(ReferenceRunner(model), media) > 5 * TOLERANCE


def test_the_towers_clamps_matter_and_equal_ones_are_shared(tmp_path):
    case = Case(GEMMA_4_SMALL, tmp_path)
    assert len(case.model.program.encoder.ops_of(Clamp)) == 2 * 12 - 2  # One projection has no bounds.
    unclamped = with_ops(
        case.model, lambda op: replace(op, low=-1e9, high=1e9) if isinstance(op, Clamp) else op, encoder=True
    )
    assert case.error(ReferenceRunner(unclamped)) > 5 * TOLERANCE


@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (24, 0), (24, 20)])
def test_windows_and_sinks_are_those_of_the_reference(tmp_path, window, sinks):
    """The sinks reach into the first image."""
    folder = save_random_gemma3(tmp_path)
    model = load_model(folder, [window], sinks)
    with LLM(folder, threads=1) as llm:
        request = llm._runtime.prepare_chat(SHOWN, SCORED).request
    ours, right = (
        logprobs_of(runner, request.prompt, request.media)
        for runner in (cpu_runner(model), ReferenceRunner(model))
    )
    assert np.abs(ours - right).max() < TOLERANCE


@pytest.mark.parametrize("kv_dtype", ["fp16", "int16", "int4"])
def test_chunks_batches_and_hits_inside_an_image_change_no_bit(tmp_path, kv_dtype):
    """Six images reach past the 256 positions that attention reduces at a time."""
    folder, images = save_random_gemma3(tmp_path), [random_image(20, 20, seed) for seed in range(6)]
    chats = [[turn("So: ", *images[:count], "Well?")] for count in (6, 5, 1)]
    with LLM(folder, threads=1, kv_dtype=kv_dtype, prefix_caching=False) as llm:
        expected = [answer(llm, chat) for chat in chats]
    with LLM(folder, threads=2, kv_dtype=kv_dtype, max_step_tokens=7) as llm:
        assert [result.outputs for result in llm.chat(chats, SCORED)] == expected
        runtime = llm._runtime
        for reused in (20, 64, 256, 270):
            processor = runtime.prepare_chat(chats[0], SCORED)
            processor.request = replace(processor.request, max_reuse=reused)
            assert any(span.start < reused < span.end for span in processor.request.media)
            runtime.submit([processor])
            result = processor.future.result(60)
            assert (result.outputs, result.num_cached_tokens) == (expected[0], reused)


@pytest.mark.parametrize("tower", ["vision_tower.vision_model", "model.vision_tower.vision_model"])
def test_the_names_of_transformers_4_in_weights_and_adapters(tmp_path, tower):
    case = Case(GEMMA_3, tmp_path, save_original_format=False)
    rename_tensors(tmp_path, {"model.vision_tower": tower})
    assert case.error_after_reloading() < TOLERANCE

    targets = ["q_proj", "patch_embedding"]
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    (adapted := peft.get_peft_model(case.oracle, config).eval()).save_pretrained(tmp_path / "adapter")
    case.expected = oracle_logprobs(adapted, case.inputs)
    runner = ReferenceRunner(model := load_model(tmp_path))
    assert (
        case.error(runner, adapter=runner.load_adapter(read_adapter(tmp_path / "adapter", model))) < TOLERANCE
    )


def test_the_unified_models_newer_names(tmp_path):
    case = Case(GEMMA_4_UNIFIED, tmp_path, save_original_format=False)
    assert any("multimodal_embedder" in name for name in case.model.checkpoint.tensors)
    assert case.error(ReferenceRunner(case.model)) < TOLERANCE


def test_crops_of_an_image_that_is_decoded_in_strips(tmp_path, monkeypatch):
    monkeypatch.setattr("fleetwing.frontend.vision.images.STRIP_PIXELS", 700)
    build(GEMMA_3.but(settings={"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}), tmp_path)
    assert_as_the_oracle(load_model(tmp_path), "gemma3", [random_image(50, 131), random_image(131, 50)])


def test_a_placeholder_beyond_the_vocabulary(tmp_path):
    folder = save_random_gemma3(tmp_path)
    with LLM(folder, threads=1) as llm:
        expected = answer(llm, SHOWN)
    edit_config(folder, lambda config: config.update(image_token_index=262_144))
    with LLM(folder, threads=1) as llm:
        assert answer(llm, SHOWN) == expected


def strip_tower(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {n: t for n, t in tensors.items() if n.startswith("language_model")}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("change", "options", "why"),
    [
        (lambda folder: None, {"max_image_tokens": 0}, "max_image_tokens is 0"),
        (strip_tower, {}, "position_embedding.weight is missing"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (
            lambda folder: edit_config(folder, lambda config: config.update(mm_tokens_per_image=9)),
            {},
            "mm_tokens_per_image = 9",
        ),
        (
            lambda folder: (folder / "preprocessor_config.json").write_text('{"size": {"height": 9}}'),
            {},
            "the tower takes 32 x 32 pixels",
        ),
    ],
)
def test_text_is_the_same_without_the_tower_and_an_image_is_told_why(tmp_path, caplog, change, options, why):
    folder = save_random_gemma3(tmp_path)
    with LLM(folder, threads=1) as llm:
        expected, with_tower = answer(llm, TEXT), llm._runtime.engine.runner.weight_bytes
    assert "Images will be refused" not in caplog.text
    change(folder)
    with LLM(folder, threads=1, **options) as llm:
        assert answer(llm, TEXT) == expected
        assert why in answer(llm, SHOWN)
        assert llm._runtime.engine.runner.weight_bytes < with_tower
        assert llm._runtime.engine.image_bytes == 0
    assert (why in caplog.text) == (not options)
    if not options:
        with pytest.raises(ModelError if "pixels" in why else ConfigError, match=why):
            LLM(folder, max_image_tokens=64)


def test_any_vision_model_can_leave_its_tower_unread_and_keep_its_adapters(tmp_path):
    folder, rng = save_random_qwen_vl(tmp_path / "model", version="3"), np.random.default_rng(0)
    shapes = {"model.visual.blocks.0.attn.proj": 32, "model.language_model.layers.0.self_attn.o_proj": 64}
    factors = {
        f"{layer}.lora_{key}.weight": rng.normal(0, 0.3, shape).astype(np.float16)
        for layer, width in shapes.items()
        for key, shape in (("A", (width, 4)), ("B", (4, width)))
    }
    save_file(factors, tmp_path / "tuned.safetensors")
    options = {"threads": 1, "adapters": {"tuned": tmp_path / "tuned.safetensors"}}
    with LLM(folder, **options) as whole, LLM(folder, max_image_tokens=0, **options) as text:
        assert (
            answer(text, TEXT, adapter="tuned") == answer(whole, TEXT, adapter="tuned") != answer(whole, TEXT)
        )


def test_a_budget_that_holds_only_the_text_model_runs_that(tmp_path, caplog):
    folder = save_random_gemma3(tmp_path)
    with LLM(folder, threads=1, max_image_tokens=0) as llm:
        runner, expected = llm._runtime.engine.runner, answer(llm, TEXT)
        memory = (160 << 20) + runner.weight_bytes + runner.scratch_bytes + (1 << 20)
    with LLM(folder, threads=1, memory=memory) as llm:
        assert answer(llm, TEXT) == expected
        assert "memory budget has too little room" in answer(llm, SHOWN)
    assert "Images will be refused" in caplog.text
    with pytest.raises(ConfigError, match="memory"):
        LLM(folder, threads=1, memory=memory, max_image_tokens=64)


def test_the_tower_gives_way_to_a_draft(tmp_path):
    folder = save_random_gemma3(tmp_path)
    with LLM(folder, threads=1, max_image_tokens=0, draft_model=folder) as llm:
        runners, expected = llm._runtime.engine._loop._runners, answer(llm, TEXT)
        least = (160 << 20) + sum(runner.weight_bytes + runner.scratch_bytes for runner in runners)
    for memory in range(least, least + (64 << 20), 1 << 18):  # to the first that holds the tower alone
        options = {"threads": 1, "memory": memory, "max_model_len": 256}
        with LLM(folder, **options) as llm:
            if llm._runtime.renderer.takes_images:
                break
    with LLM(folder, draft_model=folder, **options) as llm:
        assert "cannot start with its vision tower" in answer(llm, SHOWN)
        assert answer(llm, TEXT) == expected


def test_a_fleet_refuses_images_if_a_replica_has_no_tower(tmp_path, caplog):
    folder, differences = save_random_gemma3(tmp_path), {"replica-1": {"max_image_tokens": 0}}
    with closing(LocalCluster(folder, {"replicas": 2}, differences)) as cluster:
        assert not cluster.driver.renderer.takes_images
        with pytest.raises(RequestError, match="a replica has too little memory"):
            cluster.driver.prepare_chat(SHOWN, SCORED)
    assert "Images will be refused, as a replica" in caplog.text


def test_untemplated_text_may_spell_the_marker_with_or_without_the_tower(tmp_path):
    folder, prompts = save_random_gemma3(tmp_path), []
    for most in (None, 0):
        with LLM(folder, threads=1, max_image_tokens=most) as llm:
            prompts.append(
                llm._runtime.prepare_untemplated([turn("a <start_of_image>")], SCORED).request.prompt
            )
    assert prompts[0] == prompts[1]


def test_a_draft_leaves_its_tower_unread(tmp_path):
    folder = save_random_gemma3(tmp_path)
    with (
        LLM(folder, threads=1, speculation="off") as plain,
        LLM(folder, threads=1, draft_model=folder) as llm,
    ):
        assert answer(llm, SHOWN) == answer(plain, SHOWN)
        assert [bool(runner.program.encoder) for runner in llm._runtime.engine._loop._runners] == [
            True,
            False,
        ]


def test_a_warm_start_from_bf16_does_not_wait_for_ml_dtypes(tmp_path):
    build(GEMMA_4_SMALL, tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    rounded = {name: values.bfloat16() for name, values in tensors.items()}
    safetensors.torch.save_file(rounded, tmp_path / "model.safetensors")
    table = rounded["model.vision_tower.patch_embedder.position_embedding_table"].float()
    np.testing.assert_array_equal(load_processor(load_model(tmp_path))._tables, table[:, :210])
    LLM(tmp_path, threads=1).close()
    code = "import sys, fleetwing; fleetwing.LLM(sys.argv[1]).close(); print('ml_dtypes' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split() == ["False"]
