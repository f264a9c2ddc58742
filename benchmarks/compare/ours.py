"""Fleetwing through its public API, with scheduling, top-p sampling and detokenizing included."""

import itertools
import sys
from time import perf_counter

from benchmarks.compare import serve
from benchmarks.shared.peers import HYBRIDS, our_model, size_of
from benchmarks.shared.workloads import Row
from fleetwing import LLM, SamplingParams

name, format, threads = sys.argv[1:]
model, quantization = our_model(name, format)
PLAIN = {"quantization": quantization, "kv_cache_tokens": 16384, "speculation": "off"}
PLAIN |= {"kv_cache_states": 96} if size_of(name) in HYBRIDS else {}  # Each pin below holds two.
is_plain = format != "defaults"
llm = LLM(model, threads=int(threads), **(PLAIN if is_plain else {}))
seeds = itertools.count()
prepared: set[Row] = set()


def seconds_for(row: Row) -> float:
    seed = next(seeds)  # An answer that it had seen before would flatter speculation.
    params = SamplingParams(max_tokens=row.steps + 1, temperature=0.8, top_p=0.9, ignore_eos=True, seed=seed)
    if not row.steps:
        prompts = row.prompts(seed)
        start = perf_counter()
        [result] = llm.generate(prompts, params)
        assert result.num_cached_tokens == 0
        return perf_counter() - start
    # With their prompts already computed, all the streams start to decode in the same step.
    if row not in prepared:
        prepared.add(row)
        for prompt in row.prompts():
            llm.pin_prefix(prompt)
    results = llm.generate(row.prompts(), params)
    if is_plain:
        assert all(result.metrics.mean_batch_size == row.streams for result in results)
        assert all(result.metrics.tokens_per_step == 1 for result in results)
    return max(result.metrics.decode_seconds for result in results)


serve(seconds_for)
