"""Times prefill and decoding through the public API, and sets each against what the machine allows."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice, pairwise
from math import nan
from statistics import median_low
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fleetwing.api.llm import LLM
from fleetwing.backends.cpu.profiling import CPUCeilings, OpTimer
from fleetwing.backends.cpu.runner import CPURunner
from fleetwing.backends.step import BLOCK_TOKENS, FinishedStep, SampleResult, Step, StepHandle
from fleetwing.backends.work import PeakRates, Work, work_by_op
from fleetwing.engine.engine import Engine
from fleetwing.errors import ConfigError, EngineError
from fleetwing.frontend.tasks import require_task, tasks_of
from fleetwing.models import load_model
from fleetwing.params import SamplingParams
from fleetwing.sources.vocab_map import find_vocab_map

if TYPE_CHECKING:
    from fleetwing.backends.cuda.runner import CUDARunner

STREAM_CONTEXT = 128
_LONG_CONTEXT = 4096
_DECODE_STEPS = 20
_SAMPLING = SamplingParams(max_tokens=1, temperature=0.8, top_k=0, top_p=0.9, ignore_eos=True)
# Real prose, since what top-p sampling costs depends on how sure the model is.
_TEXT = (
    "The harbour town wakes before dawn, when the first boats come back with the night's catch. Porters haul "
    "crates up the wet stone steps, and buyers from the inland villages argue over prices by lamplight. By "
    "seven the bakery on the corner has sold its first loaves, the ferry has sounded its horn twice, and "
    "children are dawdling along the sea wall on their way to school. Visitors who arrive at noon see little "
    "of this. They find shuttered stalls, sleeping cats and nets spread out to dry, and conclude that "
    "nothing ever happens here. The people who live in the town rarely trouble to correct them, partly "
    "out of politeness and partly because they have learned, over many summers, that a quiet reputation "
    "keeps the rents low. "
)


class TimedStep(NamedTuple):
    """A step, and how long it took."""

    step: Step
    seconds: float  # since the step before it ended, so with all that the engine did in between
    kernel_seconds: float
    op_seconds: dict[str, float]  # Empty on a GPU, where a step is one graph.


@dataclass
class _TimedHandle:
    """A step on a GPU, which is timed when its result first comes, so that steps overlap as ever."""

    running: StepHandle
    record: Callable[[float], None]
    sampled: list[SampleResult] | None = None
    device_seconds = None

    def result(self) -> list[SampleResult]:
        if self.sampled is None:
            self.sampled = self.running.result()
            self.record(self.running.device_seconds or 0.0)
        return self.sampled


class Probe:
    """A stand-in for an engine's runner that times its steps. Use it only while the engine is idle."""

    def __init__(self, engine: Engine) -> None:
        self.runner = cast("CPURunner | CUDARunner", engine.runner)
        self._engine = engine
        self._timer = OpTimer(self.runner) if isinstance(self.runner, CPURunner) else None
        self._latest: StepHandle = FinishedStep([])
        self._kept_blocks: list[NDArray[np.uint8]] = []  # for each group
        self._last_ended = 0.0

    @contextmanager
    def keeping_blocks(self) -> Iterator[None]:
        """Remembers the blocks of a lone prompt, from which `timing_decode` makes its contexts."""

        def compute_and_keep(step: Step) -> StepHandle:
            finished = self.runner.step(step)
            store, whole = self.runner.store, step.context_lengths[0] // BLOCK_TOKENS * BLOCK_TOKENS
            self._kept_blocks = [
                store.export_blocks(group, table[: store.groups[group].blocks_for(whole)])
                for group, [table] in enumerate(step.block_tables)
            ]
            return finished

        with self._handling(compute_and_keep):
            yield

    @contextmanager
    def timing_all(self) -> Iterator[list[TimedStep]]:
        timed: list[TimedStep] = []
        with self._handling(lambda step: self._time(step, timed)):
            yield timed

    @contextmanager
    def timing_decode(self, streams: int, steps: int) -> Iterator[list[TimedStep]]:
        """Computes the first `steps` steps that hold one token of each stream, and only pretends the others.

        Prefilling a long context would take far longer than the decoding that is to be measured.
        """
        timed: list[TimedStep] = []
        left = steps

        def time_or_pretend(step: Step) -> StepHandle:
            nonlocal left
            if len(step.token_ids) == len(step.context_lengths) == streams and left:
                left -= 1
                return self._time(step, timed)
            return self._pretend(step)

        with self._handling(time_or_pretend):
            yield timed

    def _handling(self, handler: Callable[[Step], StepHandle]) -> AbstractContextManager[None]:
        self._start_clock()
        return self._engine.steps_through(handler)

    def _start_clock(self) -> None:
        if self._timer:
            self._timer.forget()
        elif not isinstance(self.runner, CPURunner):
            self.runner.device.finish()
        self._last_ended = perf_counter()

    def _time(self, step: Step, timed: list[TimedStep]) -> StepHandle:
        def record(kernel_seconds: float, op_seconds: dict[str, float] | None = None) -> None:
            started, self._last_ended = self._last_ended, perf_counter()
            timed.append(TimedStep(step, self._last_ended - started, kernel_seconds, op_seconds or {}))

        if self._timer:
            self._timer.start()
            finished, stepped = self.runner.step(step), perf_counter()
            op_seconds = self._timer.stop()
            self._last_ended += perf_counter() - stepped  # Adding up the ops is not the engine's work.
            record(sum(op_seconds.values()), op_seconds)
            return finished
        assert not isinstance(self.runner, CPURunner)
        if isinstance(self._latest, FinishedStep):  # The GPU has not seen what a pretended step sampled.
            step = step.resolved(self._latest.result())
        self._latest = _TimedHandle(self.runner.step(step), record)
        return self._latest

    def _pretend(self, step: Step) -> FinishedStep:
        """Fills the step's new blocks with real keys, values and states, so that they cost in full."""
        store, tokens = self.runner.store, step.resolved(self._latest.result()).token_ids
        for sequence, (start, end) in enumerate(pairwise(step.query_offsets)):
            length = step.context_lengths[sequence]
            before = length - (end - start)
            for group, kept in enumerate(self._kept_blocks):
                table, blocks_for = step.block_tables[group][sequence], store.groups[group].blocks_for
                for index in range(before and blocks_for(before), blocks_for(length)):
                    store.import_blocks(group, [table[index]], kept[index % len(kept)][None])
        self._start_clock()
        self._latest = FinishedStep([SampleResult(tokens[sample.row], nan, []) for sample in step.samples])
        return self._latest


class Workload(NamedTuple):
    """One row of the benchmark."""

    name: Literal["prefill", "decode", "long_decode", "batch_decode"]
    streams: int
    context_tokens: int

    @property
    def new_tokens(self) -> int:
        """With some to spare, since the first streams decode while the last are still being admitted."""
        return 1 if self.name == "prefill" else _DECODE_STEPS + 1 + self.streams

    @property
    def length(self) -> int:
        return self.context_tokens + self.new_tokens


@dataclass(frozen=True)
class OpSpeed:
    """The time that one kind of op took in a workload."""

    op: str
    seconds: float  # for each prompt, or each decode step
    share_of_ceiling: float | None


@dataclass(frozen=True)
class Speed:
    """The result of one workload."""

    name: str
    streams: int
    context_tokens: int
    tokens_per_second: float  # of the median round, as are the ceiling and the ops
    rounds_tokens_per_second: list[float]
    ceiling_tokens_per_second: float
    share_of_ceiling: float
    bound_by: Literal["memory", "compute"]
    python_share: float
    ops: list[OpSpeed]


@dataclass(frozen=True)
class SpeedReport:
    """The result of all workloads, with the machine's ceilings."""

    settings: dict[str, str | int]
    weight_bytes: int
    head_rows: int
    memory_bytes_per_second: float
    multiply_adds_per_second: dict[str, float]
    workloads: list[Speed]


def benchmark(
    model: str,
    options: Mapping[str, Any],
    *,
    prompt_tokens: int,
    context_tokens: int | None,
    batch_sizes: Sequence[int],
    seconds: float,
) -> SpeedReport:
    """Runs all workloads in turn, round after round, so that a machine whose speed drifts favours none."""
    loaded = load_model(model, max_model_len=sys.maxsize, revision=options.get("revision"))
    require_task(tasks_of(loaded), "generate")
    vocab_map = find_vocab_map(loaded.source, options.get("vocab_map"), loaded.vocab_size)
    head_rows = len(vocab_map) if vocab_map else loaded.vocab_size
    start_tokens = len(loaded.sequence_format.separator)
    limit = loaded.trained_context - start_tokens
    workloads = standard_workloads(prompt_tokens, context_tokens, batch_sizes, limit)
    sizes: dict[str, Any] = {
        "max_model_len": max(each.length for each in workloads) + start_tokens,
        "max_batch_size": max(each.streams for each in workloads),
        "kv_cache_tokens": max(each.streams * (each.length + 2 * BLOCK_TOKENS) for each in workloads),
    }
    if loaded.program.recurrent_ops:
        sizes["kv_cache_states"] = sizes["max_batch_size"]
    with LLM(model, prefix_caching=False, speculation="off", **sizes, **options) as llm:
        bench = Benchmark(llm, head_rows)
        if bench.runner.device.memory:  # A GPU compiles for a new shape of step, and then records it.
            for workload in workloads * 2:
                bench.run(workload, seed=0)
        rounds: list[list[list[TimedStep]]] = []
        started = monotonic()
        # Another round begins if it would end nearer to the time asked for than stopping now does.
        while not rounds or (monotonic() - started) * (1 + 0.5 / len(rounds)) < seconds:
            bench.ceilings.measure()
            rounds.append([bench.run(workload, seed=len(rounds)) for workload in workloads])
        return SpeedReport(
            bench.runner.settings,
            bench.runner.weight_bytes,
            head_rows,
            bench.ceilings.bytes_per_second,
            bench.ceilings.multiply_adds_per_second,
            [bench.summarize(each, runs) for each, *runs in zip(workloads, *rounds, strict=True)],
        )


def standard_workloads(
    prompt: int, context: int | None, batch_sizes: Sequence[int], limit: int
) -> list[Workload]:
    decode = Workload("decode", 1, STREAM_CONTEXT)
    workloads = [
        Workload("prefill", 1, prompt),
        decode,
        Workload("long_decode", 1, context or min(_LONG_CONTEXT, limit - decode.new_tokens)),
        *(Workload("batch_decode", size, STREAM_CONTEXT) for size in sorted(set(batch_sizes) - {1})),
    ]
    for each in workloads:
        if each.length > limit:
            flag = {"prefill": "--prompt-tokens", "long_decode": "--context-tokens"}.get(each.name)
            raise ConfigError(
                f"The {each.name.replace('_', ' ')} of {each.context_tokens} tokens and {each.new_tokens} "
                f"new ones does not fit the model's context of {limit}" + (f"; lower {flag}" if flag else "")
            )
    return workloads


class Benchmark:
    """Runs workloads on one loaded model, and sums up their timings."""

    def __init__(self, llm: LLM, head_rows: int) -> None:
        # Requests go in through the public API, but ops are timed where it does not reach.
        runtime = llm._runtime
        self._probe = Probe(runtime.engine)
        self.runner = self._probe.runner
        self.ceilings = self._open_ceilings()
        self._llm = llm
        self._head_rows = head_rows
        self._text_ids = runtime.renderer.encode(_TEXT)
        with self._probe.keeping_blocks():  # This is the warm-up as well.
            self._generate(Workload("prefill", 1, STREAM_CONTEXT), seed=0)

    def run(self, workload: Workload, seed: int) -> list[TimedStep]:
        if workload.name == "prefill":
            timing = self._probe.timing_all()
        else:
            timing = self._probe.timing_decode(workload.streams, _DECODE_STEPS)
        with timing as steps:
            self._generate(workload, seed)
        return steps

    def summarize(self, workload: Workload, runs: Sequence[list[TimedStep]]) -> Speed:
        rates = [_tokens(steps) / sum(each.seconds for each in steps) for steps in runs]
        steps = runs[rates.index(median_low(rates))]
        seconds = sum(each.seconds for each in steps)
        op_seconds = {op: sum(each.op_seconds[op] for each in steps) for op in steps[0].op_seconds}
        op_least: defaultdict[str, float] = defaultdict(float)
        memory = compute = least = 0.0
        for each in steps:
            whole = Work()
            for op, work in work_by_op(self.runner, each.step, self._head_rows).items():
                op_least[op] += self.ceilings.least_seconds(work)
                whole.add(work)
            memory += self.ceilings.memory_seconds(whole)
            compute += self.ceilings.compute_seconds(whole)
            least += self.ceilings.least_seconds(whole)
        repeats = 1 if workload.name == "prefill" else len(steps)
        return Speed(
            *workload,
            tokens_per_second=_tokens(steps) / seconds,
            rounds_tokens_per_second=rates,
            ceiling_tokens_per_second=_tokens(steps) / least,
            share_of_ceiling=least / seconds,
            bound_by="memory" if memory > compute else "compute",
            python_share=median_low(map(_python_share, runs)),
            ops=[
                OpSpeed(op, taken / repeats, op_least[op] / taken if op in op_least else None)
                for op, taken in op_seconds.items()
            ],
        )

    def _open_ceilings(self) -> PeakRates:
        if isinstance(runner := self.runner, CPURunner):
            return CPUCeilings(runner)
        from fleetwing.backends.cuda.profiling import CUDACeilings

        return CUDACeilings(runner)

    def _generate(self, workload: Workload, seed: int) -> None:
        prompt = list(islice(cycle(self._text_ids), workload.context_tokens))
        params = [
            replace(_SAMPLING, max_tokens=workload.new_tokens, seed=seed * workload.streams + stream)
            for stream in range(workload.streams)
        ]
        if workload.streams == 1:  # A lone reply is streamed, which costs Python the most.
            results = [delta.result for delta in self._llm.stream(prompt, params[0]) if delta.result]
        else:
            results = self._llm.generate([prompt] * workload.streams, params)
        if error := next((result.error for result in results if result.error), None):
            raise EngineError(f"The benchmark's {workload.name} failed: {error}")


def _python_share(steps: Sequence[TimedStep]) -> float:
    """All the time outside the kernels, which includes waiting for the GIL on the way back from them."""
    return max(1 - sum(each.kernel_seconds for each in steps) / sum(each.seconds for each in steps), 0.0)


def _tokens(steps: Sequence[TimedStep]) -> int:
    return sum(len(each.step.token_ids) for each in steps)
