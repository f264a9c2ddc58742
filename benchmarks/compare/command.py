"""Prefill and decode speed beside llama.cpp, OpenVINO, `transformers` or another build of ours.

First run `python -m benchmarks peers` with the model. Each engine has a process of its own.
The format `defaults` is `LLM` with nothing set but the threads, so it speculates.
A format such as `Q4_K_M` has both engines run the same GGUF file.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks import ROOT
from benchmarks.shared.options import add_common
from benchmarks.shared.peers import (
    EQUIVALENTS,
    OPENVINO_PYTHON,
    PEER_DIR,
    quantized,
    title_of,
)
from benchmarks.shared.report import Table, figure, note, spread
from benchmarks.shared.turns import ratios, take_turns
from benchmarks.shared.workloads import ROWS

ENGINES = {
    "fleetwing": (sys.executable, "ours"),
    "llama.cpp": (sys.executable, "llama"),
    "openvino": (str(OPENVINO_PYTHON), "openvino_peer"),
    "transformers": (sys.executable, "transformers_peer"),
}


class Contestant:
    def __init__(self, name: str, arguments: argparse.Namespace, stack: ExitStack) -> None:
        (engine, format), environment = name.split(), dict(os.environ)
        python, module = (arguments.baseline, "ours") if engine == "baseline" else ENGINES[engine]
        if engine == "baseline":  # Two builds would replace each other's packed weights.
            environment |= {"PYTHONPATH": "", "FLEETWING_CACHE": str(PEER_DIR / "baseline")}
        if engine in ("llama.cpp", "openvino") or format == EQUIVALENTS.get(format):
            quantized(arguments.model, format)
        self._name = name
        self._log = ROOT / f"out/{engine}-{format}.log"
        self._log.parent.mkdir(exist_ok=True)
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.compare.{module}", arguments.model, format, str(arguments.threads)],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self._log.open("w")),
            text=True,
        )
        self._process = stack.enter_context(process)

    def rate(self, row: str) -> float:
        time.sleep(0.05)  # The last contestant's threads spin for a moment.
        print(row, file=self._process.stdin, flush=True)
        for line in self._process.stdout or ():
            if line.startswith("rate "):
                return float(line.split()[1])
        raise SystemExit(f"{self._name} stopped; see {self._log}")


def pairings(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    pairs = []
    for format in arguments.formats:
        peers = [f"baseline {format}" if arguments.baseline else f"llama.cpp {EQUIVALENTS[format]}"]
        if format in ("int8", "int4"):
            peers += [f"openvino {EQUIVALENTS[format]}"] if arguments.openvino else []
            peers += ["transformers bf16"] if arguments.transformers else []
        pairs += [(f"fleetwing {format}", peer) for peer in peers]
    return pairs


def print_tables(model: str, pairs: list[tuple[str, str]], rows: dict[str, dict[str, list[float]]]) -> None:
    """One for each peer, and one more for the files that both engines run."""
    tables: dict[tuple[str, bool], list[tuple[str, str]]] = {}
    for ours, peer in pairs:
        engine, format = peer.split()
        tables.setdefault((engine, format == ours.split()[1]), []).append((ours, peer))
    for (engine, is_same), own in tables.items():
        header = [title_of(model)]
        for ours, peer in own:
            theirs = engine if is_same else peer.removeprefix("llama.cpp ")
            header += [f"{ours.split()[1]}:", f"{theirs}:", "Ratio"]
        table = Table(*header)
        for row, rates in rows.items():
            cells = [ROWS[row].title]
            for ours, peer in own:
                cells += [figure(median(rates[name])) for name in (ours, peer)]
                cells.append(spread(ratios(rates[ours], rates[peer])))
            table.add(*cells)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=5)
    parser.add_argument("--formats", nargs="+", choices=EQUIVALENTS, default=["int8", "int4"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[row for row in ROWS if row != "shared"])
    parser.add_argument("--openvino", action="store_true", help="add OpenVINO GenAI")
    parser.add_argument("--transformers", action="store_true", help="add transformers in bf16")
    parser.add_argument("--baseline", help="a Python with another build of ours, in llama.cpp's place")


def main(arguments: argparse.Namespace) -> None:
    if arguments.openvino and not OPENVINO_PYTHON.exists():
        sys.exit("OpenVINO is missing. First run: python -m benchmarks peers --openvino")
    pairs, contestants, rows = pairings(arguments), {}, {}
    with ExitStack() as stack:
        # One at a time, so that none is still loading while another is timed.
        for name in dict.fromkeys(name for pair in pairs for name in pair):
            contestants[name] = Contestant(name, arguments, stack)
            contestants[name].rate("decode")
        for row in arguments.rows:
            runs = {name: partial(each.rate, row) for name, each in contestants.items()}
            rows[row] = rates = take_turns(row, runs, arguments.rounds, swap=True)
            note(f"{row}: " + ", ".join(f"{name} {figure(median(rates[name]))}" for name in rates))
    print_tables(arguments.model, pairs, rows)
