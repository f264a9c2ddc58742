"""From the start of a process to its first token, beside llama.cpp, and our peak memory.

The models' files are in the page cache, and both engines apply the chat template. A first start has an empty
weight cache, so it also digests and packs the model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks.shared.options import add_common
from benchmarks.shared.peers import EQUIVALENTS, PROGRAMS, our_model, quantized, title_of
from benchmarks.shared.report import Table
from benchmarks.shared.turns import ratios, take_turns

QUESTION = "Name a colour."
TRIMMED = "-c 512 --no-warmup --fit off"  # llama.cpp then starts soonest
FIRST_TOKEN = f"""
import sys
from fleetwing import LLM, SamplingParams
llm = LLM(sys.argv[1], quantization=sys.argv[2], threads=int(sys.argv[3]))
for delta in llm.stream([{{"role": "user", "content": {QUESTION!r}}}], SamplingParams(max_tokens=1)):
    print(delta.text, flush=True)
"""
# 16 prompts of 480 tokens and their answers fill 256 blocks.
PEAK_MEMORY = """
import random, sys
from fleetwing import LLM, SamplingParams
from fleetwing.system import peak_memory
llm = LLM(sys.argv[1], quantization=sys.argv[2], threads=int(sys.argv[3]))
llm.generate([[1]], SamplingParams(max_tokens=1))  # Mapped weights count once they are read.
runner, after_load = llm._runtime.engine.runner, peak_memory()
prompts = [random.choices(range(9000), k=480) for _ in range(16)]
llm.generate(prompts, SamplingParams(max_tokens=32, ignore_eos=True))
print(runner.weight_bytes, after_load, 256 * runner.store.groups[0].block_bytes, peak_memory())
"""


def seconds_to_output(command: list[str], environment: dict[str, str] | None = None) -> float:
    start = perf_counter()
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, **quiet) as process:
        assert process.stdout and process.stdout.read(1), f"{command[0]} printed nothing"
        seconds = perf_counter() - start
        process.communicate()
    return seconds


def seconds_of_first_start(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return seconds_to_output(command, os.environ | {"FLEETWING_CACHE": cache})


def timings(format: str, arguments: argparse.Namespace) -> dict[str, str]:
    file, threads = quantized(arguments.model, EQUIVALENTS[format]), str(arguments.threads)
    ours = [sys.executable, "-c", FIRST_TOKEN, *our_model(arguments.model, format), threads]
    peer = [str(PROGRAMS / "llama-completion"), "-m", str(file), "-t", threads, "-p", QUESTION]
    peer += ["-n", "1", "--single-turn", "--no-display-prompt"]
    starts = {
        "Seconds to llama.cpp's first token": partial(seconds_to_output, peer),
        f"The same with `{TRIMMED}`": partial(seconds_to_output, [*peer, *TRIMMED.split()]),
        "Ours, on later starts": partial(seconds_to_output, ours),
    } | ({"Ours, on a first start": partial(seconds_of_first_start, ours)} if arguments.first else {})
    seconds = take_turns(format, starts, arguments.rounds, warm_up=True)
    usual, trimmed, later, *_ = seconds.values()
    return {
        "llama.cpp's file, MB": f"{file.stat().st_size / 1e6:,.0f}",
        **{name: f"{median(own):.2f}" for name, own in seconds.items()},
        "Our later starts over llama.cpp's": f"{median(ratios(later, usual)):.2f}x",
        "The same, with those flags": f"{median(ratios(later, trimmed)):.2f}x",
    }


def memory(format: str, arguments: argparse.Namespace) -> dict[str, str]:
    command = [sys.executable, "-c", PEAK_MEMORY, *our_model(arguments.model, format), str(arguments.threads)]
    sizes = {}
    with tempfile.TemporaryDirectory() as cache:
        for start in ("a first start", "a later start"):
            said = subprocess.check_output(command, env=os.environ | {"FLEETWING_CACHE": cache})
            weights, loaded, kv, peak = map(int, said.split())
            sizes["Our weights"] = weights
            sizes[f"Peak memory at the first token, on {start}"] = loaded
            sizes[f"Peak beyond the weights and {kv / 1e6:.0f} MB of KV, on {start}"] = peak - weights - kv
    return {f"{name}, MB": f"{size / 1e6:,.0f}" for name, size in sizes.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=9)
    formats = [format for format in EQUIVALENTS if format != "defaults"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=["int8", "int4"])
    parser.add_argument("--first", action="store_true", help="time first starts too")
    parser.add_argument("--skip-memory", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    if not (PROGRAMS / "llama-completion").exists():
        sys.exit("llama-completion is missing. First run: python -m benchmarks peers")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    columns = [
        timings(format, arguments) | ({} if arguments.skip_memory else memory(format, arguments))
        for format in arguments.formats
    ]
    table = Table(title_of(arguments.model), *(f"{format}:" for format in arguments.formats))
    for name in columns[0]:
        table.add(name, *(column[name] for column in columns))
