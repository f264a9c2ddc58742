"""Time between tokens while long prompts arrive among running streams, under each stage policy.

Run it with `python -m benchmarks latency`. The between-token target is three times the undisturbed step,
and the first-token target three times a lone prefill. A request meets both if its first token is on time
and its own p95 time between tokens is within 1.2 times the target.
"""

import argparse
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from fleetwing import LLM, SamplingParams

POLICIES = ("latency-first", "throughput-first", "prefill-first")
STREAMS = 4
STREAM_PROMPT_TOKENS = 32
TOLERANCE = 1.2

Times = list[float]  # when a request was sent, then when each of its tokens came

rng = random.Random(0)


def prompt(tokens: int) -> list[int]:
    return rng.choices(range(100, 10_000), k=tokens)


def follow(llm: LLM, tokens: list[int], max_tokens: int | None, stop: threading.Event) -> Times:
    times = [time.perf_counter()]
    for delta in llm.stream(tokens, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)):
        times += [time.perf_counter()] * len(delta.token_ids)
        if stop.is_set():
            break
    return times


def gaps(times: Times) -> list[float]:
    return [later - earlier for earlier, later in pairwise(times[1:])]


def calibrate(llm: LLM, prompt_tokens: int) -> tuple[float, float]:
    """The undisturbed step of the streams, and the time that one long prompt takes alone."""
    params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
    [stream, *_] = llm.generate([prompt(STREAM_PROMPT_TOKENS) for _ in range(STREAMS)], params)
    [long] = llm.generate([prompt(prompt_tokens)], SamplingParams(max_tokens=1))
    return stream.metrics.decode_seconds / 99, long.metrics.first_token_seconds


def disturb(llm: LLM, prompts: int, prompt_tokens: int, lead: float) -> tuple[list[Times], list[Times]]:
    """Each long prompt is sent when the one before has its short answer."""
    stop = threading.Event()
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(follow, llm, prompt(STREAM_PROMPT_TOKENS), None, stop) for _ in range(STREAMS)]
        try:
            time.sleep(lead)
            arrivals = [follow(llm, prompt(prompt_tokens), 8, stop) for _ in range(prompts)]
        finally:
            stop.set()
        return [stream.result() for stream in streams], arrivals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--prompts", type=int, default=2, help="long prompts for each policy")
    parser.add_argument("--prompt-tokens", type=int, default=2000)


def main(args: argparse.Namespace) -> None:
    # Speculation would send tokens in bursts, whose zero gaps flatter every percentile.
    options = {"threads": args.threads, "speculation": "off"}
    with LLM(args.model, **options) as llm:
        step, prefill = calibrate(llm, args.prompt_tokens)
    tpot, ttft = 3 * step, 3 * prefill
    print(f"Undisturbed step {step * 1000:.1f} ms, lone prefill {prefill:.2f} s")
    print(f"tpot_target {tpot * 1000:.1f} ms, ttft_target {ttft:.2f} s\n")
    print("policy            p95/target  worst/target  mean first token  predictor error  met both")
    for policy in POLICIES:
        targets = {"tpot_target": tpot, "ttft_target": None if policy == "prefill-first" else ttft}
        with LLM(args.model, stage_policy=policy, **options, **targets) as llm:
            streams, arrivals = disturb(llm, args.prompts, args.prompt_tokens, lead=30 * step)
            error = llm._runtime.engine.status().predictor_error
        # Only gaps that overlap a prompt's wait count, or quiet stretches would hide the stalls.
        disturbed = [
            later - earlier
            for times in streams
            for earlier, later in pairwise(times[1:])
            if any(sent < later and earlier < first for sent, first, *_ in arrivals)
        ]
        first_token = np.mean([first - sent for sent, first, *_ in arrivals])
        met = [
            times[1] - times[0] <= ttft and np.percentile(gaps(times), 95) <= TOLERANCE * tpot
            for times in streams + arrivals
        ]
        print(
            f"{policy:<16}  {np.percentile(disturbed, 95) / tpot:>10.2f}  {max(disturbed) / tpot:>12.2f}  "
            f"{first_token:>14.2f} s  {error:>15.1%}  {sum(met):>3} of {len(met)}"
        )
