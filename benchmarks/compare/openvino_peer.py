"""OpenVINO GenAI's continuous batching, from the same GGUF file, greedy and with its default precisions."""

import itertools
import sys
from time import perf_counter

import numpy as np
import openvino
import openvino_genai

from benchmarks.compare import serve
from benchmarks.shared.peers import gguf
from benchmarks.shared.workloads import Row

name, format, threads = sys.argv[1:]
scheduling = openvino_genai.SchedulerConfig()
scheduling.enable_prefix_caching = True
scheduling.max_num_batched_tokens = 2048
scheduling.cache_size = 2
pipeline = openvino_genai.ContinuousBatchingPipeline(
    str(gguf(name, format)), scheduling, "CPU", {"INFERENCE_NUM_THREADS": int(threads)}
)
numbers = itertools.count(1)


def seconds_for(row: Row) -> float:
    config = openvino_genai.GenerationConfig(max_new_tokens=row.steps + 1, ignore_eos=True)
    prompts = row.prompts(0 if row.steps else next(numbers))
    start = perf_counter()
    handles = [
        pipeline.add_request(next(numbers), openvino.Tensor(np.array([ids])), config) for ids in prompts
    ]
    while not all(handle.can_read() for handle in handles):
        pipeline.step()
    if row.steps:
        start = perf_counter()
        for _ in range(row.steps):
            assert pipeline.has_non_finished_requests()
            pipeline.step()
    assert not pipeline.has_non_finished_requests()
    return perf_counter() - start


serve(seconds_for)
