"""`transformers` on PyTorch's CPU kernels. Only the forward passes are timed: nothing is sampled."""

import sys
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM

from benchmarks.compare import serve
from benchmarks.shared.workloads import Row

name, format, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
model = AutoModelForCausalLM.from_pretrained(name, dtype={"bf16": torch.bfloat16}[format])


@torch.inference_mode()
def seconds_for(row: Row) -> float:
    prompts = torch.tensor(row.prompts())
    start = perf_counter()
    cache = model(prompts, logits_to_keep=1).past_key_values
    if row.steps:
        start = perf_counter()
    for step in range(row.steps):
        model(torch.full((row.streams, 1), 100 + 37 * step), past_key_values=cache)
    return perf_counter() - start


serve(seconds_for)
