"""What holding a reply to a JSON Schema costs in decode speed.

For each of the tests' 50 schemas, one stream decodes with the schema and one without, from the same prompt
and for the same number of steps. Each round swaps their order. Steps a second is the fair measure of the
cost: it charges the schema for its masks and for feeding forced tokens, and gives it nothing for them.
Tokens a second is what a user sees.
"""

import argparse
import json
import time
from dataclasses import dataclass, replace

from benchmarks import ROOT
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.prompts import as_chat
from benchmarks.shared.report import Table, figure
from fleetwing import LLM, SamplingParams
from fleetwing.results import Delta

SCHEMAS = ROOT / "tests/structured/schemas.json"


@dataclass
class Total:
    """Of the steps after the prompt's own."""

    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0

    def add(self, other: "Total") -> None:
        self.seconds += other.seconds
        self.steps += other.steps
        self.tokens += other.tokens


def decode(llm: LLM, subject: str, params: SamplingParams) -> Total:
    """Watches from the engine's thread, since a stream's reader would compete with it for the cores."""
    runtime = llm._runtime
    processor = runtime.prepare_chat(as_chat(f"Write {subject} as JSON."), params)
    arrivals: list[tuple[int, float]] = []  # for each token, its step and its time

    def watch(delta: Delta) -> None:
        if delta.token_ids:
            arrivals.append((runtime.engine.status().steps, time.perf_counter()))

    processor.on_delta = watch
    runtime.submit([processor])
    if error := processor.future.result().error:
        raise SystemExit(f"{subject}: {error}")
    (first_step, start), (last_step, end) = arrivals[0], arrivals[-1]
    if first_step == last_step:
        return Total()
    return Total(end - start, last_step - first_step, sum(step > first_step for step, _ in arrivals))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=6)
    add_count(parser, "--max-tokens", 48, "in a reply")


def main(arguments: argparse.Namespace) -> None:
    schemas = json.loads(SCHEMAS.read_text(encoding="utf-8"))
    greedy = SamplingParams(max_tokens=arguments.max_tokens, temperature=0)

    plain, constrained = Total(), Total()
    steps: dict[str, int] = {}
    with LLM(arguments.model, threads=arguments.threads, speculation="off") as llm:
        decode(llm, "anything", replace(greedy, json_schema={"type": "object"}, max_tokens=8))
        for round in range(arguments.rounds):
            for subject, schema in schemas.items():
                for with_schema in (False, True) if round % 2 else (True, False):
                    if with_schema:
                        run = decode(llm, subject, replace(greedy, json_schema=schema))
                        steps[subject] = run.steps
                        constrained.add(run)
                    else:
                        params = replace(greedy, max_tokens=steps[subject] + 1, ignore_eos=True)
                        plain.add(decode(llm, subject, params))

    table = Table("", "Steps:", "Tokens:", "Steps a second:", "Ratio:", "Tokens a second:", "Ratio:")
    for name, total in ("Plain", plain), ("With a schema", constrained):
        cells = [name, total.steps, total.tokens]
        for count, plain_count in (total.steps, plain.steps), (total.tokens, plain.tokens):
            rate = count / total.seconds
            cells += [figure(rate), f"{rate * plain.seconds / plain_count:.2f}x"]
        table.add(*cells)
