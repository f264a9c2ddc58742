"""What every build of the driver must pass."""

from backends.audit import audit
from backends.probe import STORED, long_rows_model, probe_ids, probe_model
from backends.running import EVERY_HEIGHT, assert_same_bits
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
