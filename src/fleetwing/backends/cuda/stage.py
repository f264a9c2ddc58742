"""Some layers of a model, or all, on a card, with their KV pools and adapters."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fleetwing.backends.base import BLOCK_TOKENS, NO_ADAPTER, Drawn, KVGroup, Step
from fleetwing.backends.cuda.adapters import Adapters
from fleetwing.backends.cuda.checks import check_step, require
from fleetwing.backends.cuda.device import Device, Event
from fleetwing.backends.cuda.draws import Draws
from fleetwing.backends.cuda.kv_layout import KV_BITS, cache_layout, encoder_layout
from fleetwing.backends.cuda.kv_pools import KVPools
from fleetwing.backends.cuda.lowering import Shared
from fleetwing.backends.cuda.products import ROW_CLASSES
from fleetwing.backends.cuda.runner import Runner, Sent
from fleetwing.backends.cuda.sampler import Sampler
from fleetwing.backends.cuda.sizes import bucket, ceil_div
from fleetwing.backends.cuda.staging import Shape
from fleetwing.backends.cuda.weights import Weights
from fleetwing.backends.encoding import encoder_step, in_order
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.ir.program import Graph, Program
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")

WARM_BATCHES, WARM_PROMPTS = (1, 2, 4, 8, 16, 32, 64), ROW_CLASSES
_USUAL_ENCODER_ROWS = 4096  # An encoder takes memory only while it runs, and room for so many is left free.


@dataclass(slots=True)
class RunningStep:
    draws: Draws
    started: Event
    sent: Sent

    def result(self) -> list[Drawn]:
        return self.draws.read(self.sent.letter.answer())

    @property
    def device_seconds(self) -> float:
        """By the card's own clock. It is known once the result is."""
        return self.started.elapsed_time(self.sent.done) / 1000


class CUDAStage:
    def __init__(
        self,
        device: Device,
        weights: Weights,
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
        sampler = Sampler(device, head.output.width if head else 1, vocab_map)
        adapters = Adapters(device, [each for each in (graph, source, encoder) if each], weights)
        self._shared = shared = Shared(device, weights, adapters, sampler)
        self._body = Runner(shared, graph, layout, config.max_step_tokens, vocab_map)
        self._source = Runner(shared, source, layout, config.max_step_tokens) if source else None
        self._encoder_bytes = self._encoder(_USUAL_ENCODER_ROWS).nbytes if encoder else 0
        self._pools: KVPools | None = None
        self._blocks = [0] * len(layout.groups)
        self._last_draws = 0
        self.kv_groups: Sequence[KVGroup] = layout.groups
        self.scratch_bytes = sampler.nbytes + self._encoder_bytes + sum(each.nbytes for each in self._runners)

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        self._pools = None
        for runner in self._runners:
            runner.bind([])
        with _room_for("The KV cache", "Ask for less with memory, kv_cache_tokens or max_model_len"):
            self._pools, self._blocks = KVPools(self.device, self._layout, blocks), list(blocks)
        for runner in self._runners:
            runner.bind(self._pools.memory)
        self._warm_up()

    def _warm_up(self) -> None:
        """Compiles the usual kernels and records the graphs for decoding, with steps that are all padding."""
        logger.info("Preparing the GPU's kernels; Triton compiles them on the first start with a model")
        stager = self._body.stager
        most = bucket(stager.limits.rows)
        decoding = [Shape(rows, draws=rows, narrow=rows) for rows in WARM_BATCHES if rows <= most]
        prefills = [
            Shape(min(rows, most), 1, narrow=1, wide=1, has_paths=rows == 16) for rows in WARM_PROMPTS
        ]
        for shape in (*decoding, *decoding, *prefills):
            draws = shape.draws if self._has_head else 0
            self._body.run(stager.blank(shape._replace(draws=draws, is_reduced=self._is_mapped)))
        self.device.finish()

    def run(self, sources: Step | None, answers: Step | None) -> list[Drawn]:
        return self.start(sources, answers).result()

    def start(self, sources: Step | None, answers: Step | None) -> RunningStep:
        """Takes a step as `split_sources` gives it, and does not wait."""
        parts = zip((self._source, self._body), (sources, answers), strict=True)
        staged = []
        for runner, part in parts:
            if runner and part:
                check_step(part, runner.stager.limits, self._shared.adapters, self._last_draws)
                staged.append((runner, runner.stager.stage(part, self._blocks)))
        require(staged, "this model has no source")
        self._kv.flush()
        started = self.device.mark(timed=True)
        for runner, each in staged:
            sent = runner.run(each)
            self._kv.note(sent.done, each.touched)
        self._last_draws = len(answers.draws) if answers else 0
        return RunningStep(each.draws, started, sent)

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        step = encoder_step(input, adapter)
        with _room_for(
            f"An input of {input.rows} rows to the encoder", "Lower max_image_tokens or kv_cache_tokens"
        ):
            runner = self._encoder(input.rows)
            check_step(step, runner.stager.limits, self._shared.adapters, last_draws=0)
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
    def _runners(self) -> list[Runner]:
        return [runner for runner in (self._source, self._body) if runner]

    @property
    def _kv(self) -> KVPools:
        assert self._pools is not None
        return self._pools

    def _adapt(self) -> None:
        for runner in self._runners:
            runner.adapt()

    def _encoder(self, rows: int) -> Runner:
        assert self._encoder_graph is not None
        layout = encoder_layout(self._encoder_graph)
        runner = Runner(self._shared, self._encoder_graph, layout, rows)
        size = ceil_div(rows, BLOCK_TOKENS), layout.groups[0].block_bytes
        runner.bind([self.device.empty(*size, dtype=torch.uint8)])
        return runner


def settings_of(model: Model, config: EngineConfig, device: Device) -> dict[str, str | int]:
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
