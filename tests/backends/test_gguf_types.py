"""The kernels of GGUF's quantized types, on each instruction set of this CPU. tests/native has the others."""

import gguf
import numpy as np
import pytest
from backends.gguf_types import COLUMNS, ROWS, TYPES, activations, assert_product, assert_table, random_rows
from backends.layouts import PANEL
from backends.running import EVERY_HEIGHT, assert_same_bits

from fleetwing.backends.cpu._native import Activation, Buffer, CPUContext, Matrix, Plan, weight_formats
from fleetwing.backends.cpu.reading import READ_PATTERNS
from fleetwing.backends.step import Step
from fleetwing.sources.gguf.types import KERNEL_TYPES


def packed(instruction_set, name, rows):
    format = weight_formats(instruction_set)[name]
    panels = np.zeros((len(rows) // PANEL, format.panel_bytes(COLUMNS)), np.uint8)
    assert CPUContext(instruction_set, 2).pack(format, COLUMNS, rows, None, panels)
    assert panels.nbytes == rows.nbytes
    return Matrix(format, COLUMNS, panels, None)


def product(instruction_set, parts, inputs, threads=1, pattern=READ_PATTERNS[0], in_place=False):
    plan, inputs = Plan(CPUContext(instruction_set, threads), len(inputs)), inputs.copy()
    output = inputs if in_place else np.zeros((len(inputs), COLUMNS), np.float32)
    plan.add_linear(
        Buffer(output, False, 1), Buffer(inputs, False, 1), parts, None, None, False, Activation.none
    )
    plan.set_read_pattern(pattern)
    plan.run(Step([0] * len(inputs), [0, len(inputs)], [len(inputs)], []))
    return output[:, : ROWS * len(parts)]


def test_our_table_of_types_is_the_packages():
    for number, (name, *sizes) in KERNEL_TYPES.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert (theirs.name, *gguf.GGML_QUANT_SIZES[theirs]) == (name, *sizes)
    assert {each.holds for each in weight_formats("portable").values()} >= {
        t.name for t in KERNEL_TYPES.values()
    }


@pytest.mark.parametrize("name", TYPES)
def test_a_product_is_exact_and_the_same_in_any_batch(instruction_set, name):
    rows, inputs = random_rows(name), activations(600)
    parts = [packed(instruction_set, name, rows)]
    whole = product(instruction_set, parts, inputs)
    assert_product(whole, inputs, rows, name)
    for count in EVERY_HEIGHT:
        pattern = READ_PATTERNS[count % len(READ_PATTERNS)]
        assert_same_bits(
            product(instruction_set, parts, inputs[:count], 1 + count % 3, pattern), whole[:count]
        )


@pytest.mark.parametrize("name", TYPES)
def test_a_table_gives_the_files_values(instruction_set, name):
    rows, output = random_rows(name), np.zeros((ROWS, COLUMNS), np.float32)
    plan = Plan(CPUContext(instruction_set, 2), ROWS)
    plan.add_embed(Buffer(output, False, 1), packed(instruction_set, name, rows), COLUMNS, 1)
    plan.run(Step(list(range(ROWS)), [0, ROWS], [ROWS], []))
    assert_table(output, rows, name)


@pytest.mark.parametrize("count", [3, 20])
def test_the_parts_of_a_stack_give_what_each_does_alone_even_in_place(instruction_set, count):
    parts = [packed(instruction_set, name, random_rows(name)) for name in ("Q4_K", "Q6_K", "Q8_0")]
    inputs = activations(count)
    alone = np.hstack([product(instruction_set, [part], inputs) for part in parts])
    assert_same_bits(product(instruction_set, parts, inputs, threads=2, in_place=True), alone)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q6_K"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_row_visibly(instruction_set, name, bad):
    inputs = activations(5)
    inputs[3, 100] = bad
    output = product(instruction_set, [packed(instruction_set, name, random_rows(name))], inputs)
    assert np.isnan(output[3]).all() and np.isfinite(np.delete(output, 3, axis=0)).all()
