"""What every build of the driver must pass."""

import numpy as np
from backends.audit import audit
from backends.gguf_types import (
    COLUMNS,
    ROWS,
    TYPES,
    activations,
    assert_product,
    assert_table,
    dequantized,
    random_rows,
)
from backends.layouts import GROUP, LEVELS, PANEL, padded
from backends.probe import STORED, long_rows_model, probe_ids, probe_model
from backends.running import EVERY_HEIGHT, assert_same_bits, chunks
from native.builds import run as run_program
from native.script import Script
from scipy.special import softmax

from fleetwing.backends.cpu._native import KVType
from fleetwing.backends.reference.recurrent import ONE_TOKEN
from fleetwing.ir.ops import Value
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, ShortConv, StateHeads

# Products and attention share no kernel, so a few pairs reach all that every pair would.
FORMAT_PAIRS = [("f32", "fp16"), ("f16", "int8"), ("bf16", "int4"), ("int8", "int16"), ("int4", "fp8")]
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
    # A head takes two digits of each activation, which leave 1/254 of the error of one.
    logits = np.fromfile(folder / "out/logits", np.float32).reshape(len(ids), -1)[:, :ROWS]
    weights = dequantized(random_rows("Q8_0"), "Q8_0").astype(np.float64)
    largest = np.abs(inputs[ids]).reshape(len(ids), -1, 32).max(axis=2).repeat(32, axis=1)
    np.testing.assert_array_less(
        np.abs(logits - inputs[ids] @ weights.T), largest @ np.abs(weights.T) / 50_000 + 1e-20
    )
    assert_same_bits(logits, logits[ids])


def check_experts(folder, driver, instruction_set, format):
    """Experts give the weighted sum of what plain products with their matrices do, in any size of step."""
    rng, count, chosen, heights = np.random.default_rng(0), 3, 2, (1, 2, 7, 32, 21)
    width = max(TYPES[format].weights if format in TYPES else 0, 2 * GROUP)
    inputs, scores = rng.standard_normal((PANEL, width), np.float32), np.zeros((PANEL, GROUP), np.float32)
    scores[:, :count] = rng.integers(0, 3, (PANEL, count))  # with many ties
    rng.uniform(0.7, 1.4, width).astype(np.float32).tofile(folder / "scales")
    lines = []

    def add_matrix(name, rows, format, columns=width):
        rows[::-1].tofile(folder / name)
        scales = "scales" if format in LEVELS else "-"
        lines.append(f"matrix {name} {format} {len(rows) // PANEL} {columns // GROUP} {scales} -")

    for name, table in ("x", inputs), ("scores", scores):
        add_matrix(f"{name}.table", table, "f32", table.shape[1])
        lines += [f"buffer {name} {table.shape[1]} 0", f"embed {name} {name}.table {table.shape[1]} 1"]
    for name, height in ("up", 2 * width), ("down", width):
        shape = count * height, width
        rows = random_rows(format, *shape) if format in TYPES else rng.standard_normal(shape, np.float32)
        add_matrix(name, rows, format)
        for expert, own in enumerate(np.split(rows, count)):
            add_matrix(f"{name}{expert}", own, format)
    for n in range(count):
        lines += [f"buffer h{n} {width} 0", f"linear h{n} x up{n} - - 1 1"]
        lines += [f"buffer y{n} {width} 0", f"linear y{n} h{n} down{n} - - 0 0"]
    lines += [f"buffer y {width} 0", f"experts y x scores up down {count} {chosen}"]
    lines += [
        f"buffer last {width} 1",
        "select last x",
        f"buffer logits {width} 1",
        f"head logits last down0 {width}",
    ]
    ids = np.arange(sum(heights)) % PANEL
    lines += [f"step {len(chunk)} {' '.join(map(str, chunk))}" for chunk, _ in chunks(ids, heights)]
    (folder / "script").write_text("\n".join(lines))
    run_program(*driver, folder, instruction_set, "3")

    def read(name):
        return np.fromfile(folder / "out" / name, np.float32).reshape(len(ids), -1)

    best = np.argsort(-scores[ids, :count], kind="stable")[:, :chosen]
    weights = softmax(np.take_along_axis(scores[ids], best, axis=1), axis=1)
    terms = np.stack([read(f"y{n}") for n in range(count)])[best.T, range(len(ids))] * weights.T[..., None]
    slack = 1e-6 * (np.abs(terms).sum(axis=0) + np.abs(inputs[ids]))
    np.testing.assert_array_less(np.abs(read("y") - terms.sum(axis=0) - inputs[ids]), slack)
    assert_same_bits(read("y"), read("y")[ids])


def check_recurrent(folder, driver, instruction_set):
    """The recurrent ops follow the reference through steps, a tree that fills its scratch, and a replay."""
    rng, heads, x, y = np.random.default_rng(0), StateHeads(4, 2, 32, 48), Value(0, 320), Value(1, 192)
    table = rng.standard_normal((PANEL, 1600), np.float32)
    table[::-1].tofile(folder / "table")
    sizes = {"taps": 4 * 320, "bias": 320, "gated": 2 * 528, "rates": 4, "steps": 4, "skip": 4, "gain": 192}
    vectors = {name: rng.uniform(0.01, 0.5, size).astype(np.float32) for name, size in sizes.items()}
    for name, values in vectors.items():
        values.tofile(folder / name)
    ops = {
        "conv": ShortConv(x, x, "taps", 4, 7, "bias", "silu"),
        "short": ShortConv(Value(2, 528), x, "gated", 2, 16, None, "silu", gated=True),
        "delta": DeltaNet(y, x, x, 1592, heads, "rates", "steps"),
        "mamba": Mamba2(y, x, x, 1596, heads, "rates", "steps", "skip"),
    }
    widths = {"row": 1600, "conv": 320, "short": 576, "delta": 192, "mamba": 192, "normed": 192}
    lines = [f"buffer {name} {width} 0" for name, width in widths.items()]
    lines += ["matrix table f32 1 25 - -", "embed row table 1600 1", "conv conv row 7 320 4 taps bias 0"]
    lines += ["conv short row 16 528 2 gated - 1", "recurrence delta conv row 1592 4 2 32 48 rates steps -"]
    lines += ["recurrence mamba conv row 1596 4 2 32 48 rates steps skip"]
    lines += ["gated_norm normed mamba delta gain 192 48", "buffer last 1600 1", "select last row"]
    lines += ["buffer logits 64 1", f"head logits last table {PANEL}", "states"]
    ids, tree, path = rng.integers(0, PANEL, 56).tolist(), [-1] * 15 + [*range(15), 15], [0, 15, 30]
    steps = [f"step {len(chunk)} {' '.join(map(str, chunk))}" for chunk, _ in chunks(ids, (1, 19, 32, 4))]
    lines += [*steps[:2], f"tree 31 {' '.join(map(str, tree))}", steps[2], "replay 3 0 15 30", steps[3]]
    (folder / "script").write_text("\n".join(lines))
    run_program(*driver, folder, instruction_set, "3")

    kept = [*range(21), *np.add(path, 21), *range(52, 56)]
    got = {
        name: np.fromfile(folder / "out" / name, np.float32).reshape(-1, width)[kept]
        for name, width in widths.items()
    }
    for name, op in ops.items():
        state, inputs = np.zeros(op.state_size, np.float32), ["conv", "row"][-len(op.inputs) :]
        rows = zip(*map(got.get, inputs), strict=True)
        expected = [ONE_TOKEN[type(op)](op, vectors.get, state, *row) for row in rows]
        np.testing.assert_allclose(got[name][:, : op.output.width], expected, rtol=1e-4, atol=1e-4)
    gated = (got["mamba"] * got["delta"] / (1 + np.exp(-got["delta"]))).reshape(-1, 48)
    normed = gated / np.sqrt(np.mean(gated**2, axis=1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(got["normed"], normed.reshape(-1, 192) * vectors["gain"], rtol=1e-4, atol=1e-6)


def check_encoder(folder, driver, instruction_set):
    """Position and type embeddings are added, and a token attends to those within a radius on both sides."""
    rng, size, lengths, radii = np.random.default_rng(0), 24, (32, 1, 7), (0, 3, 2**31 - 1)
    table, places, kinds = (
        rng.normal(0, 0.3, (rows, 3 * size)).astype(np.float32) for rows in (PANEL, 32, 2)
    )
    padded(table, GROUP)[::-1].tofile(folder / "table")
    places.tofile(folder / "places")
    kinds.tofile(folder / "kinds")
    lines = [f"pool {KVType.int16.value} 0 0", "matrix table f32 1 2 - -"]
    lines += [f"buffer {name} 128 0" for name in ("row", "placed", "x")]
    lines += ["embed row table 72 1", "add_embedding placed row places 32 72 1"]
    lines += ["add_embedding x placed kinds 2 72 0"]
    for radius in radii:
        lines += [f"buffer y{radius} 64 0", f"encoder_attention y{radius} x 1 1 {size} {radius}"]
    texts = [(rng.integers(0, PANEL, length), rng.integers(0, 2, length)) for length in lengths]
    lines += ["allocate 1 0"]
    lines += [" ".join(map(str, ["text", len(ids), *ids, len(types), *types])) for ids, types in texts]
    (folder / "script").write_text("\n".join(lines))
    run_program(*driver, folder, instruction_set, "3")

    inputs = [table[ids] + places[: len(ids)] + kinds[types] for ids, types in texts]
    got = np.fromfile(folder / "out/x", np.float32).reshape(sum(lengths), -1)
    assert_same_bits(got[:, : 3 * size], np.concatenate(inputs))
    for radius in radii:
        expected = []
        for query, key, value in (np.split(rows, 3, axis=1) for rows in inputs):
            distance = np.abs(np.subtract.outer(range(len(key)), range(len(key))))
            expected.append(softmax(np.where(distance <= radius, query @ key.T, -np.inf), axis=1) @ value)
        got = np.fromfile(folder / f"out/y{radius}", np.float32).reshape(sum(lengths), -1)
        np.testing.assert_allclose(got[:, :size], np.concatenate(expected), atol=5e-3)
