"""Takes every kernel of the compiled extension through one step, and prints the log-probabilities.

It imports no NumPy, so an illegal instruction can only be ours.
Arguments: the extension's file, and a SampleRequest.
"""

import importlib.util
import json
import math
import sys
from array import array
from types import SimpleNamespace

WIDTH, ROWS = 64, 3


def floats(shape, value):
    return memoryview(array("f", map(value, range(math.prod(shape))))).cast("B").cast("f", shape)


def zeroed_bytes(*shape):
    return memoryview(bytearray(math.prod(shape))).cast("B", shape)


def packed(native, context, format):
    panels = zeroed_bytes(2, format.panel_bytes(WIDTH))
    scales = floats([WIDTH], lambda _: 1) if format.is_rotated else None
    if format.stored_run:  # A row is codes, scales and zero points.
        runs = WIDTH // format.stored_run
        ends = array("f", [1 / 64] * runs).tobytes() + bytes([8] * runs)
        ends += array("f", [1] * (format.holds == "nvfp4")).tobytes()  # its global scale
        rows = b"".join(bytes((row + i * i) % 16 for i in range(WIDTH)) + ends for row in range(WIDTH))
    elif format.name[0].isupper():  # One of GGUF's. These bytes make a small scale wherever it lies.
        rows = bytes(0x10 + i * i % 16 for i in range(2 * format.panel_bytes(WIDTH)))
    else:
        rows = floats([WIDTH * WIDTH], lambda i: (i * i % 17 - 8) / 64).tobytes()
    context.pack(format, WIDTH, memoryview(rows).cast("B", [WIDTH, len(rows) // WIDTH]), scales, panels)
    return native.Matrix(format, WIDTH, panels, scales)


def logprob(native, instruction_set, format, kv_type, request):
    context, ones = native.CPUContext(instruction_set, 2), floats([WIDTH], lambda _: 1)
    matrix = packed(native, context, format)
    table = (
        matrix
        if format.can_be_table
        else packed(native, context, native.weight_formats(instruction_set)["f32"])
    )
    x, qkv, mixed, chosen, logits = (
        native.Buffer(floats([ROWS, WIDTH], lambda _: 0), index > 2, 1) for index in range(5)
    )
    plan = native.Plan(context, ROWS)
    pool = plan.add_pool(kv_type, 0, 0)
    plan.add_embed(x, table, WIDTH, 1)
    plan.add_norm(x, x, ones, None, None, WIDTH, 1e-5, native.NormKind.rms)
    plan.add_linear(qkv, x, [matrix], None, None, False, native.Activation.none)
    options = native.AttentionOptions()
    options.rotary, options.scale = [(0.5, 0)] * 8, 0.25
    plan.add_attention(mixed, qkv, (2, 1, 16), pool, options)
    plan.add_select_rows(chosen, mixed)
    plan.set_head(logits, chosen, matrix, WIDTH, 0)
    plan.bind_pool(pool, zeroed_bytes(1, plan.block_bytes(pool)))
    step = SimpleNamespace(token_ids=[5, 6, 7], query_offsets=[0, ROWS], context_lengths=[ROWS])
    vars(step).update(block_tables=[[[0]]], samples=[request], overlay=None, shifts=None)
    unused = "adapters", "trees", "source_lengths", "segments", "lookahead", "token_types", "snapshots"
    vars(step).update(dict.fromkeys(unused, ()))
    [result] = plan.run(step)
    return result[1]


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
    native, request = importlib.util.module_from_spec(spec), tuple(json.loads(sys.argv[2]))
    spec.loader.exec_module(native)
    results = {
        name: {
            format.name: [logprob(native, name, format, kv, request) for kv in native.KVType]
            for format in native.weight_formats(name).values()
            if format.column_multiple <= WIDTH
        }
        for name in native.instruction_sets()
    }
    print(json.dumps(results))
