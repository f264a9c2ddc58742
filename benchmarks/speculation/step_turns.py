"""Two engines answer step by step in turns, for differences smaller than the drift between two runs."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, sleep
from types import SimpleNamespace
from typing import NamedTuple

from fleetwing import LLM, Result, SamplingParams
from fleetwing.backends.cpu.reading import READ_PATTERNS
from fleetwing.backends.step import Step, StepHandle


class Answered(NamedTuple):
    results: list[Result]
    seconds: float  # in which it had the turn, from its first draw on


def answer_in_turns(llms: tuple[LLM, LLM], chats: list[object], params: SamplingParams) -> list[Answered]:
    turns = _Turns()
    # Each would settle on a way to read memory of its own, and those differ by a few percent.
    for llm in llms:
        for lowered in llm._runtime.engine.runner.passes.values():
            lowered._tuners = defaultdict(
                lambda: SimpleNamespace(pattern=READ_PATTERNS[0], observe=lambda *_: None)
            )
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(turns.answer, (0, 1), llms, [chats] * 2, [params] * 2)
    assert [result.outputs for result in one.results] == [result.outputs for result in other.results]
    return [one, other]


class _Turns:
    def __init__(self) -> None:
        self._seconds = [0.0, 0.0]
        self._turn = threading.Condition()
        self._holder = 0
        self._done = [False, False]
        self._since: float | None = None

    def answer(self, side: int, llm: LLM, chats: list[object], params: SamplingParams) -> Answered:
        engine, waited, has_drawn = llm._runtime.engine, 0.0, False
        # Trees are sized by what steps cost, which must not include the other engine's turns.
        engine._core.clock = lambda: perf_counter() - waited

        def step_in_turn(step: Step) -> StepHandle:
            nonlocal waited, has_drawn
            asked = perf_counter()
            self._hand_over(side)
            with self._turn:
                self._turn.wait_for(lambda: self._holder == side or self._done[1 - side])
                self._holder = side
            sleep(0.002)  # The other engine's threads spin for a moment.
            self._since = perf_counter()
            waited += self._since - asked
            handle = engine.runner.step(step)
            if not has_drawn:
                self._seconds[side], self._since, has_drawn = 0.0, perf_counter(), bool(step.samples)
            return handle

        try:
            with engine.steps_through(step_in_turn):
                results = llm.chat(chats, params)
        finally:
            self._done[side] = True
            self._hand_over(side)
        return Answered(results, self._seconds[side])

    def _hand_over(self, side: int) -> None:
        with self._turn:
            if self._holder == side and self._since is not None:
                self._seconds[side] += perf_counter() - self._since
                self._holder, self._since = 1 - side, None
            self._turn.notify_all()
