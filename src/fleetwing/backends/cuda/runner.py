"""The CUDA back end. A step is one copy to the GPU, one CUDA graph of launches, and one copy back.

Nothing waits for the GPU until a result is asked for, so the engine plans the next step meanwhile.
"""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.cuda import CUDAGraph, Event
from xxhash import xxh3_128_hexdigest

from fleetwing.backends.base import ModelRunner, choose_slot
from fleetwing.backends.cuda.adapters import CUDAAdapters
from fleetwing.backends.cuda.device import CUDADevice, StagingBuffer, StagingRing, exclusive, room_for
from fleetwing.backends.cuda.linear import LOGIT_ROWS, ROW_CLASSES
from fleetwing.backends.cuda.lowering import LoweredGraph, ModelResources
from fleetwing.backends.cuda.profiling import OPERANDS
from fleetwing.backends.cuda.sampler import CUDASampler, SampleRecords
from fleetwing.backends.cuda.staging import StagedStep, Stager, StepLimits, StepShape, bucket, sections
from fleetwing.backends.cuda.store import CUDABlockStore, KVLayout, cache_layout, encoder_layout
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.sizes import ceil_div, power_of_two
from fleetwing.backends.step import BLOCK_TOKENS, BODY, SampleRequest, SampleResult, Step
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.ir.ops import AddEmbedding, Attention
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")

WARM_BATCHES, WARM_PROMPTS = (1, 2, 4, 8, 16, 32, 64), ROW_CLASSES
_USUAL_ENCODER_ROWS = 4096  # An encoder takes memory only while it runs, and room for so many is left free.
_OUTSTANDING_STEPS, _OUTSTANDING_REPLAYS = 2, 2
_MOST_RECORDINGS = 128


@dataclass(slots=True)
class RunningStep:
    """The handle of a step that is queued on the GPU."""

    samples: SampleRecords
    started: Event
    buffer: StagingBuffer  # that the results come back in
    done: Event

    def result(self) -> list[SampleResult]:
        return self.samples.read(self.buffer.answer())

    @property
    def device_seconds(self) -> float:
        return float(self.started.elapsed_time(self.done)) / 1000


class CUDARunner(ModelRunner):
    """A runner that queues its steps on a GPU.

    It takes its buffers before it loads `weights`, so that a model that does not fit is refused at once.
    """

    overlaps = True
    encodes_concurrently = False
    attention_format = "f16"
    device: CUDADevice

    def __init__(
        self, device: CUDADevice, model: Model, program: Graph, config: EngineConfig, weights: CUDAWeights
    ) -> None:
        self.device, self.program, settings = device, program, device.settings(model, config)
        layout = cache_layout(program, str(settings["kv_dtype"]))
        vocab_size, vocab_map = (program.head.output.width, model.vocab_map) if program.head else (1, None)
        sampler = CUDASampler(device, vocab_size, vocab_map)
        adapters = CUDAAdapters(device, program.graphs, weights)
        self.resources = resources = ModelResources(device, weights, adapters, sampler)
        self._passes = {
            graph.name: GraphExecutor(
                resources, graph, layout, config.max_step_tokens, decodes=bool(model.program.head)
            )
            for graph in program.passes
        }
        self._encoder_bytes = self._encoder(_USUAL_ENCODER_ROWS).nbytes if program.encoder else 0
        self._last_samples = 0
        self._check_adapters = cache(partial(device.check, config, model, has_adapters=True))
        self.weight_bytes = weights.nbytes
        self.scratch_bytes = sampler.nbytes + self._encoder_bytes
        self.scratch_bytes += sum(each.nbytes for each in self._passes.values())
        fingerprint = xxh3_128_hexdigest(repr((weights.load(), settings["kv_dtype"], program)).encode())
        self._kv = CUDABlockStore(device, layout, list(self._passes.values()), fingerprint)
        super().__init__(device, program, self._kv, settings)

    def open_beside(self, model: Model, config: EngineConfig) -> "CUDARunner":
        return self.device.open_parts(model, config, [model.program], lender=self.resources.weights)[0]

    def run(self, parts: Mapping[str, Step]) -> RunningStep:
        blocks, slots = self._kv.block_counts, self.resources.adapters.loaded
        staged = []  # Every part is checked before any is launched.
        for name, part in parts.items():
            executor = self._passes[name]
            staged.append((executor, executor.stager.stage(part, blocks, slots, self._last_samples)))
        self._kv.flush()
        started = self.device.mark(timed=True)
        for executor, each in staged:
            buffer, done = executor.run(each)
            self._kv.note(done, each.touched)
            self._kv.trees = each.trees or self._kv.trees
        self._last_samples = len(part.samples)
        return RunningStep(each.samples, started, buffer, done)

    def run_encoder(self, step: Step) -> NDArray[np.float32]:
        rows = len(step.token_ids)
        with room_for(f"An input of {rows} rows to the encoder", "Lower max_image_tokens or kv_cache_tokens"):
            executor, slots = self._encoder(rows), self.resources.adapters.loaded
            executor.run(executor.stager.stage(step, [len(step.block_tables[0][0])], slots))
        return executor.taps(rows)

    def encoding_bytes(self, tokens: int) -> int:
        """An estimate, in proportion to the room that the scratch leaves for an input of the usual size."""
        rows = tokens * self.program.encoder.taps[0].fold if self.program.encoder else 0
        return max(rows - _USUAL_ENCODER_ROWS, 0) * self._encoder_bytes // _USUAL_ENCODER_ROWS

    def taps(self, rows: int) -> NDArray[np.float32]:
        return self._passes[BODY].taps(rows)

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs the step, and gives the whole row of logits of each row that its samples name."""
        samples = {sample.row: SampleRequest(sample.row, in_prompt=True) for sample in step.samples}
        if len(samples) > LOGIT_ROWS:
            raise ValueError(f"logits are kept for at most {LOGIT_ROWS} samples")
        self.step(replace(step, samples=list(samples.values()))).result()
        width = self._passes[BODY].stager.limits.logits
        return self.device.download(self.resources.sampler.logits[: len(samples), :width])

    def matrix_of(self, names: tuple[str, ...]) -> tuple[int, str]:
        """The bytes of a matrix, and the format of its arithmetic, to which levels are widened."""
        matrix = self.resources.weights.matrices[names]
        return matrix.nbytes, next(name for name, dtype in OPERANDS.items() if dtype is matrix.operand)

    def load_adapter(self, adapter: Adapter, slot: int | None = None) -> int:
        slot = choose_slot(slot, self.resources.adapters.loaded)
        try:
            self._check_adapters()
        except ConfigError as error:
            raise ConfigError(
                f"The adapter cannot be loaded, though the model still runs. {error}"
            ) from error
        with room_for("The adapter", "Unload another, or make room with kv_cache_tokens"):
            self.resources.adapters.load(slot, adapter)
            try:
                self._adapt()
            except torch.OutOfMemoryError:
                self.unload_adapter(slot)
                raise
        return slot

    def unload_adapter(self, slot: int) -> None:
        self.resources.adapters.unload(slot)
        self._adapt()

    def close(self) -> None:
        try:
            self.device.finish()
        finally:
            with exclusive:  # Its graphs go now, and not whenever a collection runs, perhaps in a capture.
                for executor in self._passes.values():
                    executor.drop_recordings()
                super().close()
                self._passes = {}
                vars(self).pop("resources", None)
        self.device.give_back()

    def _adapt(self) -> None:
        for executor in self._passes.values():
            executor.adapt()

    def _encoder(self, rows: int) -> "GraphExecutor":
        """An executor for one input of so many rows, with a pool of its own."""
        assert self.program.encoder is not None
        layout = encoder_layout(self.program.encoder)
        executor = GraphExecutor(self.resources, self.program.encoder, layout, rows)
        size = ceil_div(rows, BLOCK_TOKENS), layout.groups[0].block_bytes
        executor.bind([self.device.empty(*size, dtype=torch.uint8)])
        return executor


class GraphExecutor:
    """One graph of a Program, lowered, with a CUDA graph for each shape of step that recurs.

    A shape is launched kernel by kernel the first time, which compiles them, and recorded the second.
    """

    def __init__(
        self, resources: ModelResources, graph: Graph, layout: KVLayout, rows: int, *, decodes: bool = False
    ) -> None:
        vocab_map = resources.sampler.vocab_map if graph.head else None
        self._resources, self._device, self._graph, self._layout = resources, resources.device, graph, layout
        self._rows, self._is_mapped, self._decodes = bucket(rows), bool(vocab_map), decodes
        self.lowered = LoweredGraph(resources, graph, layout, self._rows, self._rows)
        matrices = resources.weights.matrices
        tables = (matrices[table.names].height for table in graph.tensors("table"))
        stored = resources.weights.checkpoint.tensors
        added = [(op.by, stored[op.table].shape[0]) for op in graph.ops_of(AddEmbedding)]
        limits = StepLimits(
            rows=rows,
            tokens=min(tables, default=2**31),
            logits=graph.head.output.width if graph.head else 0,
            groups=sum(not group.is_recurrent for group in layout.groups),
            has_states=bool(layout.states),
            feature_width=graph.feature_width,
            overlay_width=graph.overlay_columns.stop,
            positions=min((height for by, height in added if by == "position"), default=None),
            token_types=min((height for by, height in added if by == "token_type"), default=None),
            sees_all=any(op.mask == "all" for op in graph.ops_of(Attention)),
        )
        self.stager = Stager(limits, self.lowered.attention.tiling, layout.groups, vocab_map)
        self._ring = StagingRing(self._device, _OUTSTANDING_STEPS + _OUTSTANDING_REPLAYS * limits.has_states)
        self._recordings: OrderedDict[StepShape, CUDAGraph] = OrderedDict()
        self._launched: set[StepShape] = set()
        self._can_record = True

    @property
    def nbytes(self) -> int:
        """Its memory without any pool, and with room for its features to arrive."""
        return self.lowered.nbytes + 4 * self._rows * self.stager.limits.feature_width

    def bind(self, pools: Sequence[torch.Tensor]) -> None:
        self._forget()
        self.lowered.attention.pools = self.lowered.recurrent.pools = pools

    def warm_up(self) -> None:
        """Compiles the usual kernels and records the graphs for decoding, with steps that are all padding."""
        logger.info("Preparing the GPU's kernels; Triton compiles them on the first start with a model")
        stager = self.stager
        most = bucket(stager.limits.rows)
        batches, tree_rows = (WARM_BATCHES, 16) if self._decodes else ((), None)
        decoding = [StepShape(rows, rows, narrow=rows, trunks=rows) for rows in batches if rows <= most]
        prefills = [
            StepShape(
                min(rows, most),
                1,
                narrow=1,
                wide=1,
                has_paths=rows == tree_rows,
                trunks=1,
                leaves=int(rows == tree_rows),
            )
            for rows in WARM_PROMPTS
        ]
        replays = [StepShape(0, trunks=1)] if self._decodes and prefills and stager.limits.has_states else []
        for shape in (*decoding, *decoding, *prefills, *replays):
            samples = shape.samples if stager.limits.logits else 0
            self.run(stager.blank(shape._replace(samples=samples, is_reduced=self._is_mapped)))
        self._device.finish()

    def adapt(self) -> None:
        """Follows a change of the adapters."""
        self._forget([shape for shape in self._recordings if shape.adapted])
        self.lowered.linear.adapt(self._resources.adapters)

    def run(self, staged: StagedStep) -> tuple[StagingBuffer, Event]:
        """Queues a step. Gives the buffer that its results come back in, and the event of its end."""
        shape, ring, answer_at = staged.shape, self._ring, staged.samples.answer_at
        words = ring.words
        buffer = ring.blank(answer_at.stop)
        if ring.words is not words:
            self._forget()
        if shape.samples > self.lowered.samples:  # Many choices can share a row.
            pools, recurrent = self.lowered.attention.pools, self.lowered.recurrent
            sizes = self._rows, power_of_two(shape.samples)
            self.lowered = LoweredGraph(self._resources, self._graph, self._layout, *sizes, recurrent)
            self.bind(pools)
        staged.write(buffer.words, sections(shape, self.stager.limits))
        ring.send(buffer, answer_at.start)
        if recording := self._recordings.get(shape) or self._record(shape):
            self._recordings.move_to_end(shape)
            recording.replay()
        else:
            self._launch(shape)
            self._launched.add(shape)
        return buffer, ring.seal(buffer, answer_at)

    def taps(self, rows: int) -> NDArray[np.float32]:
        """Waits, and downloads the rows of each tap that so many tokens fill, side by side."""
        taps = (self.lowered.buffers[tap][: rows // tap.fold] for tap in self._graph.taps)
        return np.concatenate([self._device.download(tap) for tap in taps], axis=1)

    def _launch(self, shape: StepShape) -> None:
        words = self._ring.words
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
        """Drops recordings, as an address that they hold has changed. It waits, since one may be running."""
        self._device.finish()
        self.drop_recordings(shapes)

    def drop_recordings(self, shapes: list[StepShape] | None = None) -> None:
        """Drops those of these shapes, or all. None may be running."""
        with exclusive:
            for shape in list(self._recordings) if shapes is None else shapes:
                del self._recordings[shape]
        # Other adapters or buffers can mean other kernels, which cannot be loaded during a capture.
        self._launched = set(self._recordings)
