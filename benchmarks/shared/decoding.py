"""The decode speed of an engine in this process."""

from dataclasses import replace
from statistics import median

from benchmarks.shared.report import figure
from benchmarks.shared.turns import ratios
from benchmarks.shared.workloads import Row
from fleetwing import LLM, SamplingParams


def decode_rate(llm: LLM, row: Row, adapters: tuple[str | None, ...] = (None,)) -> float:
    params = SamplingParams(max_tokens=2 * row.steps + 1, temperature=0.8, top_p=0.9, ignore_eos=True, seed=0)
    names = [adapters[stream % len(adapters)] for stream in range(row.streams)]
    each = [replace(params, adapter=name, speculate=False) for name in names]
    results = llm.generate(row.prompts(), each)
    return row.streams * 2 * row.steps / max(result.metrics.decode_seconds for result in results)


def against_first(rates: dict[str, list[float]]) -> dict[str, str]:
    """A table's cells: the first one's rate, and the others' ratios to it."""
    first, *others = rates
    cells = {name: f"{median(ratios(rates[name], rates[first])):.2f}x" for name in others}
    return {first: f"{figure(median(rates[first]))} tokens a second"} | cells
