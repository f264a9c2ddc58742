"""Runs the steps of one Graph: one copy to the card, one recorded graph of launches, and one copy back."""

import logging
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.cuda.adapters import CUDAAdapters
from fleetwing.backends.cuda.checks import StepLimits, check_step, require
from fleetwing.backends.cuda.device import CUDADevice, CUDAGraph, Event, StagingBuffer, StagingRing
from fleetwing.backends.cuda.linear import LOGIT_ROWS, ROW_CLASSES
from fleetwing.backends.cuda.lowering import LoweredGraph, ModelResources
from fleetwing.backends.cuda.profiling import OPERANDS
from fleetwing.backends.cuda.sampler import CUDASampler
from fleetwing.backends.cuda.samples import SampleRecords
from fleetwing.backends.cuda.sizes import bucket, ceil_div, power_of_two
from fleetwing.backends.cuda.staging import StagedStep, Stager, StepShape, sections
from fleetwing.backends.cuda.store import KV_BITS, CUDABlockStore, KVLayout, cache_layout, encoder_layout
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.step import (
    BLOCK_TOKENS,
    NO_ADAPTER,
    KVGroup,
    SampleRequest,
    SampleResult,
    Step,
    encoder_step,
    in_order,
    split_sources,
)
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.ir.ops import Embed, Input, Linear, Overlay
from fleetwing.ir.program import Graph, Program
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")

_OUTSTANDING_STEPS = 2
_MOST_RECORDINGS = 128


class Launch(NamedTuple):
    letter: StagingBuffer
    done: Event


class GraphExecutor:
    """A Shape is launched kernel by kernel the first time, which compiles them, and recorded the second."""

    def __init__(
        self,
        shared: ModelResources,
        graph: Graph,
        layout: KVLayout,
        rows: int,
        vocab_map: Sequence[int] | None = None,
    ) -> None:
        self._shared, self._device, self._graph, self._layout = shared, shared.device, graph, layout
        self._rows = bucket(rows)
        self.lowered = LoweredGraph(shared, graph, layout, self._rows, self._rows)
        matrices = shared.weights.matrices
        tables = (matrices[(op.table,)].height for op in graph.body if isinstance(op, Embed))
        limits = StepLimits(
            rows=rows,
            tokens=min(tables, default=2**31),
            logits=graph.head.output.width if isinstance(graph, Program) else 0,
            groups=len(layout.groups),
            feature_width=_columns_read(graph, Input),
            overlay_width=_columns_read(graph, Overlay),
        )
        self.stager = Stager(limits, self.lowered.attending.tiling, layout.groups, vocab_map)
        self._mailbox = StagingRing(self._device, _OUTSTANDING_STEPS)
        self._recordings: OrderedDict[StepShape, CUDAGraph] = OrderedDict()
        self._launched: set[StepShape] = set()
        self._can_record = True

    @property
    def nbytes(self) -> int:
        """Without any pool, and with room for its features to arrive."""
        return self.lowered.nbytes + 4 * self._rows * self.stager.limits.feature_width

    def bind(self, pools: Sequence[torch.Tensor]) -> None:
        self._forget()
        self.lowered.attending.pools = pools

    def adapt(self) -> None:
        """Call it after the adapters change."""
        self._forget([shape for shape in self._recordings if shape.adapted])
        self.lowered.adapt()

    def run(self, staged: StagedStep) -> Launch:
        shape, mailbox, answer_at = staged.shape, self._mailbox, staged.samples.answer_at
        words = mailbox.words
        letter = mailbox.blank(answer_at.stop)
        if mailbox.words is not words:
            self._forget()
        if shape.samples > self.lowered.samples:  # Many choices can share a row.
            pools = self.lowered.attending.pools
            samples = power_of_two(shape.samples)
            self.lowered = LoweredGraph(self._shared, self._graph, self._layout, self._rows, samples)
            self.bind(pools)
        staged.write(letter.words, sections(shape, self.stager.limits))
        mailbox.send(letter, answer_at.start)
        if recording := self._recordings.get(shape) or self._record(shape):
            self._recordings.move_to_end(shape)
            recording.replay()
        else:
            self._launch(shape)
            self._launched.add(shape)
        return Launch(letter, mailbox.seal(letter, answer_at))

    def taps(self, rows: int) -> list[NDArray[np.float32]]:
        """Of a folded tap, the rows that so many tokens fill."""
        buffers = self.lowered.buffers
        return [self._device.download(buffers[tap][: rows // tap.fold]) for tap in self._graph.taps]

    def _launch(self, shape: StepShape) -> None:
        words = self._mailbox.words
        views = {name: words[place] for name, place in sections(shape, self.stager.limits).items()}
        self.lowered.launch(shape, views | {"words": words})

    def _record(self, shape: StepShape) -> CUDAGraph | None:
        if not (self._can_record and shape in self._launched):
            return None
        try:
            recording = self._device.capture(lambda: self._launch(shape))
        except RuntimeError as error:
            logger.warning("Cannot capture a CUDA graph, so steps will be slower: %s", error)
            self._can_record = False
            return None
        if len(self._recordings) == _MOST_RECORDINGS:
            self._forget([next(iter(self._recordings))])
        self._recordings[shape] = recording
        return recording

    def _forget(self, shapes: list[StepShape] | None = None) -> None:
        """A recording holds addresses, so it must go when any of them changes. It may still be running."""
        self._device.finish()
        for shape in list(self._recordings) if shapes is None else shapes:
            del self._recordings[shape]
        # Other adapters or buffers can mean other kernels, which cannot be loaded during a capture.
        self._launched = set(self._recordings)


def _columns_read(graph: Graph, kind: type[Input | Overlay]) -> int:
    return max((op.start + op.output.width for op in graph.body if isinstance(op, kind)), default=0)


# MERGED: Some layers of a model, or all, on a card, with their KV pools and adapters.


WARM_BATCHES, WARM_PROMPTS = (1, 2, 4, 8, 16, 32, 64), ROW_CLASSES
_USUAL_ENCODER_ROWS = 4096  # An encoder takes memory only while it runs, and room for so many is left free.


@dataclass(slots=True)
class RunningStep:
    samples: SampleRecords
    started: Event
    sent: Launch

    def result(self) -> list[SampleResult]:
        return self.samples.read(self.sent.letter.answer())

    @property
    def device_seconds(self) -> float:
        """By the card's own clock. It is known once the result is."""
        return self.started.elapsed_time(self.sent.done) / 1000


class CUDAStage:
    def __init__(
        self,
        device: CUDADevice,
        weights: CUDAWeights,
        graph: Graph,
        source: Graph | None,
        config: EngineConfig,
        encoder: Graph | None = None,
        vocab_map: Sequence[int] | None = None,
    ) -> None:
        self.device, self._encoder_graph = device, encoder
        self._layout = layout = cache_layout(graph, source, KV_BITS[_kv_dtype(config)])
        head = graph.head if isinstance(graph, Program) else None
        vocab_map = vocab_map if head else None
        self._has_head, self._is_mapped = bool(head), bool(vocab_map)
        sampler = CUDASampler(device, head.output.width if head else 1, vocab_map)
        adapters = CUDAAdapters(device, [each for each in (graph, source, encoder) if each], weights)
        self._shared = shared = ModelResources(device, weights, adapters, sampler)
        self._body = GraphExecutor(shared, graph, layout, config.max_step_tokens, vocab_map)
        self._source = GraphExecutor(shared, source, layout, config.max_step_tokens) if source else None
        self._encoder_bytes = self._encoder(_USUAL_ENCODER_ROWS).nbytes if encoder else 0
        self._pools: CUDABlockStore | None = None
        self._blocks = [0] * len(layout.groups)
        self._last_samples = 0
        self.kv_groups: Sequence[KVGroup] = layout.groups
        self.scratch_bytes = sampler.nbytes + self._encoder_bytes + sum(each.nbytes for each in self._runners)

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        self._pools = None
        for runner in self._runners:
            runner.bind([])
        with _room_for("The KV cache", "Ask for less with memory, kv_cache_tokens or max_model_len"):
            self._pools, self._blocks = CUDABlockStore(self.device, self._layout, blocks), list(blocks)
        for runner in self._runners:
            runner.bind(self._pools.memory)
        self._warm_up()

    def _warm_up(self) -> None:
        """Compiles the usual kernels and records the graphs for decoding, with steps that are all padding."""
        logger.info("Preparing the GPU's kernels; Triton compiles them on the first start with a model")
        stager = self._body.stager
        most = bucket(stager.limits.rows)
        decoding = [StepShape(rows, samples=rows, narrow=rows) for rows in WARM_BATCHES if rows <= most]
        prefills = [
            StepShape(min(rows, most), 1, narrow=1, wide=1, has_paths=rows == 16) for rows in WARM_PROMPTS
        ]
        for shape in (*decoding, *decoding, *prefills):
            samples = shape.samples if self._has_head else 0
            self._body.run(stager.blank(shape._replace(samples=samples, is_reduced=self._is_mapped)))
        self.device.finish()

    def run(self, sources: Step | None, answers: Step | None) -> list[SampleResult]:
        return self.start(sources, answers).result()

    def start(self, sources: Step | None, answers: Step | None) -> RunningStep:
        """Takes a step as `split_sources` gives it, and does not wait."""
        parts = zip((self._source, self._body), (sources, answers), strict=True)
        staged = []
        for runner, part in parts:
            if runner and part:
                check_step(part, runner.stager.limits, self._shared.adapters, self._last_samples)
                staged.append((runner, runner.stager.stage(part, self._blocks)))
        require(staged, "this model has no source")
        self._kv.flush()
        started = self.device.mark(timed=True)
        for runner, each in staged:
            sent = runner.run(each)
            self._kv.note(sent.done, each.touched)
        self._last_samples = len(answers.samples) if answers else 0
        return RunningStep(each.samples, started, sent)

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        step = encoder_step(input, adapter)
        with _room_for(
            f"An input of {input.rows} rows to the encoder", "Lower max_image_tokens or kv_cache_tokens"
        ):
            runner = self._encoder(input.rows)
            check_step(step, runner.stager.limits, self._shared.adapters, last_samples=0)
            runner.run(runner.stager.stage(step, [len(step.block_tables[0][0])], input.segments))
        return in_order(runner.taps(input.rows), input)

    def encoding_bytes(self, tokens: int) -> int:
        """About what an output of so many tokens takes beyond the room that scratch leaves for it."""
        rows = tokens * self._encoder_graph.taps[0].fold if self._encoder_graph else 0
        return max(rows - _USUAL_ENCODER_ROWS, 0) * self._encoder_bytes // _USUAL_ENCODER_ROWS

    def taps(self, rows: int) -> NDArray[np.float32]:
        return np.concatenate(self._body.taps(rows), axis=1)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._kv.copy_block(group, source, target, tokens)

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._kv.move_slots(group, table, moves)

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._kv.export_blocks(group, blocks)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._kv.import_blocks(group, blocks, data)

    def add_adapter(self, slot: int, adapter: Adapter) -> None:
        with _room_for("The adapter", "Unload another, or make room with kv_cache_tokens"):
            self._shared.adapters.load(slot, adapter)
            try:
                self._adapt()
            except torch.OutOfMemoryError:
                self.remove_adapter(slot)
                raise

    def remove_adapter(self, slot: int) -> None:
        self._shared.adapters.unload(slot)
        self._adapt()

    def close(self) -> None:
        """Gives back the memory, even if someone still holds this object."""
        try:
            self.device.finish()
        finally:
            for name in ("_body", "_source", "_pools", "_shared"):
                vars(self).pop(name, None)
        self.device.give_back()

    @property
    def _runners(self) -> list[GraphExecutor]:
        return [runner for runner in (self._source, self._body) if runner]

    @property
    def _kv(self) -> CUDABlockStore:
        assert self._pools is not None
        return self._pools

    def _adapt(self) -> None:
        for runner in self._runners:
            runner.adapt()

    def _encoder(self, rows: int) -> GraphExecutor:
        assert self._encoder_graph is not None
        layout = encoder_layout(self._encoder_graph)
        runner = GraphExecutor(self._shared, self._encoder_graph, layout, rows)
        size = ceil_div(rows, BLOCK_TOKENS), layout.groups[0].block_bytes
        runner.bind([self.device.empty(*size, dtype=torch.uint8)])
        return runner


def settings_of(model: Model, config: EngineConfig, device: CUDADevice) -> dict[str, str | int]:
    quant_method = model.checkpoint.quant_method
    return {
        "device": "cuda",
        "card": device.name,
        "quantization": "none" if config.quantization == "auto" else config.quantization,
        **({"stored_as": quant_method} if quant_method else {}),
        "kv_dtype": _kv_dtype(config),
    }


def room_for_model(config: EngineConfig) -> AbstractContextManager[None]:
    smaller = "" if config.quantization == "int4" else ', a smaller quantization such as "int4"'
    return _room_for("The model", f'Use a card with more free memory{smaller}, or device="cpu"')


def _kv_dtype(config: EngineConfig) -> str:
    return "fp16" if config.kv_dtype == "auto" else config.kv_dtype


@contextmanager
def _room_for(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{what} does not fit the GPU's free memory. {advice}") from error


# MERGED: The Backend verbs on an NVIDIA GPU.


class CUDARunner(CUDAStage):
    overlaps = True
    encodes_concurrently = False
    attention_format = "f16"

    def __init__(self, model: Model, config: EngineConfig, device: CUDADevice) -> None:
        self.program = program = model.program
        self.device_memory = device
        with room_for_model(config):
            weights = CUDAWeights(device, model, config.quantization, program.graphs)
            super().__init__(
                device, weights, program, program.source, config, program.encoder, model.vocab_map
            )
            digest = weights.load()
        self.weight_bytes = weights.nbytes
        self.settings = settings_of(model, config, device)
        covered = digest, self.settings["kv_dtype"], program
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr(covered).encode())

    def step(self, step: Step) -> RunningStep:
        return self.start(*split_sources(step))

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs the step, and gives the whole row of logits of each row that its draws name."""
        samples = {sample.row: SampleRequest(sample.row, in_prompt=True) for sample in step.samples}
        require(len(samples) <= LOGIT_ROWS, f"logits are kept for at most {LOGIT_ROWS} draws")
        self.step(replace(step, samples=list(samples.values()))).result()
        return self.device.download(
            self._shared.sampler.logits[: len(samples), : self.program.head.output.width]
        )

    def matrix_of(self, op: Linear) -> tuple[int, str]:
        """Levels are widened before they are multiplied, so the arithmetic is that of the operands."""
        matrix = self._shared.weights.matrices[op.weights]
        return matrix.nbytes, next(name for name, dtype in OPERANDS.items() if dtype is matrix.operand)

    def load_adapter(self, adapter: Adapter) -> int:
        slot = self._shared.adapters.free_slot()
        self.add_adapter(slot, adapter)
        return slot

    def unload_adapter(self, slot: int) -> None:
        self.remove_adapter(slot)
