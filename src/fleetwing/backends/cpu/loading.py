"""From a checkpoint to packed weights: out of the cache if they are there, else packed and cached.

A format that rounds activations needs a scale for each input channel, so that no channel drowns the others.
Calibration finds those. The model is packed with scales of 1 and generates about a thousand tokens, while
the size of every matrix's input is measured. Then it is packed again. That needs no data set and no
tokenizer, suits any language, and comes out the same every time. A model with no head reads random tokens.
"""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.base import warn_of_rounded
from fleetwing.backends.cpu._native import CPUContext, KVType
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.cpu.store import allocate_pool
from fleetwing.backends.cpu.weight_cache import PackedWeights, load_or_pack
from fleetwing.backends.cpu.weights import PerChannel, WeightLayout, pack_weights
from fleetwing.backends.step import BLOCK_TOKENS, SampleRequest, SampleResult, Step
from fleetwing.errors import format_size
from fleetwing.ir.cache_spec import FullAttentionSpec, RecurrentSpec
from fleetwing.ir.ops import AddEmbedding
from fleetwing.ir.program import Graph
from fleetwing.models import Model

CALIBRATION_SEQUENCES = 8
_BLOCKS = 2
CALIBRATION_ROWS = _BLOCKS * BLOCK_TOKENS  # the most in a step
_ROUNDS = 2
_SECONDS_BETWEEN_LOG_LINES = 5
# Keeps a channel that the text happened not to use from being given no precision at all.
_FLOOR = 0.01

log = logging.getLogger("fleetwing")


class Balancing(NamedTuple):
    """Calibrated input scales for a part of a split model, which cannot generate text to find its own."""

    name: str  # tells their packed weights from those of the whole model and of other layers
    scales: PerChannel


def load_weights(context: CPUContext, layout: WeightLayout, part: Balancing | None) -> PackedWeights:
    """The layout's memory, filled. A whole model is calibrated here, and a `part` brings its own scales."""
    _warn_of_widened(layout)
    if layout.quantization == "none":
        _warn_of_int8(layout)
    model, quantization = layout.model, layout.quantization
    # Formats and calibration depend on the kernels, so each instruction set has weights of its own.
    kind, scales = f"{quantization}-{layout.instruction_set}", part.scales if part else {}
    if model.is_tower_optional and not model.program.encoder:  # so that neither file replaces the other
        kind += "-text"
    digests = [xxhash.xxh3_64_digest(values.tobytes()) for values in scales.values()]

    def pack(memory: NDArray[np.uint8]) -> None:
        if quantization != "f16":
            log.info(
                "Packing the weights (quantization %s); later starts read them from the cache", quantization
            )
        advance = _progress("Packing", layout.size)
        weight_energies = pack_weights(context, layout, memory, scales, advance=advance)
        if not part and needs_calibration(layout):
            # The plain packing is good enough to show how large each channel's activations are.
            meter = ActivationMeter(context, model.program, layout, memory)
            run_calibration_text(model, meter.run)
            balanced = balancing_scales(meter.energies, weight_energies)
            advance = _progress(
                "Packing again, balanced", sum(layout.matrices[names].nbytes for names in balanced)
            )
            pack_weights(context, layout, memory, balanced, balanced.keys(), advance)

    details = model.config.as_dict(), layout.matrices, layout.vectors, digests
    return load_or_pack(model.checkpoint, f"{kind}-{part.name}" if part else kind, details, layout.size, pack)


def _progress(task: str, total: int) -> Callable[[int], None]:
    """A function to call with each amount that is done. It logs a line now and then."""
    done, started = 0, monotonic()
    logged_at = started

    def advance(amount: int) -> None:
        nonlocal done, logged_at
        done += amount
        if (now := monotonic()) - logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            logged_at, left = now, (now - started) * (total - done) / done
            log.info("%s: %d%%, about %d s left", task, 100 * done // total, left)

    return advance


def needs_calibration(layout: WeightLayout) -> bool:
    """Whether a format is rotated, and the model can generate text without another's features."""
    is_dependent = any(graph.feature_width for graph in layout.model.program.passes)
    return any(slot.format.is_rotated for slot in layout.matrices.values()) and not is_dependent


def _warn_of_widened(layout: WeightLayout) -> None:
    wide = (name for names, slot in layout.matrices.items() if slot.format.name == "f32" for name in names)
    if widened := [name for name in wide if name in layout.model.checkpoint.quantized]:
        log.warning(
            "No compact format holds the stored values of %d quantized tensors, such as %s, so they take 32 "
            "bits a weight. Quantization int8 or int4 would round them again, to be smaller and faster",
            *(len(widened), widened[0]),
        )


def _warn_of_int8(layout: WeightLayout) -> None:
    """Says which of the checkpoint's values were to be kept, and cannot be."""
    checkpoint = layout.model.checkpoint
    rounded = {names: slot.nbytes for names, slot in layout.matrices.items() if slot.format.is_rotated}
    unlike = [
        names
        for names in rounded
        if any(name in checkpoint.quantized for name in names)
        or len({checkpoint.tensors[name].dtype for name in names}) > 1
    ]
    if unlike:
        log.warning(
            "%d tensors, such as %s, are multiplied together with others, but no one compact format holds "
            "all their types, groups and column orders. So they are rounded to int8, and take %s of memory",
            *(sum(map(len, unlike)), unlike[0][0], format_size(sum(map(rounded.pop, unlike)))),
        )
    warn_of_rounded(checkpoint, rounded)


class ActivationMeter:
    """A model, or some of its layers, that sums the squares of each matrix's input as it runs steps."""

    def __init__(
        self, context: CPUContext, graph: Graph, layout: WeightLayout, weights: NDArray[np.uint8]
    ) -> None:
        # Windows are a setting of the run, and must not change the packed weights.
        graph = graph.with_cache(lambda spec: spec if graph.is_encoder_only else FullAttentionSpec())
        self._lowered = LoweredProgram(
            context,
            graph,
            layout,
            weights,
            max_rows=CALIBRATION_ROWS,
            kv_type=KVType.int8,
            keep_values=True,
        )
        self._tables, self._rows = calibration_tables(graph), 0
        for index, tables in enumerate(self._tables):
            allocate_pool([self._lowered], index, np.size(tables))
        matrices = graph.tensors("matrix")
        self._operands = [(part, m.operand) for m in matrices if m.operand for part in layout.stacks[m.names]]
        self.energies = {names: np.zeros(x.width) for names, x in self._operands}

    def run(self, step: Step) -> list[SampleResult]:
        tables = [own[: len(step.context_lengths)] for own in self._tables]
        sampled, self._rows = self._lowered.run(replace(step, block_tables=tables)), len(step.token_ids)
        for names, x in self._operands:
            rows = len(step.samples) if x.selected else self._rows
            self.energies[names] += np.square(self._lowered.arrays[x][:rows, : x.width]).sum(axis=0)
        return sampled

    def output(self) -> NDArray[np.float32]:
        """The first tap of the last step: what these layers pass on."""
        return self._lowered.taps(self._rows)[0]


def calibration_tables(graph: Graph) -> list[list[list[int]]]:
    """The block tables with which a graph runs the text. Each sequence has blocks of its own."""
    widths = (1 if isinstance(spec, RecurrentSpec) else _BLOCKS for spec in graph.cache_groups)
    return [np.arange(CALIBRATION_SEQUENCES * width).reshape(-1, width).tolist() for width in widths]


def run_calibration_text(model: Model, run: Callable[[Step], list[SampleResult]]) -> None:
    """Calls `run` with each step of the same text every time. That adds the block tables."""
    if model.program.head:
        _generate_text(model.vocab_size, run)
    else:
        _read_random_texts(model, run)


def _read_random_texts(model: Model, run: Callable[[Step], list[SampleResult]]) -> None:
    """Texts of several lengths, for a model that cannot write any.

    The rows of the special tokens around a text have the largest outliers. BERT's config does not name them.
    """
    uniform, config, size = random.Random(0).random, model.config.as_dict(), model.vocab_size

    def special(keys: tuple[str, str], berts: int) -> int:
        named = (id for key in keys if isinstance(id := config.get(f"{key}_token_id"), int))
        return next(named, berts) % size

    first, last = special(("cls", "bos"), 101), special(("sep", "eos"), 102)
    added = (op.table for op in model.program.ops_of(AddEmbedding) if op.by == "position")
    most = min((model.checkpoint.tensors[table].shape[0] for table in added), default=CALIBRATION_ROWS)
    for length in (4, 8, 16, 32, CALIBRATION_ROWS) * 10:
        words = [int(size * (0.01 + 0.2 * uniform())) for _ in range(min(length, most) - 2)]
        run(Step([first, *words, last], [0, len(words) + 2], [len(words) + 2], []))


def _generate_text(vocab_size: int, run: Callable[[Step], list[SampleResult]]) -> None:
    count = CALIBRATION_SEQUENCES
    rows = range(count)
    uniform, advance = random.Random(0).random, _progress("Calibrating", _ROUNDS * _BLOCKS * BLOCK_TOKENS)
    for _ in range(_ROUNDS):
        # Tokenizers give common words low ids.
        tokens = [int(vocab_size * (0.01 + 0.1 * uniform())) for _ in rows]
        for length in range(1, _BLOCKS * BLOCK_TOKENS + 1):
            samples = [SampleRequest(row, temperature=1.0, top_p=0.98, uniform=uniform()) for row in rows]
            sampled = run(Step(tokens, [*rows, count], [length] * count, [], samples))
            tokens = [max(each.token, 0) for each in sampled]
            advance(1)


def balancing_scales(activations: PerChannel, weights: PerChannel) -> PerChannel:
    """What to multiply each input channel by, and to divide its weights by.

    After the rotation, a row's rounding noise is proportional to the energy of its inputs times that
    of its weights. That product is least when each channel's energy is the same on both sides.
    """
    scales = {}
    for names in activations.keys() & weights.keys():
        ratio = _floored(weights[names]) / _floored(activations[names])
        if np.isfinite(ratio).all():
            scales[names] = np.sqrt(np.sqrt(ratio))
    return scales


def _floored(energy: NDArray[np.float64]) -> NDArray[np.float64]:
    return energy / (float(np.median(energy)) + 1e-6 * float(energy.mean()) + 1e-30) + _FLOOR
