"""What every build of the driver must pass."""

import numpy as np
from backends.audit import audit
from backends.gguf_types import COLUMNS, ROWS, TYPES, activations, assert_product, assert_table, random_rows
from backends.layouts import GROUP, PANEL
from backends.probe import STORED, long_rows_model, probe_ids, probe_model
from backends.running import EVERY_HEIGHT, assert_same_bits, chunks
from native.builds import run as run_program
from native.script import Script

# Products and attention share no kernel, so a few pairs reach all that every pair would.
FORMAT_PAIRS = [("f32", "fp16"), ("f16", "int8"), ("bf16", "int4"), ("int8", "int16"), ("int4", "int8")]
FORMAT_PAIRS += [("int5", "int16"), (STORED, "fp16")]
# Too few rows for a matrix unit, then odd and even counts within one of its tiles and beyond.
MATRIX_HEIGHTS = (1, 8, 9, 13, 16, 17, 32)


def check_kernels(folder, driver, instruction_set, format, kv_type):
    """The kernels pass the audit, and give the same bits in other chunks on another number of threads."""
    model, ids = probe_model(folder / "model", format), probe_ids(280)
    run = Script(folder / "first", model, format, kv_type).record(
        driver, instruction_set, ids, EVERY_HEIGHT, 3
    )
    audit(model, run)
    again = Script(folder / "second", model, format, kv_type).record(
        driver, instruction_set, ids[:48], [24], 1
    )
    logits = model.program.head.output
    assert_same_bits(again.values[logits], run.values[logits][:48])


def check_matrix_unit(folder, driver, instruction_set, plain_set, format):
    """A set's matrix instructions pass the audit on long rows, with the bits of the set that it extends."""
    model, ids = long_rows_model(folder / "model"), probe_ids(sum(MATRIX_HEIGHTS))
    run, plain = (
        Script(folder / name, model, format, "int16").record(driver, name, ids, MATRIX_HEIGHTS, 2)
        for name in (instruction_set, plain_set)
    )
    audit(model, run)
    for value, rows in run.values.items():
        assert_same_bits(rows, plain.values[value])


def check_gguf_types(folder, driver, instruction_set):
    """Each type multiplies and looks up exactly, with the same bits in every height of tile."""
    inputs, ids, grid = activations(ROWS), [*range(9)] * 14, f"{ROWS // PANEL} {COLUMNS // GROUP} - -"
    inputs[::-1].tofile(folder / "inputs")
    lines = [f"matrix inputs f32 {grid}", f"buffer x {COLUMNS} 0", f"embed x inputs {COLUMNS} 1"]
    for name in TYPES:
        random_rows(name)[::-1].tofile(folder / name)
        lines += [f"matrix {name} {name} {grid}", f"buffer {name}.rows {COLUMNS} 0", f"buffer {name}.y 128 0"]
        lines += [f"embed {name}.rows {name} {COLUMNS} 1", f"linear {name}.y x {name} - - 0 0"]
    lines += [
        f"buffer last {COLUMNS} 1",
        "select last x",
        "buffer logits 128 1",
        f"head logits last Q8_0 {ROWS}",
    ]
    lines += [f"step {len(chunk)} {' '.join(map(str, chunk))}" for chunk, _ in chunks(ids, EVERY_HEIGHT)]
    (folder / "script").write_text("\n".join(lines))
    run_program(*driver, folder, instruction_set, "2")
    for name in TYPES:
        looked_up, products = (
            np.fromfile(folder / f"out/{name}.{part}", np.float32).reshape(len(ids), -1)
            for part in ("rows", "y")
        )
        assert_table(looked_up, random_rows(name)[ids], name)
        assert_product(products[:, :ROWS], inputs[ids], random_rows(name), name)
        assert_same_bits(products, products[ids])
