"""Time from the start of a process to its first token, beside llama.cpp, and our peak memory.

    python -m benchmarks startup 360M --formats int8 Q4_K_M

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

from benchmarks.compare.command import EQUIVALENTS
from benchmarks.shared.peers import PROGRAMS, SIZES, gguf, our_model
from fleetwing.system import usable_cpus

QUESTION = "Name a colour."
FIRST_TOKEN = f"""
import sys
from fleetwing import LLM, SamplingParams
llm = LLM(sys.argv[1], quantization=sys.argv[2])
for delta in llm.stream([{{"role": "user", "content": {QUESTION!r}}}], SamplingParams(max_tokens=1)):
    print(delta.text, flush=True)
"""
# 16 prompts of 480 tokens and their answers fill 256 blocks.
PEAK_MEMORY = """
import random, sys
from fleetwing import LLM, SamplingParams
from fleetwing.system import peak_memory
llm = LLM(sys.argv[1], quantization=sys.argv[2])
llm.generate([[1]], SamplingParams(max_tokens=1))  # Mapped weights count once they are read.
runner, after_load = llm._runtime.engine.runner, peak_memory()
prompts = [random.choices(range(9000), k=480) for _ in range(16)]
llm.generate(prompts, SamplingParams(max_tokens=32, ignore_eos=True))
weights, kv = runner.weight_bytes, 256 * runner.store.groups[0].block_bytes
print(f"weights {weights / 1e6:.0f} MB; loading took another {(after_load - weights) / 1e6:.0f} MB;")
print(f"  with {kv / 1e6:.0f} MB of KV in use, {(peak_memory() - weights - kv) / 1e6:.0f} MB beyond both")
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--formats", nargs="+", choices=EQUIVALENTS, default=["int8", "int4"])
    parser.add_argument("--first", action="store_true", help="time first starts too")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--skip-memory", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    for format in arguments.formats:
        model, file = our_model(arguments.size, format), gguf(arguments.size, EQUIVALENTS[format])
        ours = [sys.executable, "-c", FIRST_TOKEN, *model]
        peer = [str(PROGRAMS / "llama-completion"), "-m", str(file), "-t", str(usable_cpus()), "-p", QUESTION]
        peer += ["-n", "1", "--single-turn", "--no-display-prompt"]
        trimmed = [*peer, "-c", "512", "--no-warmup", "--fit", "off"]
        starts = {
            "llama.cpp": partial(seconds_to_output, peer),
            "llama.cpp, with its start trimmed": partial(seconds_to_output, trimmed),
            "fleetwing": partial(seconds_to_output, ours),
        } | ({"fleetwing, first start": partial(seconds_of_first_start, ours)} if arguments.first else {})
        rounds = [[start() for start in starts.values()] for _ in range(arguments.rounds + 1)][1:]
        print(f"{format}: llama.cpp's file has {file.stat().st_size / 1e6:.0f} MB")
        for index, name in enumerate(starts):
            seconds = median(times[index] for times in rounds)
            usual, least = (median(times[index] / times[other] for times in rounds) for other in (0, 1))
            print(
                f"{format} {name}: {seconds:.3f} s; {usual:.2f}x llama.cpp, {least:.2f}x trimmed", flush=True
            )

        if not arguments.skip_memory:
            with tempfile.TemporaryDirectory() as cache:
                for start in ("first", "second"):
                    print(f"{format}, {start} start: ", end="", flush=True)
                    environment = os.environ | {"FLEETWING_CACHE": cache}
                    subprocess.run([sys.executable, "-c", PEAK_MEMORY, *model], env=environment, check=True)
