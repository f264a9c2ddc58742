"""Time from the start of a process to its first token, beside llama.cpp, and our peak memory.

    python benchmarks/startup.py 360M

Both engines have run once before, so their files are in the page cache. Both apply the chat template.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from statistics import median
from time import perf_counter

from compare import EQUIVALENTS
from peers import PROGRAMS, SIZES, gguf, model_id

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
backend, after_load = llm._runtime.engine.backend, peak_memory()
prompts = [random.choices(range(9000), k=480) for _ in range(16)]
llm.generate(prompts, SamplingParams(max_tokens=32, ignore_eos=True))
weights, kv = backend.weight_bytes, 256 * backend.store.groups[0].block_bytes
print(f"weights {weights / 1e6:.0f} MB; loading took another {(after_load - weights) / 1e6:.0f} MB;")
print(f"  with {kv / 1e6:.0f} MB of KV in use, {(peak_memory() - weights - kv) / 1e6:.0f} MB beyond both")
"""


def seconds_to_output(command: list[str]) -> float:
    start = perf_counter()
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **quiet) as process:
        assert process.stdout and process.stdout.read(1), f"{command[0]} printed nothing"
        seconds = perf_counter() - start
        process.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--skip-memory", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    for quantization in ("int8", "int4"):
        model = [model_id(arguments.size), quantization]
        peer = [
            str(PROGRAMS / "llama-completion"),
            "-m",
            str(gguf(arguments.size, EQUIVALENTS[quantization])),
        ]
        peer += ["-t", str(usable_cpus()), "-p", QUESTION, "-n", "1", "--single-turn", "--no-display-prompt"]
        commands = {
            "fleetwing": [sys.executable, "-c", FIRST_TOKEN, *model],
            "llama.cpp": peer,
            "llama.cpp, with its start trimmed": [*peer, "-c", "512", "--no-warmup", "--fit", "off"],
        }
        rounds = [
            [seconds_to_output(command) for command in commands.values()] for _ in range(arguments.rounds + 1)
        ]
        for index, name in enumerate(commands):
            seconds = median(times[index] for times in rounds[1:])
            ratio = median(times[0] / times[index] for times in rounds[1:])
            print(f"{quantization} {name}: {seconds:.3f} s; ours takes {ratio:.2f}x that", flush=True)

        if not arguments.skip_memory:
            with tempfile.TemporaryDirectory() as cache:
                for start in ("first", "second"):
                    print(f"{quantization}, {start} start: ", end="", flush=True)
                    environment = os.environ | {"FLEETWING_CACHE": cache}
                    subprocess.run([sys.executable, "-c", PEAK_MEMORY, *model], env=environment, check=True)


if __name__ == "__main__":
    main()
