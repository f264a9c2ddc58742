"""An fp8 KV cache holds the codes that ml_dtypes gives, and is used only when it is asked for."""

from dataclasses import replace

import numpy as np
import pytest
from backends.encoded import traced_model
from backends.layouts import TILE, read_tiles
from backends.running import assert_same_bits, cpu_runner, fill, logits_of, random_ids
from ml_dtypes import float8_e4m3fn as e4m3
from safetensors.numpy import load_file, save_file
from support.quantized_models import fp8, save_quantized
from support.random_models import save_random_llama

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.ir.ops import Heads
from fleetwing.models import load_model
from fleetwing.sources.huggingface import HuggingFaceSource

GRID = np.arange(127, dtype=np.uint8).view(e4m3).astype(np.float32)
TIES = (GRID[1:] + GRID[:-1]) / 2
ROOT = np.float32(1) / np.sqrt(np.float32(TILE))  # by which the CPU's rotation first multiplies


def stored(target, folder, values):
    """The levels and the step that the cache holds for each row of 32 values."""

    def forward(model):
        mixed = model.attention(model.embed("qkv", len(values), 3 * TILE), Heads(1, 1, TILE))
        return model.finish(mixed, "head", len(values), tied_to=None, spare=lambda _: False)

    model, file = traced_model(folder, forward), folder / "model.safetensors"
    save_file(load_file(file) | {"qkv.weight": np.pad(values, [(0, 0), (2 * TILE, 0)])}, file)
    model = replace(model, checkpoint=HuggingFaceSource(folder).checkpoint(), vocab_size=len(values))
    runner, table = target.open(model, kv_dtype="fp8"), list(range(-(-len(values) // TILE)))
    runner.store.allocate([len(table)])
    fill(runner, list(range(len(values))), table)
    blocks = runner.store.export_blocks(0, table)
    if target.is_cpu:
        levels, steps = (part[:, :, 0, 1].reshape(-1, TILE) for part in read_tiles(blocks, "fp8"))
    else:
        codes, scales = (part.copy() for part in np.split(blocks, [2 * TILE * TILE], axis=1))
        levels = codes.view(e4m3).reshape(-1, 2, TILE)[:, 1].astype(np.float64)
        steps = scales.view(np.float16).reshape(-1, 2)[:, 1:].astype(np.float64) / 256
    return levels[: len(values)], steps[: len(values), 0]


def test_every_code_and_tie_is_rounded_as_ml_dtypes_does(each_target, tmp_path):
    wanted = np.concatenate([GRID[1:], TIES, TIES * 1.001, TIES * 0.999])
    wanted = np.concatenate([wanted, -wanted])
    if each_target.is_cpu:
        # Two channels are rotated into their sum, near 448, and their difference. Some miss a tie in fp32.
        sums = 448 + np.random.default_rng(0).integers(-100, 100, (10, 1)).astype(np.float32) / 1024
        values = np.zeros((sums.size * wanted.size, TILE), np.float32)
        values[:, 0], values[:, 1] = ((sums + sign * wanted).ravel() / 2 / ROOT for sign in (1, -1))
        first, second = values[:, :2].T * ROOT
        rounded = np.tile(np.stack([first + second, first - second], axis=1), TILE // 2)
    else:
        rows = np.resize(wanted, (-(-len(wanted) // (TILE - 1)), TILE - 1))
        values = rounded = np.pad(rows, [(0, 0), (1, 0)], constant_values=448)
    assert np.isin([TIES, -TIES], rounded).all()
    levels, steps = stored(each_target, tmp_path, values)
    assert (steps == 1).all()
    np.testing.assert_array_equal(levels, rounded.astype(e4m3).astype(np.float64))


def test_each_token_has_its_own_scale(each_target, tmp_path):
    sizes = np.float32([0, 1e-30, *2.0 ** np.arange(-12, 14)])
    row = np.random.default_rng(0).normal(size=TILE).astype(np.float32)
    levels, steps = stored(each_target, tmp_path, sizes[:, None] * row)
    assert not levels[:2].any() and steps.all()
    assert (levels[2:] == levels[2]).all() and np.abs(levels[2]).max() == 448
    np.testing.assert_array_equal(steps[2:] / steps[2], sizes[2:] / sizes[2])


@pytest.mark.filterwarnings("ignore:overflow")
def test_huge_values_never_get_the_code_of_nan(each_target, tmp_path):
    """In the CPU's rotation the last row overflows to infinity, and then to NaN."""
    sizes = np.float32([1, 1e6, 1e20, 3e38])
    levels, steps = stored(each_target, tmp_path, sizes[:, None] * np.sign(np.arange(TILE) - 3.5, dtype="f4"))
    assert np.isfinite(levels).all()
    largest_step = 65504 if each_target.is_cpu else 37408  # A GPU multiplies by it in fp16.
    assert (np.abs(levels).max(axis=1) == 448).all() and (steps[1:] == largest_step / 256).all()


def test_it_is_as_far_from_the_reference_as_three_bits_of_fraction_make_it(target, tmp_path):
    model = load_model(save_random_llama(tmp_path, dtype=np.float32))
    ids = random_ids(model, 24)
    expected = logits_of(ReferenceRunner(model), ids)
    int8, ours = (
        np.linalg.norm(logits_of(runner, ids) - expected)
        for runner in (cpu_runner(model, kv_dtype="int8"), target.open(model, kv_dtype="fp8"))
    )
    assert 3 < ours / int8 < 7  # Normal values lose 2.4% of their size in e4m3, and 0.53% in int8.


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_a_checkpoint_that_declares_an_fp8_cache_changes_nothing(tmp_path, kv_dtype):
    source, results = save_random_llama(tmp_path / "source"), []
    for declared, spare in (({}, ()), ({"kv_cache_quant_algo": "FP8"}, ("k_scale", "v_scale"))):
        settings = {"quant_method": "modelopt", "quant_algo": "FP8", **declared}
        folder = tmp_path / str(len(results))
        save_quantized(source, folder, fp8(settings, (None, None), reshape=np.squeeze, spare=spare))
        runner = cpu_runner(load_model(folder), kv_dtype=kv_dtype)
        assert runner.settings["kv_dtype"] in (("fp16", "int16") if kv_dtype == "auto" else ("fp8",))
        results.append(logits_of(runner, [3, 1, 4, 1, 5]))
    assert_same_bits(*results)
