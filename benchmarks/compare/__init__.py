"""`compare`, and the engines that it times. Each is a program of its own, which `serve` drives."""

import sys
from collections.abc import Callable

from benchmarks.shared.workloads import ROWS, Row


def serve(seconds_for: Callable[[Row], float]) -> None:
    """Answers each row name on standard input with its tokens a second."""
    for line in sys.stdin:
        row = ROWS[line.strip()]
        # An engine that sat idle while the others ran may have lost its pages and its threads' cores.
        seconds_for(Row("Warm-up", 1, 8, 2))
        print("rate", row.streams * (row.steps or row.prompt_tokens) / seconds_for(row), flush=True)
