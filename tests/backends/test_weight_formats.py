"""Every entry of the table of weight formats keeps the promises that its traits make."""

import numpy as np
import pytest
from backends.gguf_types import TYPES, random_rows
from backends.layouts import GROUP, PANEL, read_matrix
from support.random_models import save_random_llama

from fleetwing.backends.cpu._native import Buffer, CPUContext, Matrix, Plan, instruction_sets, weight_formats
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.models import load_model
from fleetwing.quantization import RECIPES
from fleetwing.sources.quantized import code_values

ROWS, COLUMNS = 3 * PANEL, 4 * GROUP
NAMES = list(weight_formats("portable"))


def source_rows(format):
    """Random rows as the format packs them, and the values that they stand for if it keeps those exactly."""
    rng = np.random.default_rng(0)
    if format.name in TYPES:
        return random_rows(format.name, ROWS, COLUMNS), None
    if not format.stored_run:
        values = rng.integers(-100, 100, (ROWS, COLUMNS)).astype(np.float32) / 64  # Every type holds these.
        return values.view(np.uint8), values
    runs = ROWS, COLUMNS // format.stored_run
    codes = rng.integers(0, 16 if format.holds in ("uint4", "nvfp4") else 256, (ROWS, COLUMNS), np.uint8)
    codes[np.isnan(code_values(format.holds)[codes])] = 0
    scales = code_values("e4m3")[rng.integers(0, 127, runs)]  # Every format holds these.
    zeros = rng.integers(0, 16 if format.holds == "uint4" else 1, runs, np.uint8)
    overall = rng.uniform(1, 2, (ROWS, int(format.holds == "nvfp4"))).astype(np.float32)
    levels = code_values(format.holds)[codes] - zeros.repeat(format.stored_run, axis=1).astype(float)
    rows = np.hstack([codes, scales.view(np.uint8), zeros, overall.view(np.uint8)])
    return rows, levels * scales.repeat(format.stored_run, axis=1) * overall.prod(axis=1, keepdims=True)


def pack(instruction_set, format, rows):
    panels = np.zeros((len(rows) // PANEL, format.panel_bytes(COLUMNS)), np.uint8)
    scales = np.ones(COLUMNS, np.float32) if format.is_rotated else None
    CPUContext(instruction_set, 2).pack(format, COLUMNS, rows, scales, panels)
    return panels, scales


def test_every_instruction_set_has_the_formats_that_recipes_name(instruction_set):
    named = {name for each in RECIPES.values() for name in each[1:] if name}
    table = weight_formats(instruction_set)
    assert list(table) == NAMES and named <= set(table)
    assert all(table[each.head].can_be_table for each in RECIPES.values() if each.head)


@pytest.mark.parametrize(
    "name", [name for name in NAMES if weight_formats("portable")[name].holds and name not in TYPES]
)
def test_a_format_that_holds_a_type_keeps_it_exactly(instruction_set, name):
    format = weight_formats(instruction_set)[name]
    rows, values = source_rows(format)
    panels, _ = pack(instruction_set, format, rows)
    read = read_matrix(panels, COLUMNS // GROUP, name, None)
    np.testing.assert_array_equal(read.dequantized(), values)


@pytest.mark.parametrize("name", NAMES)
def test_copied_rows_are_as_if_packed_by_themselves(instruction_set, name):
    format = weight_formats(instruction_set)[name]
    rows, chosen = source_rows(format)[0], np.random.default_rng(1).integers(0, ROWS, 2 * PANEL, np.int32)
    expected, _ = pack(instruction_set, format, rows[chosen])
    copied = np.full_like(expected, 0xFF)
    Matrix(format, COLUMNS, *pack(instruction_set, format, rows)).copy_rows(chosen, copied)
    np.testing.assert_array_equal(copied, expected)


def test_what_does_not_fit_a_format_is_refused():
    format = weight_formats("portable")["int8"]
    rows = source_rows(format)[0]
    panels, scales = pack("portable", format, rows)
    with pytest.raises(ValueError, match="do not fit"):
        pack("portable", format, rows[:, :-4].copy())
    with pytest.raises(ValueError, match="wrong shape"):
        Matrix(format, GROUP, panels, scales[:GROUP])
    with pytest.raises(ValueError, match="input scales"):
        Matrix(format, COLUMNS, panels, None)
    with pytest.raises(ValueError, match="input order"):
        Matrix(format, COLUMNS, panels, scales, np.arange(COLUMNS, dtype=np.int32))
    with pytest.raises(ValueError, match="out of range"):
        Matrix(format, COLUMNS, panels, scales).copy_rows(np.full(PANEL, ROWS, np.int32), panels[:1].copy())


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="needs two instruction sets")
def test_a_plan_refuses_another_instruction_sets_format():
    format = weight_formats("portable")["int8"]
    table = Matrix(format, COLUMNS, *pack("portable", format, source_rows(format)[0]))
    plan = Plan(CPUContext(instruction_sets()[0], 1), 1)
    with pytest.raises(ValueError, match="another instruction set"):
        plan.add_embed(Buffer(np.zeros((1, COLUMNS), np.float32), False, 1), table, COLUMNS, 1)


@pytest.mark.parametrize(
    ("quantization", "width", "attention", "up", "down"),
    [
        ("int4", 64, "int4", "int4", "int4"),
        ("int5", 64, "int5", "int5", "int5"),
        ("int5", 2048, "int5", "int4", "int5"),
    ],
)
def test_each_part_of_a_model_gets_its_recipes_format(tmp_path, quantization, width, attention, up, down):
    model = load_model(save_random_llama(tmp_path, hidden_size=width, head_dim=16))
    slots = WeightLayout(model, quantization, "portable").matrices
    formats = {(names[0].split(".")[-2], slot.format.name) for names, slot in slots.items()}
    expected = {"q_proj": attention, "o_proj": attention, "gate_proj": up, "down_proj": down}
    assert formats - {("lm_head", "int8")} == {*expected.items(), ("embed_tokens", "int8")}
