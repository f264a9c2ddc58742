"""How time and memory grow when a job is ten times as large: a request file, a queue, and a prompt.

python -m benchmarks scaling [--jobs edge-llm openai queue prompt] [--rounds 3]

Each job has a process of its own and one compute thread, and counts CPU time. The time of a job of size 1 is
subtracted, so that loading hides no growth. The model is a tiny random one, so that its arithmetic hides none
either. For the prompt it has a window, without which attention itself grows with the square of the length.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median
from time import process_time
from typing import NamedTuple

from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.cli.main import main as fleetwing
from fleetwing.sources import open_source
from fleetwing.system import peak_memory

SIZES = {"edge-llm": 1_000, "openai": 1_000, "queue": 1_000, "prompt": 20_000}  # requests, or words
FILE_JOBS = ("edge-llm", "openai")
WORDS = ["harbour", "boat", "net", "ferry", "bakery", "lamp", "stone", "summer"]
NEW_TOKENS = 4


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


def texts(count: int, words: int = 20) -> list[str]:
    """More of them begin with the same ones, which a resumed run then keeps."""
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def request_file(job: str, size: int) -> str:
    bodies = [{"messages": [{"role": "user", "content": text}]} for text in texts(size)]
    if job == "edge-llm":
        return json.dumps({"max_generate_length": NEW_TOKENS, "requests": bodies})
    lines = (
        {"custom_id": str(number), "url": "/v1/chat/completions", "body": body | {"max_tokens": NEW_TOKENS}}
        for number, body in enumerate(bodies)
    )
    return "\n".join(map(json.dumps, lines))


def run_job(job: str, size: int, model: Path, resume: bool) -> Cost:
    """To resume is to find the output of the same job, whose file has since grown by a tenth."""
    start = process_time()
    if job in FILE_JOBS:
        requests, output = model / "requests", model / f"{job}-{size}"
        requests.write_text(request_file(job, size + size // 10 + 1 if resume else size))
        arguments = ["run", str(requests), "-o", str(output), "-m", str(model), "--threads", "1"]
        with redirect_stdout(log := StringIO()), redirect_stderr(log):
            code = fleetwing([*arguments, "--resume" if resume else "--restart"])
        assert code == 0 and (f"{size:,} of them kept" in log.getvalue()) == resume, log.getvalue()
    else:
        prompts = texts(size) if job == "queue" else texts(1, words=size)
        with LLM(model, threads=1, attention_window=1024, sink_tokens=4, max_model_len=2**19) as llm:
            results = llm.generate(prompts, SamplingParams(max_tokens=NEW_TOKENS))
        assert not any(result.error for result in results), results[0].error
    return Cost(process_time() - start, peak_memory())


def measure(job: str, size: int, model: Path, resume: bool = False) -> Cost:
    if resume:
        measure(job, size, model)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run_job, job, size, model, resume).result()


def print_row(job: str, model: Path, rounds: int, resume: bool) -> None:
    sizes = (1, SIZES[job], 10 * SIZES[job])
    costs = [[measure(job, size, model, resume) for size in sizes] for _ in range(rounds)]
    fixed, *sized = (Cost(*map(median, zip(*of_size, strict=True))) for of_size in zip(*costs, strict=True))
    seconds = [cost.seconds - fixed.seconds for cost in sized]
    megabytes = [cost.peak_bytes / 1e6 for cost in sized]
    cells = [f"{small:.2f} | {large:.2f} | {large / small:.1f}x" for small, large in (seconds, megabytes)]
    print(f"| {job}{' --resume' * resume} | {SIZES[job]:,} | {' | '.join(cells)} |", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--rounds", type=int, default=3)


def main(arguments: argparse.Namespace) -> None:
    tokenizer = open_source("HuggingFaceTB/SmolLM2-135M-Instruct").path
    with tempfile.TemporaryDirectory() as name:
        os.environ["FLEETWING_CACHE"] = name
        model = save_random_llama(Path(name, "model"), tokenizer_from=tokenizer, vocab_size=49152)
        measure("queue", 1, model)  # packs the weights
        print("| Job | Size | CPU seconds | At 10x | Growth | Peak MB | At 10x | Growth |")
        print("|---" * 8 + "|")
        for job in arguments.jobs:
            for resume in (False, True) if job in FILE_JOBS else (False,):
                print_row(job, model, arguments.rounds, resume)
