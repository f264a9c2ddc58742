"""How time and memory grow with ten times the job: a request file, a queue, a prompt, and beams after one.

Each job has a process of its own and one compute thread, and counts CPU time. The time of a job of size 1 is
subtracted, so that loading hides no growth. The model is a tiny random one, so that its arithmetic hides none
either. For the prompt it has a window, without which attention itself grows with the square of the length.
"""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median
from time import process_time
from typing import NamedTuple

from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table, figure
from benchmarks.shared.turns import in_new_process, take_turns
from fleetwing import LLM, SamplingParams
from fleetwing.cli.main import main as fleetwing
from fleetwing.system import peak_memory

JOBS = {
    "edge-llm": "An Edge-LLM request file",
    "openai": "An OpenAI batch file",
    "queue": "The queue",
    "prompt": "A prompt",
    "beams": "Beam search after a prompt",
}
FILE_JOBS = ("edge-llm", "openai")
PROMPT_JOBS = ("prompt", "beams")
WORDS = ["harbour", "boat", "net", "ferry", "bakery", "lamp", "stone", "summer"]
NEW_TOKENS = 4
BEAMS = SamplingParams(beam_width=8, max_tokens=256, ignore_eos=True)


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
            results = llm.generate(
                prompts, BEAMS if job == "beams" else SamplingParams(max_tokens=NEW_TOKENS)
            )
        assert not any(result.error for result in results), results[0].error
    return Cost(process_time() - start, peak_memory())


def measure(job: str, size: int, model: Path, resume: bool = False) -> Cost:
    if resume:
        measure(job, size, model)
    return in_new_process(run_job, job, size, model, resume)


def growth(job: str, size: int, model: Path, rounds: int, resume: bool) -> Iterator[str]:
    """Of CPU seconds and then of peak MB: the small job's, the large one's, and their ratio."""
    runs = {each: partial(measure, job, each, model, resume) for each in (1, size, 10 * size)}
    costs = take_turns(f"{job}{' --resume' * resume}", runs, rounds).values()
    fixed, *sized = (Cost(*map(median, zip(*own, strict=True))) for own in costs)
    seconds = [cost.seconds - fixed.seconds for cost in sized]
    for small, large in seconds, [cost.peak_bytes / 1e6 for cost in sized]:
        yield from (figure(small), figure(large), f"{large / small:.1f}x")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, rounds=3, threads=None)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add_count(parser, "--requests", 1000, "in the small job, whose prompt has twenty words for each")


def main(arguments: argparse.Namespace) -> None:
    from benchmarks.shared.random_models import save_tiny  # Here it adds nothing to a job's memory.

    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLEETWING_CACHE"] = folder
        model = save_tiny(Path(folder, "model"))
        measure("queue", 1, model)  # packs the weights
        table = Table("Job", "From:", "CPU seconds:", "At 10x:", "Time:", "Peak MB:", "At 10x:", "Memory:")
        for job in arguments.jobs:
            size, unit = (
                (20 * arguments.requests, "words") if job in PROMPT_JOBS else (arguments.requests, "requests")
            )
            for resume in (False, True) if job in FILE_JOBS else (False,):
                cells = growth(job, size, model, arguments.rounds, resume)
                table.add(JOBS[job] + ", with `--resume`" * resume, f"{size:,} {unit}", *cells)
