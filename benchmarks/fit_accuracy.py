"""Compares what `fleetwing fit` predicts with real runs: peak resident memory, and tokens a second.

    python -m benchmarks fit-accuracy HuggingFaceTB/SmolLM2-360M-Instruct --formats int8,int4

Predictions and runs alternate, each in a new process, and the medians are compared. A first run, which is not
counted, packs the weights. The exit code is 1 if memory is more than 10% off, or one stream's speed 30%.
"""

import argparse
import json
import subprocess
import sys
from statistics import median
from time import perf_counter

LIMITS = {"memory_bytes": 0.1, "decode_tokens_per_second": 0.3, "prefill_tokens_per_second": None}
RUN = "import json, sys, benchmarks.fit_accuracy as f; print(json.dumps(f.run(*json.loads(sys.argv[1]))))"
REPLY_TOKENS = 128
PROSE = "The harbour town wakes before dawn, when the first boats come back with the night's catch. "


def predict(model: str, quantization: str, threads: int | None) -> dict:
    flags = ["--quantization", quantization, *(["--threads", str(threads)] if threads else [])]
    report = _output_of("-m", "fleetwing", "fit", model, *flags, "--json", "/dev/stdout")
    return next((each for each in report["formats"] if each["is_default"]), report["formats"][0])


def measure(model: str, quantization: str, threads: int | None, tokens: int) -> dict:
    return _output_of("-c", RUN, json.dumps([model, quantization, threads, tokens]))


def _output_of(*args: str) -> dict:
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def run(model: str, quantization: str, threads: int | None, tokens: int) -> dict:
    """Fills the cache with `tokens` tokens and reads the peak memory. Then it times a prompt and a reply."""
    import typer

    from fleetwing import LLM, SamplingParams, system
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


def _run_pooling(llm, tokens: int) -> dict:
    from fleetwing import system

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


def compare(model: str, quantization: str, threads: int | None, rounds: int) -> bool:
    """Prints a line for each figure, and returns whether all are within their limits."""
    predicted, measured, is_close = [], [], True
    for _ in range(rounds):
        predicted.append(predict(model, quantization, threads))
        if not measured:
            measure(model, quantization, threads, min(256, predicted[0]["memory_tokens"]))
        measured.append(measure(model, quantization, threads, predicted[-1]["memory_tokens"]))
    for figure in measured[0]:
        if predicted[0][figure] is None:
            continue
        said, real = (median(each[figure] for each in runs) for runs in (predicted, measured))
        unit, error, limit = 1e6 if figure == "memory_bytes" else 1, said / real - 1, LIMITS[figure]
        is_off = limit is not None and abs(error) > limit
        is_close &= not is_off
        name = figure.replace("bytes", "MB").replace("_", " ")
        cells = f"{said / unit:,.1f} | {real / unit:,.1f} | {error:+.1%}{' (off)' * is_off}"
        print(f"| {model} | {quantization} | {name} | {cells} |", flush=True)
    return is_close


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+")
    parser.add_argument("--formats", default="auto", help="values of --quantization, with commas between")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)


def main(args: argparse.Namespace) -> int:
    print("| Model | Format | Figure | Predicted | Measured | Error |\n|---|---|---|---|---|---|")
    cases = [(model, each) for model in args.models for each in args.formats.split(",")]
    return sum(not compare(*case, args.threads, args.rounds) for case in cases) and 1
