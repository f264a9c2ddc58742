"""Decode speed while another process keeps one core busy, and the CPU time of an idle engine."""

import argparse
import subprocess
import sys
import time
from functools import partial

from benchmarks.shared.decoding import decode_rate
from benchmarks.shared.options import add_common
from benchmarks.shared.report import Table, spread
from benchmarks.shared.turns import ratios, take_turns
from benchmarks.shared.workloads import ROWS
from fleetwing import LLM

BUSY = "import time\nend = time.monotonic() + 30\nprint(flush=True)\nwhile time.monotonic() < end: pass"


def rate_beside_busy(llm: LLM) -> float:
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        rate = decode_rate(llm, ROWS["decode"])
        neighbour.kill()
    return rate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=5)


def main(arguments: argparse.Namespace) -> None:
    with LLM(arguments.model, threads=arguments.threads) as llm:
        runs = {"alone": partial(decode_rate, llm, ROWS["decode"]), "beside": partial(rate_beside_busy, llm)}
        alone, beside = take_turns("decode", runs, arguments.rounds).values()
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(2)
        idle = time.process_time() - before
    table = Table("Speed beside a busy process", "CPU time in 2 idle seconds:")
    table.add(spread(ratios(beside, alone)), f"{1000 * idle:.1f} ms")
