"""Times Fleetwing beside its peers, by turns, and prints each row's median rates and median ratio.

    python -m benchmarks peers 360M
    python -m benchmarks compare 360M --formats int8 int5 int4 none defaults --openvino --transformers

A machine's speed drifts, so a ratio is always taken between runs of the same round.
The format `defaults` is `LLM` with nothing set but the threads, so it speculates.
A format such as `Q4_K_M` has both engines run the same GGUF file.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.shared.peers import OPENVINO_PYTHON, PEER_DIR, QUANTS, SIZES
from benchmarks.shared.workloads import ROWS
from fleetwing.system import usable_cpus

EQUIVALENTS = {"int8": "Q8_0", "int5": "Q4_K_M", "int4": "Q4_0", "none": "f16", "defaults": "Q8_0"}
EQUIVALENTS |= {quant: quant for quant in (*QUANTS, "f16")}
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
        self._name = name
        self._log = Path(f"out/{engine}-{format}.log").resolve()
        self._log.parent.mkdir(exist_ok=True)
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.compare.{module}", arguments.size, format, str(arguments.threads)],
            cwd=Path(__file__).parents[2],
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--formats", nargs="+", choices=EQUIVALENTS, default=["int8", "int4"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--openvino", action="store_true", help="add OpenVINO GenAI")
    parser.add_argument("--transformers", action="store_true", help="add transformers in bf16")
    parser.add_argument(
        "--baseline", help="a Python with another build of ours, to time in llama.cpp's place"
    )
    parser.add_argument("--runs-json", type=Path, help="write every run here")


def main(arguments: argparse.Namespace) -> None:
    pairs = pairings(arguments)
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    results = []
    with ExitStack() as stack:
        contestants = {}
        for name in names:  # One at a time, so that none is still loading while another is timed.
            contestants[name] = Contestant(name, arguments, stack)
            contestants[name].rate("decode")
        print("| Row | Ours | Tokens/s | Peer | Tokens/s | Ratio | Range |\n|---|---|--:|---|--:|--:|---|")
        for row in arguments.rows:
            rates: dict[str, list[float]] = {name: [] for name in names}
            for round in range(arguments.rounds):
                for name in reversed(names) if round % 2 else names:
                    rates[name].append(contestants[name].rate(row))
            for ours, peer in pairs:
                ratios = [a / b for a, b in zip(rates[ours], rates[peer], strict=True)]
                runs = {"ours": rates[ours], "peer": rates[peer]}
                results.append(
                    {"row": row, "ours": ours, "peer": peer, "ratio": median(ratios), "rates": runs}
                )
                speeds = " | ".join(f"{name} | {median(rates[name]):.1f}" for name in (ours, peer))
                spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
                print(f"| {ROWS[row].title} | {speeds} | {median(ratios):.2f} | {spread} |", flush=True)
    if arguments.runs_json:
        report = {"version": 1, "size": arguments.size, "threads": arguments.threads, "results": results}
        arguments.runs_json.write_text(json.dumps(report, indent=1))
