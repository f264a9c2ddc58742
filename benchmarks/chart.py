"""Draws the results of `compare.py --json` as bars. It needs Matplotlib.

python -m benchmarks chart 360M.json docs/performance.svg
"""

import argparse
import json
from pathlib import Path
from statistics import median

from benchmarks.shared.workloads import ROWS

COLOURS = {"fleetwing": "#0b6bcb", "llama.cpp": "#8a8f98", "openvino": "#c3c7cd"}
BARS = (
    *("fleetwing int8", "llama.cpp Q8_0", "openvino Q8_0"),
    *("fleetwing int5", "llama.cpp Q4_K_M"),
    *("fleetwing int4", "llama.cpp Q4_0", "openvino Q4_0"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results")
    parser.add_argument("output")


def main(arguments: argparse.Namespace) -> None:
    import matplotlib.pyplot as plt

    report = json.loads(Path(arguments.results).read_text())
    rates = {
        (result["row"], result[side]): median(result["rates"][side])
        for result in report["results"]
        for side in ("ours", "peer")
    }
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fleetwing", "font.size": 9}
    rows = {key: ROWS[key] for key, _ in rates}
    figure, panels = plt.subplots(1, len(rows), sharey=True, figsize=(10, 2.9), layout="constrained")
    for panel, (key, row) in zip(panels, rows.items(), strict=True):
        names = [name for name in BARS if (key, name) in rates]
        colours = [COLOURS[name.split()[0]] for name in names]
        panel.bar_label(panel.barh(names, [rates[key, name] for name in names], color=colours), fmt=" %.0f")
        panel.set(title=row.title, xticks=[], xmargin=0.18)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.suptitle(f"SmolLM2-{report['size']} on {report['threads']} threads, in tokens a second")
    figure.savefig(
        arguments.output, metadata={"Date": None, "Creator": None} if arguments.output.endswith("svg") else {}
    )
