"""A key bias as large as Qwen2.5's costs an int8 or int4 cache no accuracy, and changes no promise."""

from dataclasses import replace

import numpy as np
import pytest
from backends.running import assert_same_bits, chunks, random_ids, scattered_table
from backends.test_trees import path_to, random_tree
from cluster.local_cloud import LocalTransport
from safetensors.numpy import load_file, save_file
from support import random_vision_models as vision
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BLOCK_TOKENS, NO_BLOCK, SampleRequest, Step
from fleetwing.ir.ops import Attention
from fleetwing.models import load_model

SIZE = 64
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": SIZE}
# The pairs of channels that have the bias in each KV head: slow ones, and over a tile of every speed.
PAIRS = [np.array([27, 30, 31]), np.arange(0, 27, 1.5).astype(int)]


def biased_model(folder, norm=800, window=None, sink_tokens=0, axes=False):
    """Queries are small where keys are large, so the bias has a say in the scores but not the only one."""
    save_random_llama(folder, dtype=np.float32, attention_bias=True, **SIZES)
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    layer = "model.layers.0.self_attn"
    for head, pairs in enumerate(PAIRS):
        channels = np.concatenate([pairs, pairs + SIZE // 2])
        bias = rng.normal(size=len(channels))
        tensors[f"{layer}.k_proj.bias"][head * SIZE + channels] = norm * bias / np.linalg.norm(bias)
        for part in ("weight", "bias"):
            queries = tensors[f"{layer}.q_proj.{part}"].reshape(2, 2, SIZE, -1)
            queries[head][:, channels] /= 200
    save_file(tensors, folder / "model.safetensors")
    model = load_model(folder, [window], sink_tokens)
    turns = tuple(pair % 3 for pair in range(SIZE // 2)) if axes else ()
    body = (replace(op, axes=turns) if isinstance(op, Attention) else op for op in model.program.body)
    return replace(model, program=replace(model.program, body=tuple(body)))


def random_shifts(count, axes=True):
    return np.random.default_rng(1).integers(0, 20_000, (count, 3), np.int32) if axes else None


def run(runner, ids, shifts, table, context, **fields):
    """The logits of the last 8 of `ids`, which end the context."""
    samples = [SampleRequest(row) for row in range(len(ids))][-8:]
    return runner.logits(Step(ids, [0, len(ids)], [context], [[table]], samples, shifts=shifts, **fields))


def last_logits(runner, ids, shifts, sizes):
    table = scattered_table(len(ids))
    runner.store.allocate([len(table)])
    parts = [
        run(runner, chunk, None if shifts is None else shifts[end - len(chunk) : end], table, end)
        for chunk, end in chunks(ids, sizes)
    ]
    return np.concatenate(parts)[-8:]


@pytest.mark.interpreted({"kv_type": "int4", "axes": True}, {"kv_type": "int8", "sink_tokens": 5})
@pytest.mark.parametrize("kv_type", ["int8", "fp8", "int4"])
@pytest.mark.parametrize(
    ("window", "sink_tokens", "axes"), [(None, 0, False), (20, 5, False), (280, 0, True)]
)
def test_a_large_key_bias_costs_no_accuracy(tmp_path, each_target, kv_type, window, sink_tokens, axes):
    errors, count = [], each_target.sized(320, 40)
    for norm in (0, 800):
        model = biased_model(tmp_path / str(norm), norm, window, sink_tokens, axes)
        ids, shifts = random_ids(model, count), random_shifts(count, axes)
        actual, expected = (
            last_logits(runner, ids, shifts, [count])
            for runner in (each_target.open(model, kv_dtype=kv_type), ReferenceRunner(model))
        )
        errors.append(np.abs(actual - expected).mean())
    assert errors[1] < 2 * errors[0]


@pytest.mark.parametrize("kv_type", ["int8", "int4"])
def test_the_bias_stays_out_at_positions_that_only_a_window_reaches(tmp_path, each_target, kv_type):
    """Scores depend on distances alone, so the same tokens give the same logits anywhere."""
    model, far = biased_model(tmp_path, window=8), each_target.sized(1 << 26, 1 << 20)
    ids, runner = random_ids(model, 16), each_target.open(model, kv_dtype=kv_type)
    expected = last_logits(ReferenceRunner(model), ids, None, [16])
    near = last_logits(runner, ids, None, [16])
    actual = run(runner, ids, None, [NO_BLOCK] * (far // BLOCK_TOKENS) + [0], far + 24)
    assert np.abs(actual - expected).mean() < 2 * np.abs(near - expected).mean()


@pytest.mark.interpreted({"kv_type": "int4"}, {"kv_type": "fp8"})
@pytest.mark.parametrize("kv_type", ["int8", "fp8", "int4"])
def test_positions_on_three_axes_go_wherever_their_keys_do(tmp_path, each_target, kv_type):
    model, start = biased_model(tmp_path, axes=True), each_target.sized(253, 29)
    sender, receiver = (each_target.open(model, kv_dtype=kv_type) for _ in range(2))
    ids, shifts, tree = random_ids(model, start + 9), random_shifts(start + 9), random_tree(0, 8)
    path = [start + node for node in path_to(tree, 7)]
    line = [*range(start), *path, start + 8]
    assert line != list(range(len(line)))
    sizes = each_target.sized([1, 7, 45], [len(line)])
    expected = last_logits(sender, [ids[at] for at in line], shifts[line], sizes)

    table = scattered_table(start + 9)
    sender.store.allocate([len(table)])
    run(sender, ids[:start], shifts[:start], table, start)
    nodes = run(sender, ids[start:-1], shifts[start:-1], table, start + 8, trees=[tree])
    assert_same_bits(nodes[-1], expected[-2])

    sender.store.move_slots(0, table, [(slot, start + depth) for depth, slot in enumerate(path)])
    receiver.store.allocate([len(table) + 1])
    receiver.store.import_blocks(0, table, sender.store.export_blocks(0, table))
    last, kept = divmod(len(line) - 1, BLOCK_TOKENS)
    receiver.store.copy_block(0, table[last], len(table), kept)
    following = run(receiver, ids[-1:], shifts[-1:], [*table[:last], len(table)], len(line))
    assert_same_bits(following[0], expected[-1])


@pytest.mark.parametrize("sinks", [{}, {"attention_window": 40, "sink_tokens": 3}], ids=["axes", "sinks"])
def test_an_answer_is_the_same_in_a_batch_after_a_hit_under_a_tree_and_split(tmp_path, monkeypatch, sinks):
    """The first layer has no waves, so with three axes only some of the split's parts keep shifts."""
    monkeypatch.setattr("fleetwing.backends.split.runner.open_transport", lambda *_: LocalTransport())
    monkeypatch.setitem(vision._TEXT, "num_hidden_layers", 3)
    vision.save_random_qwen_vl(tmp_path)
    if sinks:  # They need positions on one axis, so only the tokenizer is kept.
        save_random_llama(tmp_path, num_hidden_layers=3, attention_bias=True, vocab_size=vision.VOCAB_SIZE)
    tensors = load_file(tmp_path / "model.safetensors")
    biases = sorted(name for name in tensors if name.endswith("k_proj.bias"))
    for name, gain in zip(biases, (0, 30, 30), strict=True):
        tensors[name] *= gain
    save_file(tensors, tmp_path / "model.safetensors")
    images = [] if sinks else [{"type": "image", "image": vision.random_image(56, 40)}]
    chats = [
        [{"role": "user", "content": [*images, {"type": "text", "text": "ab" * n}]}] for n in (20, 3, 130)
    ]
    params = SamplingParams(max_tokens=24, temperature=0, logprobs=1, ignore_eos=True)
    options = {"threads": 2, "quantization": "none", "kv_dtype": "int4", **sinks}

    def answers(results):
        return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]

    with LLM(tmp_path, speculation="off", **options) as llm:
        alone = [llm.chat([chat], replace(params, cache_salt=str(at)))[0] for at, chat in enumerate(chats)]
    for split in ({}, {"edge_first_layers": 1}):
        with LLM(tmp_path, draft_top_k=3, draft_tree_size=9, max_step_tokens=50, **split, **options) as llm:
            first, again = llm.chat(chats, params), llm.chat(chats, params)
        assert answers(first) == answers(again) == answers(alone)
        assert again[2].num_cached_tokens and max(each.metrics.tokens_per_step for each in first) > 1
