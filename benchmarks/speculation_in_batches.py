"""Whether the default speculation slows a full batch down.

    python benchmarks/speculation_in_batches.py PROMPTS.jsonl

The difference is smaller than a machine's drift from one run to the next. So a plain engine and a default one
answer the same batch step by step in turns, and each is charged all the time in which it has the turn.
"""

import argparse
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter, sleep

from fleetwing import LLM, SamplingParams


class Turns:
    def __init__(self) -> None:
        self.seconds = [0.0, 0.0]
        self._turn = threading.Condition()
        self._holder = 0
        self._done = [False, False]
        self._since: float | None = None

    def answer(self, side: int, llm: LLM, chats: list[object], params: SamplingParams) -> list[object]:
        engine, waited = llm._runtime.engine, 0.0
        # Trees are sized by what steps cost, which must not include the other engine's turns.
        engine._stepper._clock = lambda: perf_counter() - waited

        def step_in_turn(step):
            nonlocal waited
            asked = perf_counter()
            self._hand_over(side)
            with self._turn:
                self._turn.wait_for(lambda: self._holder == side or self._done[1 - side])
                self._holder = side
            sleep(0.002)  # The other engine's threads spin for a moment.
            self._since = perf_counter()
            waited += self._since - asked
            return engine.backend.step(step)

        with engine.steps_through(step_in_turn):
            results = llm.chat(chats, params)
        self._done[side] = True
        self._hand_over(side)
        return [result.outputs for result in results]

    def _hand_over(self, side: int) -> None:
        with self._turn:
            if self._holder == side and self._since is not None:
                self.seconds[side] += perf_counter() - self._since
                self._holder, self._since = 1 - side, None
            self._turn.notify_all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    prompts = [json.loads(line)["prompt"] for line in arguments.prompts.read_text().splitlines()]
    batches, totals = len(prompts) // arguments.streams, [0.0, 0.0]
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=0)
    with LLM(speculation="off") as plain, LLM() as default, ThreadPoolExecutor(2) as pool:
        for batch in range(batches):
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts[batch::batches]]
            for llm in (plain, default):  # Neither then waits for a prefill.
                llm.chat(chats, SamplingParams(max_tokens=1))
            turns = Turns()
            one, other = pool.map(turns.answer, (0, 1), (plain, default), [chats] * 2, [params] * 2)
            assert one == other
            totals = [total + seconds for total, seconds in zip(totals, turns.seconds, strict=True)]
            print(f"Batch {batch + 1}: {turns.seconds[0] / turns.seconds[1]:.3f}x", flush=True)
    print(f"All: {totals[0] / totals[1]:.3f}x the speed of plain decoding, until each batch's last token")


if __name__ == "__main__":
    main()
