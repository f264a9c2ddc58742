"""Each workload's share of its ceiling, for random weights of Qwen3-0.6B's shape and for SmolLM2-360M.

python -m benchmarks model-shapes [--rounds 15] [--quantization int4]

These are the workloads and ceilings of `fleetwing bench`. On a machine that drifts, two runs of that
command are too far apart, so here the models take turns at each workload and share the ceilings.
"""

import argparse
import shutil
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from fleetwing import LLM
from fleetwing.config import DEFAULT_MODEL
from fleetwing.measure.speed import Benchmark, standard_workloads
from fleetwing.models import load_model
from fleetwing.sources import open_source
from fleetwing.system import cache_folder

QWEN3 = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}


def random_qwen3() -> Path:
    folder = cache_folder() / "benchmarks" / "random-qwen3-0.6b"
    if not (folder / "tokenizer.json").exists():
        from transformers import AutoModelForCausalLM, Qwen3Config

        AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3), dtype="bfloat16").save_pretrained(folder)
        shutil.copyfile(open_source(DEFAULT_MODEL).path / "tokenizer.json", folder / "tokenizer.json")
    return folder


def open_bench(stack: ExitStack, folder: Path, quantization: str) -> Benchmark:
    sizes = {"max_model_len": 4200, "max_batch_size": 16, "kv_cache_tokens": 4400}
    llm = LLM(folder, prefix_caching=False, speculation="off", quantization=quantization, **sizes)
    return Benchmark(stack.enter_context(llm), load_model(folder).vocab_size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--quantization", default="int8")


def main(args: argparse.Namespace) -> None:
    runs = {workload: [] for workload in standard_workloads(512, None, [16], 8192)}
    with ExitStack() as stack:
        folders = open_source(DEFAULT_MODEL).path, random_qwen3()
        benches = [open_bench(stack, folder, args.quantization) for folder in folders]
        benches[1].ceilings = benches[0].ceilings
        for seed in range(args.rounds):
            benches[0].ceilings.measure()
            for workload, rounds in runs.items():
                rounds.append([bench.run(workload, seed) for bench in benches])
        print("| Workload | SmolLM2-360M | Qwen3-0.6B's shape | Ratio |")
        for workload, rounds in runs.items():
            small, large = (
                [bench.summarize(workload, [each[index]]).share_of_ceiling for each in rounds]
                for index, bench in enumerate(benches)
            )
            ratios = [b / a for a, b in zip(small, large, strict=True)]
            spread = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"| {workload.name} | {median(small):.0%} | {median(large):.0%} | {spread} |")
