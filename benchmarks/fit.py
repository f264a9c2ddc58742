"""How close `fleetwing fit` comes to real runs, in peak resident memory and tokens a second.

Predictions and runs alternate, each in a new process, and the medians are compared. A first run, which is not
counted, packs the weights. The exit code is 1 if memory is more than 10% off, or one stream's speed 30%.
"""

import argparse
import json
import subprocess
import sys
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.shared import report
from benchmarks.shared.options import add_common
from benchmarks.shared.peers import title_of
from benchmarks.shared.report import Table, note
from benchmarks.shared.turns import in_new_process
from fleetwing import LLM, SamplingParams, system

LIMITS = {"memory_bytes": 0.1, "decode_tokens_per_second": 0.3, "prefill_tokens_per_second": float("inf")}
REPLY_TOKENS = 128
PROSE = "The harbour town wakes before dawn, when the first boats come back with the night's catch. "


def predict(model: str, quantization: str, threads: int) -> dict[str, Any]:
    flags = ["--quantization", quantization, "--threads", str(threads), "--json", "/dev/stdout"]
    done = subprocess.run([sys.executable, "-m", "fleetwing", "fit", model, *flags], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    formats = json.loads(done.stdout)["formats"]
    return next((each for each in formats if each["is_default"]), formats[0])


def run(model: str, quantization: str, threads: int, tokens: int) -> dict[str, float]:
    """Fills the cache with `tokens` tokens and reads the peak memory. Then it times a prompt and a reply."""
    import typer

    from fleetwing.cli.main import app

    # The prediction is for a command, whose parsing of flags takes some 15 MB.
    typer.main.get_command(app).commands["chat"].make_context("chat", ["--model", model])
    with LLM(model, quantization=quantization, threads=threads, device="cpu", speculation="off") as llm:
        if "generate" not in llm._runtime.tasks:
            return _run_pooling(llm, tokens)
        text = llm._runtime.renderer.encode(PROSE)

        def token_times(first: int, length: int, new: int) -> list[float]:
            """Another `first` token keeps the prefix cache out of it."""
            prompt = [text[first], *(text * length)[: length - 1]]
            params, started = SamplingParams(max_tokens=new, ignore_eos=True, seed=0), perf_counter()
            return [perf_counter() - started for delta in llm.stream(prompt, params) for _ in delta.token_ids]

        token_times(0, tokens - 16, 8)
        memory, prompt = system.peak_memory(), min(512, tokens - 16)
        prefill = prompt / token_times(1, prompt, 1)[0]
        times = token_times(2, 64, REPLY_TOKENS)
        return dict(zip(LIMITS, (memory, (len(times) - 1) / (times[-1] - times[0]), prefill), strict=True))


def _run_pooling(llm: LLM, tokens: int) -> dict[str, float]:
    def compute(length: int, count: int) -> None:
        texts = [f"{index} " + "the " * (length - 6) for index in range(count)]  # a token a word
        if "embed" in llm._runtime.tasks:
            llm.embed(texts, truncate=True)
        else:
            llm.rerank("town", texts, truncate=True)

    compute(tokens, 2)
    memory, length, started = system.peak_memory(), min(256, tokens), perf_counter()
    compute(length, 16)
    return {"memory_bytes": memory, "prefill_tokens_per_second": 16 * length / (perf_counter() - started)}


def errors(format: str, arguments: argparse.Namespace) -> dict[str, float]:
    """Of each figure that is predicted for this model."""
    case = arguments.model, format, arguments.threads
    predicted = [predict(*case)]
    in_new_process(run, *case, min(256, predicted[0]["memory_tokens"]))
    measured = [in_new_process(run, *case, predicted[0]["memory_tokens"])]
    for _ in range(arguments.rounds - 1):
        predicted.append(predict(*case))
        measured.append(in_new_process(run, *case, predicted[-1]["memory_tokens"]))
    report.measured[format] = {"predicted": predicted, "measured": measured}
    found = {}
    for name in (name for name in measured[0] if predicted[0][name] is not None):
        said, real = (median(each[name] for each in runs) for runs in (predicted, measured))
        note(f"{format}, {name}: {said:,.0f} predicted, and {real:,.0f} measured")
        found[name] = said / real - 1
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=5)
    parser.add_argument("--formats", nargs="+", default=["int8", "int4"], help="values of --quantization")


def main(arguments: argparse.Namespace) -> int:
    found = [errors(format, arguments) for format in arguments.formats]
    cells = (" / ".join(f"{each[name]:+.1%}" for each in found if name in each) for name in LIMITS)
    Table("Model", "Memory:", "One stream:", "Prompt:").add(title_of(arguments.model), *cells)
    return int(any(abs(error) > LIMITS[name] for each in found for name, error in each.items()))
