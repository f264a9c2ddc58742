"""Runs a Program through driver.cpp.

A folder holds `script`, with one command on each line, and the tensors that it names. A list is
its length and then its items. A matrix's rows are in reverse order.
The driver leaves each packed matrix, value and pool in `out`.
"""

from itertools import chain

import numpy as np
from backends.audit import Recording
from backends.layouts import BITS, GROUP, LEVELS, PANEL, in_panel_order, padded, read_matrix
from backends.probe import STORED
from backends.running import chunks, scattered_table
from native.builds import run

from fleetwing.backends.cpu._native import Activation, CPUContext, KVType, NormKind
from fleetwing.backends.cpu.weights import WeightLayout, _source_rows, pack_weights
from fleetwing.backends.key_bias import key_waves
from fleetwing.ir.ops import Attention, Embed, Linear, Norm, SelectRows


class Script:
    def __init__(self, folder, model, format, kv_type):
        folder.mkdir()
        self._folder, self._read, self._format, self._kv_type = folder, model.checkpoint.read, format, kv_type
        self._lines, self._matrices = [], {}
        if format == STORED:  # The layout chooses their formats, and the order of their columns.
            self._layout = WeightLayout(model, "none", "portable")
            self._memory = np.zeros(self._layout.size, np.uint8)
            pack_weights(CPUContext("portable", 1), self._layout, self._memory, {})
        self._ops = (*model.program.body, model.program.head)
        self._windows = [layers[0].window for layers in model.program.cache_groups.values()]
        for op, *_ in model.program.cache_groups.values():
            self._say("pool", KVType[kv_type].value, op.window or 0, op.sink_tokens)
        for op in self._ops:
            self._say("buffer", op.output.id, -(-op.output.width // GROUP) * GROUP, int(op.output.selected))
            self._add(op)

    def record(self, driver, instruction_set, ids, sizes, threads):
        table = scattered_table(len(ids))
        self._say("allocate", len(table), *table)
        for chunk, _ in chunks(ids, sizes):
            self._say("step", len(chunk), *chunk)
        (self._folder / "script").write_text("".join(self._lines))
        run(*driver, self._folder, instruction_set, str(threads))

        values = {op.output: self._output(op.output.id, np.float32, len(ids)) for op in self._ops}
        matrices = {
            names: read_matrix(self._output(names[0], np.uint8, panels), *description)
            for names, (panels, *description) in self._matrices.items()
        }
        blocks = [self._output(f"pool{i}", np.uint8, len(table))[table] for i in range(len(self._windows))]
        logprobs = self._output("best_logprobs", np.float32)
        return Recording(instruction_set, ids, self._kv_type, values, matrices, blocks, logprobs)

    def _add(self, op):
        output = op.output.id
        match op:
            case Embed():
                table = self._matrix((op.table,), False, "int8" if self._format in LEVELS else None)
                self._say("embed", output, table, op.output.width, op.scale)
            case Norm():
                files, residual = (
                    map(self._vector, (op.weight, op.bias)),
                    op.residual.id if op.residual else "-",
                )
                settings = op.input.width, op.epsilon, NormKind[op.kind].value
                self._say("norm", output, op.input.id, *files, residual, *settings)
            case Linear() if op is self._ops[-1]:
                self._say("head", output, op.input.id, self._matrix(op.weights, gated=False), op.output.width)
            case Linear():
                bias = self._save(op.biases[0], self._stacked(op.biases, op.gated)) if op.biases else "-"
                matrix, residual = self._matrix(op.weights, op.gated), op.residual.id if op.residual else "-"
                self._say(
                    "linear",
                    output,
                    op.input.id,
                    matrix,
                    bias,
                    residual,
                    int(op.gated),
                    Activation[op.activation].value,
                )
            case Attention():
                frequencies, pool = (len(op.frequencies), *op.frequencies), self._windows.index(op.window)
                words = [*op.heads, *frequencies, pool, op.scale]
                for weight in op.norms[:2] if op.norms else (None, None):
                    values = padded(self._read(weight), GROUP) if weight else ()
                    words += [len(values), *values]
                words.append(op.norms.epsilon if op.norms else 0)
                bias = self._read(op.bias).ravel() if op.bias else ()
                self._say("attention", output, op.input.id, *words, len(bias), *bias, *self._waves(op))
            case SelectRows():
                self._say("select", output, op.input.id)

    def _waves(self, op):
        waves = key_waves(op, self._read(op.key_bias)) if op.key_bias and self._kv_type in BITS else []
        return [len(waves), *(word for own in waves for word in (len(own), *chain(*own)))]

    def _vector(self, name):
        return self._save(name, padded(self._read(name), GROUP)) if name else "-"

    def _matrix(self, names, gated, format=None):
        if self._format == STORED:
            return self._stored_matrix(names)
        format = format or self._format
        weights = padded(self._stacked(names, gated), GROUP)
        grid = weights.shape[0] // PANEL, weights.shape[1] // GROUP
        scales = np.random.default_rng(0).uniform(0.7, 1.4, weights.shape[1]).astype(np.float32)
        # As calibration would, balance a channel whose tiny weights make up for a huge input.
        sizes = np.linalg.norm(weights, axis=0) / np.linalg.norm(weights, axis=0).max()
        scales *= np.where((sizes > 0) & (sizes < 0.02), sizes, 1)
        scales_file = self._save(f"{names[0]}.scales", scales) if self._format in LEVELS else "-"
        self._say("matrix", self._save(names[0], weights[::-1]), format, *grid, scales_file, "-")
        self._matrices[names] = *grid, format, scales
        return names[0]

    def _stored_matrix(self, names):
        slot = self._layout.matrices[names]
        order = slot.input_order and slot.input_order.within(self._memory)
        order_file = "-" if order is None else self._save(f"{names[0]}.order", order)
        checkpoint, grid = self._layout.model.checkpoint, (slot.panels, slot.columns // GROUP)
        moved = None if order is None else order.view(np.int32)[: checkpoint.tensors[names[0]].shape[1]]
        rows = np.concatenate([rows for _, rows in _source_rows(checkpoint, names, slot, moved)])
        scales = slot.input_scales and slot.input_scales.within(self._memory)
        scales_file = "-" if scales is None else self._save(f"{names[0]}.scales", scales)
        self._say(
            "matrix", self._save(names[0], rows[::-1]), slot.format.name, *grid, scales_file, order_file
        )
        self._matrices[names] = *grid, slot.format.name, scales, order
        return names[0]

    def _stacked(self, names, gated):
        return in_panel_order([self._read(name) for name in names], gated)

    def _save(self, name, values):
        values.tofile(self._folder / name)
        return name

    def _output(self, name, dtype, *leading):
        return np.fromfile(self._folder / "out" / str(name), dtype).reshape(*leading, -1)

    def _say(self, *words):
        self._lines.append(" ".join(map(str, words)) + "\n")
