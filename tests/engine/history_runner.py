"""A model whose every token depends on every slot it attends to, and the answers it must give."""

import itertools
import threading
import time
from types import SimpleNamespace

from cache.harness import SlotStore, attended_positions, chain

from fleetwing.backends.base import KVGroup
from fleetwing.backends.step import BLOCK_TOKENS, NO_ADAPTER, FinishedStep, SampleResult
from fleetwing.engine.engine import Engine
from fleetwing.engine.memory import plan_memory
from fleetwing.engine.request import EngineRequest
from fleetwing.engine.strategies.sampling import stream_key, uniform
from fleetwing.ir.program import Graph

VOCABULARY = 1000
POISON = VOCABULARY  # The logits that follow this token are not finite.
PATIENCE = 60


def _logprob(state: int, token: int) -> float:
    return -float((state + token) % 997)


def _sample(state: int, random: float) -> int:
    return (state + int(random * VOCABULARY)) % VOCABULARY


def start_engine(runner, config, trained_context, *clock, encoder=None, **parts):
    plan = plan_memory(runner, config, trained_context, encoder=encoder)
    return Engine(runner, config, plan, *clock, encoder=encoder, **parts)


class FakeRunner:
    """What an engine reads of any runner, over a store of one integer a slot."""

    overlaps = False
    cheap_rows = 6
    waited_seconds = 0.0
    pageable_bytes = 0
    device = SimpleNamespace(memory=None)
    program = Graph(())

    def __init__(self, windows) -> None:
        self.store = SlotStore(BLOCK_TOKENS, windows)

    def encoding_bytes(self, tokens):
        return 0


class HistoryRunner(FakeRunner):
    weight_bytes = 100 << 20
    scratch_bytes = 10 << 20

    def __init__(self, windows=((None, 0),)) -> None:
        super().__init__(windows)
        self.steps: list[list[int]] = []  # the rows of each sequence in each step
        self.before_step = lambda: None
        self.closed = 0
        self.adapters: dict[int, int] = {}  # by slot: what it makes every history start from

    @property
    def rows(self) -> int:
        return sum(map(sum, self.steps))

    def step(self, step):
        self.before_step()
        spans = list(itertools.pairwise(step.query_offsets))
        self.steps.append([end - start for start, end in spans])
        rows = [
            (sequence, step.context_lengths[sequence] - (end - row))
            for sequence, (start, end) in enumerate(spans)
            for row in range(start, end)
        ]
        slots = step.adapters or [NO_ADAPTER] * len(spans)
        origins = [0 if slot == NO_ADAPTER else self.adapters[slot] for slot in slots]
        slotted = step.block_tables[: sum(not group.is_recurrent for group in self.store.groups)]
        states = []
        for (sequence, position), token in zip(rows, step.token_ids, strict=True):
            for group, tables in enumerate(slotted):
                previous = (
                    self.store.read(group, tables[sequence], position - 1) if position else origins[sequence]
                )
                self.store.write(group, tables[sequence], position, chain(previous, token))
            is_hybrid = len(slotted) < len(step.block_tables)
            states.append(self._recur(step, sequence, position, token, origins[sequence]) if is_hybrid else 0)

        assert [asked.row for asked in step.samples] == sorted(asked.row for asked in step.samples)
        results = []
        for asked in step.samples:
            sequence, position = rows[asked.row]
            state = states[asked.row] + sum(
                self.store.read(group, tables[sequence], attended)
                for group, tables in enumerate(slotted)
                for attended in attended_positions(self.store.groups[group], position)
            )
            poisoned = step.token_ids[asked.row] == POISON
            results.append(SampleResult(-1, float("nan"), []) if poisoned else self.decide(state, asked))
        return FinishedStep(results)

    def _recur(self, step, sequence, position, token, origin):
        """A state is the same hash, in the last slot of its block, so that a partial copy would lose it."""
        pool, block = self.store.pools[-1], step.block_tables[-1][sequence][0]
        pool[block, -1] = state = chain(int(pool[block, -1]) if position else origin, token)
        for length, snapshot in step.snapshots[sequence] if step.snapshots else ():
            if length == position + 1:
                pool[snapshot, -1] = state
        return state

    def clock(self) -> float:
        return time.perf_counter()

    def decide(self, state, asked):
        token = asked.token if asked.token >= 0 else _sample(state, asked.uniform)
        return SampleResult(token, _logprob(state, token) if asked.logprobs >= 0 else float("nan"), [])

    def load_adapter(self, adapter) -> int:
        slot = next(slot for slot in itertools.count() if slot not in self.adapters)
        self.adapters[slot] = int(adapter.digest)
        return slot

    def unload_adapter(self, slot) -> None:
        del self.adapters[slot]

    def close(self) -> None:
        self.closed += 1


def _state(groups: list[KVGroup], values: list[int], position: int) -> int:
    return sum(values[attended] for group in groups for attended in attended_positions(group, position))


def _values(tokens: list[int], adapter=None) -> list[int]:
    return list(itertools.accumulate(tokens, chain, initial=int(adapter.digest) if adapter else 0))[1:]


def state_after(runner: HistoryRunner, tokens: list[int], adapter=None) -> int:
    return _state(runner.store.groups, _values(tokens, adapter), len(tokens) - 1)


def right_answer(runner: HistoryRunner, request: EngineRequest) -> list[int]:
    """Worked out with no cache at all."""
    values, answer = _values(request.prompt, request.adapter), []
    for position in range(len(values), len(values) + request.max_tokens):
        random = uniform(stream_key(request.seed, 0), position) if request.temperature else 0.0
        answer.append(_sample(_state(runner.store.groups, values, position - 1), random))
        values.append(chain(values[-1], answer[-1]))
    return answer


def right_scores(runner: HistoryRunner, prompt: list[int]) -> list[tuple[int, float]]:
    values = _values(prompt)
    return [
        (token, _logprob(_state(runner.store.groups, values, position), token))
        for position, token in enumerate(prompt[1:])
    ]


class Collector:
    def __init__(self, on_token=lambda collector: False) -> None:
        self.tokens: list[int] = []
        self.outcomes = []
        self._on_token = on_token
        self._done = threading.Event()

    def on_token(self, choice, sampled):
        assert not self.outcomes
        self.tokens.append(sampled.token)
        return self._on_token(self)

    def on_choice_end(self, choice, reason):
        assert not self.outcomes

    def on_finish(self, outcome):
        self.outcomes.append(outcome)
        self._done.set()

    @property
    def outcome(self):
        assert self._done.wait(PATIENCE)
        [outcome] = self.outcomes
        return outcome


def ask(prompt, max_tokens=4, **fields) -> EngineRequest:
    return EngineRequest(prompt=list(prompt), max_tokens=max_tokens, **fields)


def answer(engine, runner, *requests) -> list[Collector]:
    """Submits the requests together, and checks each one's tokens and scores."""
    collectors = [Collector() for _ in requests]
    engine.submit(list(zip(requests, collectors, strict=True)))
    for request, collector in zip(requests, collectors, strict=True):
        assert (collector.outcome.finish_reason, collector.outcome.error) == ("length", None)
        assert collector.tokens == right_answer(runner, request)
        scores = [] if request.prompt_logprobs is None else right_scores(runner, request.prompt)
        assert [(score.token, score.logprob) for score in collector.outcome.prompt_scores] == scores
    return collectors
