"""The CPU's device and runner.

Opening a model packs its weights (`loading.py`), and binds each graph of its Program to a native `Plan`
(`lowering.py`). A step is then one call of that plan, which runs on the device's threads without the GIL.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import fmean
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.base import Device, ModelRunner, Settings, choose_slot, format_settings
from fleetwing.backends.cpu._native import BUILD, CPUContext, KVType, fastest_kv_type, instruction_sets
from fleetwing.backends.cpu.adapters import PackedLowRank, pack_adapter
from fleetwing.backends.cpu.loading import Balancing, load_weights
from fleetwing.backends.cpu.lowering import LOGIT_ROWS, LOWERINGS, LoweredProgram
from fleetwing.backends.cpu.short_texts import MOST_TOKENS, SHORT, by_length, layout_for_short_texts
from fleetwing.backends.cpu.store import CPUBlockStore, allocate_pool
from fleetwing.backends.cpu.weight_cache import PackedWeights
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.backends.sizes import ceil_div
from fleetwing.backends.step import BLOCK_TOKENS, BODY, FinishedStep, Step
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.quantization import cpu_quantization
from fleetwing.sources.adapters import Adapter
from fleetwing.system import blank_memory, usable_cpus

# An encoder's buffers for this many rows are kept, as scratch. A larger input has its own while it runs.
_KEPT_ROWS = 2048
_POOLS = WeakValueDictionary[object, CPUContext]()  # those that a runner is using


class CPUDevice(Device):
    """This machine's cores. Its open runners share one pool of threads, which ends with the last of them.

    One that `is_shared` has its pool in common with every other such device of as many threads, so that the
    models of a process take turns and do not fight over the cores.

    The runners of one that `is_blank` read no weights. They only report sizes, for a trial memory plan.
    """

    def __init__(
        self, threads: int | None = None, *, is_shared: bool = False, is_blank: bool = False
    ) -> None:
        usable = instruction_sets()
        self.instruction_set = chosen = os.environ.get("FLEETWING_ISA") or usable[0]
        if chosen not in usable:
            raise ConfigError(f"FLEETWING_ISA is {chosen!r}, but this CPU can run only {', '.join(usable)}")
        self.kernels, self.kv_type = (BUILD, chosen), fastest_kv_type(chosen)
        self._threads, self._is_blank = threads or usable_cpus(), is_blank
        # A forked child has none of its parent's threads.
        self._pool_key = (os.getpid(), chosen, self._threads) if is_shared else object()

    def settings(self, model: Model, config: EngineConfig) -> Settings:
        own: Settings = {"device": "cpu", "instruction_set": self.instruction_set, "threads": self._threads}
        quantization = cpu_quantization(config.quantization, model.checkpoint.quant_method)
        return own | format_settings(model, config, quantization, self.kv_type.name)

    def open_parts(
        self,
        model: Model,
        config: EngineConfig,
        parts: Sequence[Graph],
        balancing: Balancing | None = None,
        lender: LoweredProgram | None = None,
    ) -> "list[CPURunner]":
        model.program.require_ops(LOWERINGS, "cpu")
        context = _POOLS.get(self._pool_key) or _POOLS.setdefault(self._pool_key, self.start_threads())
        quantization = str(self.settings(model, config)["quantization"])
        borrowed = lender.layout.stacks if lender else {}
        layout = WeightLayout(model, quantization, self.instruction_set, parts, borrowed)
        weights, runners = self._load(context, layout, balancing), []
        for index, part in enumerate(parts):
            short = None
            if second := layout_for_short_texts(layout, part):
                name = f"{SHORT}{index}-{balancing.name}" if balancing else SHORT
                short = second, self._load(context, second, Balancing(name, {}))
            runners.append(CPURunner(self, context, part, config, layout, weights, lender, short))
        return runners

    def start_threads(self) -> CPUContext:
        """A new pool of threads, which can work beside any other."""
        return CPUContext(self.instruction_set, self._threads)

    def _load(self, context: CPUContext, layout: WeightLayout, balancing: Balancing | None) -> PackedWeights:
        if self._is_blank:
            return PackedWeights(np.frombuffer(blank_memory(layout.size), np.uint8), b"", b"")
        return load_weights(context, layout, balancing)


class CPURunner(ModelRunner):
    """A runner whose steps have finished when `step` returns."""

    overlaps = False
    encodes_concurrently = True
    device: CPUDevice

    def __init__(
        self,
        device: CPUDevice,
        context: CPUContext,
        program: Graph,
        config: EngineConfig,
        layout: WeightLayout,
        weights: PackedWeights,
        lender: LoweredProgram | None = None,
        short: tuple[WeightLayout, PackedWeights] | None = None,  # for its shortest texts
    ) -> None:
        self.context, self.layout, model = context, layout, layout.model
        settings = device.settings(model, config)
        self.kv_type = kv_type = KVType[str(settings["kv_dtype"])]
        in_pairs = kv_type is KVType.int16 or (kv_type is KVType.int8 and device.kv_type is KVType.int16)
        self.attention_format = "int16" if in_pairs else "f32"
        lower = partial(LoweredProgram, layout=layout, weights=weights.memory, vocab_map=model.vocab_map)
        self.passes = {
            graph.name: lower(context, graph, max_rows=config.max_step_tokens, kv_type=kv_type, lender=lender)
            for graph in program.passes
        }
        self.weight_bytes = layout.size
        self._divided: tuple[dict[str, Step], NDArray[np.intp]] | None = None  # the last step, `by_length`
        if short:
            rows = min(config.max_step_tokens, MOST_TOKENS * config.max_batch_size)
            unrounded_pass = LoweredProgram(
                context,
                program,
                short[0],
                short[1].memory,
                max_rows=rows,
                kv_type=kv_type,
                lender=self.passes[BODY],
            )
            self.passes = {SHORT: unrounded_pass, **self.passes}
            self.weight_bytes += short[0].size
        # An encoder's keys and values live for one layer only, so fewer than 16 bits would save nothing.
        unrounded = kv_type if kv_type in (KVType.fp16, KVType.int16) else device.kv_type
        lower_encoder = partial(lower, graph=program.encoder, kv_type=unrounded)
        self.encoder = CPUEncoder(device, lower_encoder) if program.encoder else None
        self._adapter_slots: set[int] = set()
        if weights.is_mapped:
            self.pageable_bytes = sum(slot.nbytes for slot in layout.matrices.values() if slot.experts > 1)
        own = (each.names for each in program.tensors("matrix") if each.names in layout.stacks)
        if slots := [slot for names in own for slot in layout.slots(names)]:
            self.cheap_rows = round(fmean([s.format.cheap_rows for s in slots], [s.nbytes for s in slots]))
        self.scratch_bytes = sum(each.scratch_bytes for each in (*self.passes.values(), self.encoder) if each)
        covered = weights.sources, device.instruction_set, weights.checksum, kv_type.name, program
        store = CPUBlockStore(list(self.passes.values()), xxhash.xxh3_128_hexdigest(repr(covered).encode()))
        super().__init__(device, program, store, settings)

    def open_beside(self, model: Model, config: EngineConfig) -> "CPURunner":
        return self.device.open_parts(model, config, [model.program], lender=self.passes[BODY])[0]

    def run(self, parts: Mapping[str, Step]) -> FinishedStep:
        self.waited_seconds, self._divided = 0.0, None
        if SHORT in self.passes and min(parts[BODY].context_lengths) <= MOST_TOKENS:
            self._divided = parts, _ = by_length(parts[BODY])
        for name, part in parts.items():
            sampled = self.passes[name].run(part)
            self.waited_seconds += self.passes[name].plan.waited_seconds
        return FinishedStep(sampled)

    def run_encoder(self, step: Step) -> NDArray[np.float32]:
        assert self.encoder is not None
        return self.encoder.run(step)

    def encoding_bytes(self, tokens: int) -> int:
        return self.encoder.bytes_for(tokens) if self.encoder else 0

    def taps(self, rows: int) -> NDArray[np.float32]:
        if self._divided is None:
            return np.hstack(self.passes[BODY].taps(rows))
        parts, places = self._divided
        each = (np.hstack(self.passes[name].taps(len(part.token_ids))) for name, part in parts.items())
        return np.vstack(list(each))[places[:rows]]

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs the step, and gives the whole row of logits of each row that its samples name."""
        rows = len({sample.row for sample in step.samples})
        if rows > LOGIT_ROWS:
            raise ValueError(f"logits are kept for at most {LOGIT_ROWS} samples")
        self.step(replace(step, samples=[sample._replace(in_prompt=True) for sample in step.samples]))
        logits = self.layout.model.program.lm_head.output
        return self.passes[BODY].arrays[logits][:rows, : logits.width].copy()

    def matrix_of(self, names: tuple[str, ...]) -> tuple[int, str]:
        """The bytes of a matrix, and the format of its arithmetic."""
        slots = self.layout.slots(names)
        return sum(slot.nbytes for slot in slots), slots[0].format.name

    def load_adapter(self, adapter: Adapter, slot: int | None = None) -> int:
        slot = choose_slot(slot, self._adapter_slots)
        self._adapter_slots.add(slot)
        for each in filter(None, (*self.passes.values(), self.encoder)):
            each.add_adapter(slot, pack_adapter(adapter, each.graph, self.layout.model))
        return slot

    def unload_adapter(self, slot: int) -> None:
        for lowered in self.passes.values():
            lowered.plan.remove_adapter(slot)
        if self.encoder:
            self.encoder.remove_adapter(slot)
        self._adapter_slots.remove(slot)

    def close(self) -> None:
        super().close()
        self.passes, self.encoder = {}, None
        vars(self).pop("context", None)


class CPUEncoder:
    """A Program's encoder, whose input can have any number of rows.

    Its plans have threads of their own, and only `run` touches them, so steps can go on meanwhile.
    """

    def __init__(self, device: CPUDevice, lower: Callable[..., LoweredProgram]) -> None:
        self._device, self._lower = device, lower
        self._adapters: dict[int, dict[int, PackedLowRank]] = {}
        self._kept = self._bind(_KEPT_ROWS)
        self.graph, self.scratch_bytes = self._kept.graph, self._kept.scratch_bytes
        self.before_run: Callable[[LoweredProgram], None] | None = None  # for timing

    def bytes_for(self, tokens: int) -> int:
        """What a run that gives so many rows takes beyond the scratch, with its input and its output."""
        graph = self.graph
        rows = tokens * graph.taps[0].fold
        if rows <= _KEPT_ROWS:
            return 0
        features = rows * graph.feature_width
        outputs = 2 * tokens * sum(tap.width for tap in graph.taps)  # before and after they are put in order
        return self.scratch_bytes * rows // _KEPT_ROWS + 4 * (features + outputs)

    def run(self, step: Step) -> NDArray[np.float32]:
        rows = len(step.token_ids)
        lowered = self._kept if rows <= _KEPT_ROWS else self._bind(rows)
        if self.before_run:
            self.before_run(lowered)
        with ExitStack() as cleanup:
            for slot in step.adapters:
                cleanup.callback(lowered.plan.remove_adapter, slot)
                lowered.add_adapter(slot, self._adapters[slot])
            lowered.run(step)
        return np.concatenate(lowered.taps(rows), axis=1)

    def add_adapter(self, slot: int, factors: dict[int, PackedLowRank]) -> None:
        self._adapters[slot] = factors

    def remove_adapter(self, slot: int) -> None:
        del self._adapters[slot]

    def _bind(self, rows: int) -> LoweredProgram:
        lowered = self._lower(self._device.start_threads(), max_rows=rows)
        lowered.scratch_bytes += allocate_pool([lowered], 0, ceil_div(rows, BLOCK_TOKENS)).nbytes
        return lowered
