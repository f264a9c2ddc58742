"""Time between tokens while long prompts arrive among running streams, under each stage policy.

The between-token target is three times the undisturbed step, and the first-token target three times a lone
prefill. A request meets both if its first token is on time and its own p95 time between tokens is within 1.2
times the target. Each round measures the targets anew.
"""

import argparse
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np

from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table, note, spread
from benchmarks.shared.turns import take_turns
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


def outcome(streams: list[Times], arrivals: list[Times], tpot: float, ttft: float) -> list[float]:
    """p95 between tokens over its target, a long prompt's first token, and the requests that met both."""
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
    return [np.percentile(disturbed, 95) / tpot, first_token, int(sum(met))]


def one_round(arguments: argparse.Namespace) -> dict[str, list[float]]:
    """By policy: its outcome, and the predictor's error."""
    # Speculation would send tokens in bursts, whose zero gaps flatter every percentile.
    load, found = partial(LLM, arguments.model, threads=arguments.threads, speculation="off"), {}
    with load() as llm:
        step, prefill = calibrate(llm, arguments.prompt_tokens)
    tpot, ttft = 3 * step, 3 * prefill
    note(f"tpot_target {tpot * 1000:.1f} ms, ttft_target {ttft:.2f} s")
    for policy in POLICIES:
        targets = {"tpot_target": tpot, "ttft_target": None if policy == "prefill-first" else ttft}
        with load(stage_policy=policy, **targets) as llm:
            times = disturb(llm, arguments.prompts, arguments.prompt_tokens, lead=30 * step)
            found[policy] = [*outcome(*times, tpot, ttft), llm._runtime.engine.status().predictor_error]
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=5)
    add_count(parser, "--prompts", 2, "long prompts for each policy")
    add_count(parser, "--prompt-tokens", 2000, "in each")


def main(arguments: argparse.Namespace) -> None:
    [rounds] = take_turns("latency", {"policies": partial(one_round, arguments)}, arguments.rounds).values()
    titles = (
        "p95 between tokens, over the target:",
        "First token of a long prompt:",
        "Requests that met both:",
    )
    table = Table("`stage_policy`", *titles, "Predictor's error:")
    for policy in POLICIES:
        p95, first_token, met, error = zip(*(each[policy] for each in rounds), strict=True)
        both = f"{median(met):g} of {STREAMS + arguments.prompts}"
        table.add(f"`{policy}`", spread(p95), f"{median(first_token):.1f} s", both, f"{median(error):.0%}")
