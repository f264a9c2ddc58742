"""The size of KV blocks, and copying, exporting and importing them."""

import numpy as np
import pytest
from backends.layouts import read_tiles
from backends.probe import KV_TYPES, probe_ids, probe_model
from backends.running import assert_same_bits, cpu_runner, feed, fill
from support.random_models import save_random_llama

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.ir.ops import Heads
from fleetwing.models import load_model


def shaped_model(folder, layers, heads, size):
    shape = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": size}
    return load_model(save_random_llama(folder, num_hidden_layers=layers, **shape))


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return shaped_model(tmp_path_factory.mktemp("wide"), layers=12, heads=6, size=128)


@pytest.fixture
def open_probe(probe, target, kv_type, tmp_path):
    if target.is_interpreted:
        model = probe_model(tmp_path, heads=[Heads(1, 1, 16), Heads(2, 1, 24)])
        return lambda: target.open(model, kv_dtype=kv_type)
    if kv_type == "reference":
        return lambda: ReferenceRunner(probe())
    return lambda: target.open(probe(), kv_dtype=kv_type)


def pattern(blocks, runner):
    return np.random.default_rng(0).integers(0, 256, (blocks, runner.store.groups[0].block_bytes), np.uint8)


@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_k2_any_bytes_survive_import_and_export(wide_model, target, kv_type):
    runner = target.open(wide_model, kv_dtype=kv_type)
    runner.store.allocate([4])
    data = pattern(3, runner)
    runner.store.import_blocks(0, [3, 0, 2], data)
    exported = runner.store.export_blocks(0, [3, 0, 2, 1])
    runner.store.import_blocks(0, [3], data[1:2])  # An export is a copy, so this must not show in it.
    np.testing.assert_array_equal(exported[:3], data)
    assert not exported[3].any()


@pytest.mark.filterwarnings("ignore:invalid value")  # Random bytes include signalling NaNs.
@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_k2_a_partial_copy_moves_its_slots_and_no_other_bit(wide_model, kv_type):
    runner = cpu_runner(wide_model, kv_dtype=kv_type)
    runner.store.allocate([3])
    before = pattern(3, runner)
    old = read_tiles(before, kv_type)
    for tokens in (0, 1, 3, 16, 17, 31, 32):
        runner.store.import_blocks(0, [0, 1, 2], before)
        runner.store.copy_block(0, 2, 1, tokens)
        after = runner.store.export_blocks(0, [0, 1, 2])
        np.testing.assert_array_equal(after[[0, 2]], before[[0, 2]])
        for was, now in zip(old, read_tiles(after[1:2], kv_type), strict=True):
            assert_same_bits(now[0].copy(), np.concatenate([was[2, :tokens], was[1, tokens:]]).copy())


@pytest.mark.parametrize(("kv_type", "bits"), [("int8", 8), ("fp8", 8), ("int4", 4)])
def test_k4_scales_lie_beside_their_levels(tmp_path, target, kv_type, bits):
    [group] = target.open(shaped_model(tmp_path, layers=6, heads=6, size=16), kv_dtype=kv_type).store.groups
    # One pool holds both. A head is padded to 32 channels, which share one fp16 scale.
    assert group.block_bytes == 6 * 6 * 2 * BLOCK_TOKENS * (32 * bits // 8 + 2)


def test_k16_a_block_is_its_keys_and_values_and_nothing_more(tmp_path, target):
    model = shaped_model(tmp_path, layers=2, heads=2, size=64)
    for runner in (target.open(model, kv_dtype="fp16"), ReferenceRunner(model)):
        [group] = runner.store.groups
        assert 128 * 64 // BLOCK_TOKENS * group.block_bytes == 8_388_608


def test_layers_with_different_head_counts_share_their_windows_pool(tmp_path, target):
    heads = [Heads(6, kv, 64) for kv in (3, 2, 1, 2)]
    head_bytes = 2 * BLOCK_TOKENS * 64 * 2
    for windows, expected in (([None], [(None, 4, 8)]), ([None, 64, 64], [(None, 2, 5), (64, 2, 3)])):
        groups = target.open(probe_model(tmp_path, "f32", heads, windows, 0), kv_dtype="fp16").store.groups
        assert [
            (group.spec.window, group.layers, group.block_bytes / head_bytes) for group in groups
        ] == expected


@pytest.mark.interpreted({"kv_type": "int4", "shared": 17})
@pytest.mark.parametrize("kv_type", [*KV_TYPES, "reference"])
@pytest.mark.parametrize("shared", [1, 15, 16, 17, 31])
def test_a_sequence_goes_on_from_a_partial_copy(open_probe, target, shared):
    runner, ids = open_probe(), probe_ids(120)
    runner.store.allocate([4, 4])
    fork = BLOCK_TOKENS + shared
    branch = ids[:fork] + ids[-target.sized(30, 2) :]
    fill(runner, ids[:64], [0, 1])
    fill(runner, ids[64:96], [2])  # so that the target holds something else
    for group in (0, 1):
        runner.store.copy_block(group, 1, 2, shared)
    from_copy = feed(runner, branch, [0, 2, 3], start=fork)
    assert_same_bits(from_copy, feed(runner, branch, [0, 1, 3], start=fork))


@pytest.mark.interpreted({"kv_type": "int8"})
@pytest.mark.parametrize("kv_type", [*KV_TYPES, "reference"])
def test_a_sequence_goes_on_in_another_back_end(open_probe, target):
    sender, receiver, ids = open_probe(), open_probe(), probe_ids(target.sized(120, 82))
    for runner in (sender, receiver):
        runner.store.allocate([6, 6])
    fill(sender, ids[:80], [0, 1, 2, 3])
    for group in (0, 1):
        receiver.store.import_blocks(group, [5, 3, 1], sender.store.export_blocks(group, [0, 1, 2]))
    assert receiver.store.fingerprint == sender.store.fingerprint
    assert_same_bits(feed(receiver, ids, [5, 3, 1, 0], start=80), feed(sender, ids, [0, 1, 2, 3], start=80))


def test_the_fingerprint_follows_all_that_changes_a_block(tmp_path, target):
    def fingerprint(name, windows=None, sinks=0, config=(), **options):
        folder = save_random_llama(tmp_path / name, **dict(config))
        return target.open(load_model(folder, windows, sinks), **options).store.fingerprint

    plain = fingerprint("plain")
    assert fingerprint("moved", threads=1, max_step_tokens=7) == plain
    others = [
        fingerprint("weights", config={"seed": 1}),
        fingerprint("rope", config={"rope_theta": 500.0}),
        fingerprint("epsilon", config={"rms_norm_eps": 1e-3}),
        fingerprint("window", [64]),
        fingerprint("sinks", [64], 4),
        *(fingerprint("format", quantization=name) for name in ("int8", "int4")),
        *(fingerprint("kv", kv_dtype=name) for name in ("int8", "fp8", "int4")),
    ]
    assert len({plain, *others}) == 1 + len(others)
