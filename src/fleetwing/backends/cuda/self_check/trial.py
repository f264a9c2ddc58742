"""Runs a probe on the GPU and on the reference back end, and gives a verdict."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import accumulate
from subprocess import CalledProcessError
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.runner import CUDARunner
from fleetwing.backends.cuda.self_check.oracle import UNBALANCED, open_oracle
from fleetwing.backends.cuda.self_check.probes import (
    TOKENS,
    AttentionProbe,
    OpProbe,
    ProductProbe,
    SamplingProbe,
)
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.reference.sampling import sample
from fleetwing.backends.sizes import ceil_div
from fleetwing.backends.step import BLOCK_TOKENS, NO_ADAPTER, LogitEdits, SampleRequest, Snapshot, Step
from fleetwing.config import EngineConfig
from fleetwing.errors import FleetwingError
from fleetwing.ir.ops import Linear
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter, LoRAFactors

_NEIGHBOUR_ROWS, _MEDIA_ROWS = 5, 12
_WIDE_ROWS = 17  # the fewest that attention takes in wide tiles
_LONE_STEPS = 3  # One is launched kernel by kernel, one is recorded as a graph, and one only replays that.
_LOGPROB_BOUND = 0.001
_LONGEST_REASON = 300
_PASSING_ERRORS = torch.OutOfMemoryError, MemoryError, OSError, CalledProcessError, FleetwingError
_PASSING_WORDS = re.compile(r"out of memory|bad_alloc|allocate memory|busy or unavailable|No space|code -9\b")


class Verdict(NamedTuple):
    """How a probe went. It is "undecided" if the cause may pass, as a lack of memory does."""

    outcome: Literal["passed", "failed", "undecided"]
    detail: str = ""


class _Mismatch(Exception):
    """A result that is wrong, from kernels that ran to their end."""


def try_probes(device: CUDADevice, probes: Iterable[OpProbe]) -> Iterator[Verdict]:
    """A verdict for each in turn. It stops after an error, which can leave the GPU unusable for a process."""
    for probe in probes:
        try:
            verdict = Verdict("passed", f"within {_try(device, probe):.2g} of the reference")
        except _Mismatch as error:
            verdict = Verdict("failed", str(error))
        except Exception as error:
            may_pass = isinstance(error, _PASSING_ERRORS) or _PASSING_WORDS.search(str(error))
            yield Verdict("undecided" if may_pass else "failed", _described(error))
            return
        yield verdict


def _described(error: BaseException) -> str:
    """The first cause, as Triton wraps it in an excerpt of each function on the way."""
    while error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(text.split())}"[:_LONGEST_REASON]


def _try(device: CUDADevice, probe: OpProbe) -> float:
    """Gives the largest error of a row."""
    device, model, (quantization, kv_dtype) = copy.copy(device), probe.model(), probe.formats
    device.is_on_trial = True
    rows = probe.rows + _NEIGHBOUR_ROWS
    config = EngineConfig.resolve(quantization=quantization, kv_dtype=kv_dtype, max_step_tokens=rows)
    with closing(device.open_parts(model, config, [model.program], balancing=UNBALANCED)[0]) as runner:
        rotated = [names for names, matrix in runner.resources.weights.matrices.items() if matrix.rotation]
        with closing(open_oracle(probe, rotated)) as reference:
            if isinstance(probe, SamplingProbe):
                return _try_sampling(probe, runner, reference, model.vocab_map)
            if isinstance(probe, AttentionProbe) and probe.mask in ("segment", "cross"):
                return _try_as_encoder(probe, runner, reference)
            return _try_op(probe, runner, reference)


def _output(runner: CUDARunner | ReferenceRunner, step: Step) -> NDArray[np.float32]:
    runner.step(step).result()
    return runner.taps(len(step.token_ids))


def _try_op(probe: OpProbe, runner: CUDARunner, reference: ReferenceRunner) -> float:
    """Runs a sequence beside a short one. Its last rows then run in a tree and alone, on a copied cache."""
    groups, length, random = runner.store.groups, probe.rows, np.random.default_rng(0)
    tokens = random.integers(0, TOKENS, _NEIGHBOUR_ROWS + length).tolist()
    count = ceil_div(length, BLOCK_TOKENS)
    beside, own, copied = [0], list(range(count, 0, -1)), list(range(count + 1, 2 * count + 1))
    sizes, kept = [_NEIGHBOUR_ROWS, length], length - _LONE_STEPS
    last = range(len(tokens) - _LONE_STEPS, len(tokens))
    batch = Step(tokens, [0, *accumulate(sizes)], sizes, [[beside, own]] * len(groups))
    probe.add_media(batch, range(last.start - _MEDIA_ROWS, last.start), random)
    if runner.program.recurrent_ops:
        batch.snapshots = [[], [Snapshot(kept, copied[0])]]
    for each in runner, reference:
        each.store.allocate([1 + 2 * count] * len(groups))
        if isinstance(probe, ProductProbe) and probe.adapter:
            batch.adapters = [NO_ADAPTER, each.load_adapter(_adapter(runner.program.ops_of(Linear)[0]))]

    # With one processor the batch gets a large model's widest tiles, and so other instructions than one row.
    processors, runner.device.processors = runner.device.processors, 1
    together = _output(runner, batch)
    runner.device.processors = processors
    error = _compare(together, _output(reference, batch), probe.bound)

    if runner.program.is_encoder_only:
        alone = [(batch.take([range(_NEIGHBOUR_ROWS), range(0)]), together[:_NEIGHBOUR_ROWS])] * _LONE_STEPS
    else:
        if runner.program.attention_groups:
            for start, source, target in zip(range(0, kept, BLOCK_TOKENS), own, copied, strict=False):
                runner.store.copy_block(0, source, target, min(kept - start, BLOCK_TOKENS))
        alone = [(batch.take([range(0), range(row, row + 1)]), together[row : row + 1]) for row in last]
        for step, _ in alone:
            step.block_tables, step.snapshots, step.shifts = [[copied]] * len(groups), [], None
        if groups:
            _try_tree(runner, tokens[_NEIGHBOUR_ROWS:], [beside, copied], together[_NEIGHBOUR_ROWS:])
    for step, expected in alone:
        _require_same_bits(_output(runner, step), expected)
    return error


def _try_tree(
    runner: CUDARunner, tokens: list[int], tables: list[list[int]], expected: NDArray[np.float32]
) -> None:
    """Runs a sequence's start anew, beside a draft tree in which one path is the sequence's end."""
    parents, path, kept = [-1, -1, 0, 1, 3], [1, 3, 4], len(tokens) - _LONE_STEPS
    nodes = np.arange(len(parents))
    nodes[path] = tokens[kept:]
    step = Step(
        [*tokens[:_WIDE_ROWS], *nodes.tolist()],
        [0, _WIDE_ROWS, _WIDE_ROWS + len(nodes)],
        [_WIDE_ROWS, kept + len(nodes)],
        [tables],
        trees=[[], parents],
    )
    start, tree = np.split(_output(runner, step), [_WIDE_ROWS])
    _require_same_bits(start, expected[:_WIDE_ROWS], "beside a tree")
    _require_same_bits(tree[path], expected[kept:], "in a tree")


def _try_as_encoder(probe: AttentionProbe, runner: CUDARunner, reference: ReferenceRunner) -> float:
    """Runs one input, whose rows see their segment or a source. Then some of its rows run alone."""
    length, random, few = probe.rows, np.random.default_rng(0), _NEIGHBOUR_ROWS
    tokens, keys = random.integers(0, TOKENS, length).tolist(), (length - 2) * (probe.mask == "cross")
    given = EncoderInput(token_ids=tokens, segments=[0, few, 100, length], keys=keys)
    step = Step.for_encoder(given, NO_ADAPTER)
    probe.add_media(step, range(_MEDIA_ROWS), random)
    for each in runner, reference:
        each.store.allocate([ceil_div(length, BLOCK_TOKENS)])
    together = _output(runner, step)
    error = _compare(together, _output(reference, step), probe.bound)
    first = step.take([range(few)])
    first.segments = step.segments[:2]
    _require_same_bits(_output(runner, first), together[:few])
    return error


def _adapter(op: Linear) -> Adapter:
    random, rank = np.random.default_rng(0), 24  # two steps of ranks, and the second is padded

    def factor(height: int, width: int) -> NDArray[np.float32]:
        return random.standard_normal((height, width), np.float32) / np.float32(width**0.5)

    return Adapter(
        {op.modules[1]: LoRAFactors(factor(rank, op.input.width), factor(op.output.width, rank))}, b""
    )


def _try_sampling(
    probe: OpProbe, runner: CUDARunner, reference: ReferenceRunner, vocab_map: tuple[int, ...] | None
) -> float:
    """The reference samples from the GPU's own logits, so the tokens must be equal."""
    ids = np.arange(0, SamplingProbe.vocab_size, 3, dtype=np.int32)
    allowed = np.full(ceil_div(SamplingProbe.vocab_size, 32), 0x5555_0F0F, np.int32)
    edits = LogitEdits(ids, 1.5, ids[1::2], np.full(len(ids) // 2, 2, np.float32), allowed)
    requests = [
        SampleRequest(0, logprobs=3),
        SampleRequest(1, temperature=1.0, uniform=0.97, logprobs=0),
        SampleRequest(2, temperature=0.7, top_k=40, top_p=0.9, uniform=0.6, logprobs=0),
        SampleRequest(3, temperature=1.3, min_p=0.3, uniform=0.4, logprobs=0, candidates=4, edits=edits),
    ]
    rows = len(requests)
    step = Step(list(range(rows)), [0, rows], [rows], [], requests)
    for each in runner, reference:
        each.store.allocate([])
    results = runner.step(step).result()
    logits = runner.device.download(runner.resources.sampler.logits[:rows, : SamplingProbe.vocab_size])
    computed = np.isin(np.arange(SamplingProbe.vocab_size), vocab_map or (), invert=not vocab_map)
    logits[:, ~computed] = 0
    error = _compare(logits, reference.logits(step) * computed, probe.bound)
    for request, got in zip(requests, results, strict=True):
        pair = got, sample(logits[request.row], request, vocab_map)
        tokens = [[each.token, *(entry[0] for entry in (*each.top, *each.candidates))] for each in pair]
        if tokens[0] != tokens[1]:
            raise _Mismatch(f"it chose the tokens {tokens[0]}, and the reference {tokens[1]}")
        if not (distance := abs(pair[0].logprob - pair[1].logprob)) <= _LOGPROB_BOUND:
            raise _Mismatch(f"a log-probability is {distance:.2g} from the reference's")
    lone = runner.step(step.take([range(1, 2)])).result()[0]
    _require_same_bits(np.array(lone[:2], np.float32), np.array(results[1][:2], np.float32))
    return error


def _compare(got: NDArray[np.float32], expected: NDArray[np.float32], bound: float) -> float:
    with np.errstate(all="ignore"):
        error = float(np.max(np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    if not error <= bound:
        raise _Mismatch(f"a row's relative error is {error:.2g}, where the reference allows {bound}")
    return error


def _require_same_bits(alone: NDArray[np.float32], together: NDArray[np.float32], how: str = "alone") -> None:
    if not np.array_equal(alone, together):
        distance = np.abs(alone - together).max()
        raise _Mismatch(f"a row {how} is not bit-identical to itself in a batch, but {distance:.2g} away")
