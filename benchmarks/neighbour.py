"""Decode speed while another process keeps one core busy, and the CPU time of an idle engine.

python -m benchmarks neighbour
"""

import argparse
import subprocess
import sys
import time
from statistics import median

from benchmarks.features import decode_rate
from benchmarks.shared.workloads import ROWS
from fleetwing import LLM

BUSY = "import time\nend = time.monotonic() + 30\nprint(flush=True)\nwhile time.monotonic() < end: pass"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(arguments: argparse.Namespace) -> None:
    ratios = []
    with LLM() as llm:
        for _ in range(5):
            alone = decode_rate(llm, ROWS["decode"])
            with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as neighbour:
                neighbour.stdout.readline()
                ratios.append(decode_rate(llm, ROWS["decode"]) / alone)
                neighbour.kill()
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(2)
        print(f"Idle for 2 s: {1000 * (time.process_time() - before):.1f} ms of CPU")
    print(f"Beside a busy process: {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
