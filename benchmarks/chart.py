"""Draws the README's chart of our speed over llama.cpp's, and prints it as the README's table.

The ratios are kept in docs/speed.json, a line for each CPU and model. To renew a line, or to add one:

    python -m benchmarks compare --model 360M --json out/360M.json
    python -m benchmarks chart --add "Zen 5" out/360M.json
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import ROOT
from benchmarks.shared.peers import EQUIVALENTS, size_of
from benchmarks.shared.report import FORMAT_VERSION, Table
from benchmarks.shared.turns import ratios

DATA, DATA_VERSION = ROOT / "docs/speed.json", 1
PANELS = {
    "prefill": "Prefill, 512 tokens",
    "long-prefill": "Prefill, 4,096",
    "decode": "One stream",
    "streams": "16 streams",
    "long": "One stream after 4,096",
}
# These colours can be read on white and on black, so the picture needs no background.
COLOURS, INK = {"int8": "#2f81f7", "int4": "#db7b2b"}, "#747d89"
LEFT, TOP, PANEL, LONGEST_BAR, LINE, BAR = 160, 58, 138, 98, 33, 12  # in pixels

Line = dict[str, Any]  # a `cpu`, a `model`, the `fleetwing` version, and by panel a ratio for each format


def line_of(cpu: str, file: Path) -> Line:
    """From what `compare --json` wrote."""
    run = json.loads(file.read_text())
    if (run.get("version"), run.get("arguments", {}).get("benchmark")) != (FORMAT_VERSION, "compare"):
        raise SystemExit(f"{file} is not from today's `compare --json`")
    pairs = [(f"fleetwing {format}", f"llama.cpp {EQUIVALENTS[format]}") for format in COLOURS]
    found = {
        panel: [round(median(ratios(rates[ours], rates[peer])), 2) for ours, peer in pairs]
        for panel, rates in run["measured"].items()
        if panel in PANELS and all(name in rates for pair in pairs for name in pair)
    }
    if not found:
        raise SystemExit(f"{file} has no row with both int8 and int4 beside llama.cpp")
    return {"cpu": cpu, "model": size_of(run["arguments"]["model"]), "fleetwing": run["fleetwing"]} | found


def shown(ratio: float) -> str:
    """One digit would hide on which side of 1 a near tie is."""
    return f"{ratio:.{2 if ratio < 1.2 else 1}f}"


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(words, quote=False)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" rx="2" fill="{colour}"/>'


def _shapes(lines: list[Line]) -> Iterator[str]:
    bold, bottom = ' font-weight="600"', TOP + LINE * len(lines)
    scale = LONGEST_BAR / max(ratio for line in lines for panel in PANELS for ratio in line.get(panel, ()))
    yield _text(0, 16, "Times llama.cpp's speed, with SmolLM2 on two cores", f' font-size="14"{bold}')
    for index, (format, colour) in enumerate(COLOURS.items()):
        yield _bar(x := LEFT + (2 + index) * PANEL, 6, BAR, colour)
        yield _text(x + 18, 16, f"{format} over {EQUIVALENTS[format]}")
    yield f'<path d="M{LEFT + 4 * PANEL + 6} 4v16" stroke="{INK}" stroke-dasharray="3 2"/>'
    yield _text(LEFT + 4 * PANEL + 18, 16, "llama.cpp")
    for row, line in enumerate(lines):
        yield _text(0, TOP + row * LINE + BAR + 5, f"{line['cpu']}, {line['model']}")
    for column, (panel, title) in enumerate(PANELS.items()):
        x = LEFT + column * PANEL
        yield _text(x, TOP - 12, title, bold)
        for row, line in enumerate(lines):
            for index, (ratio, colour) in enumerate(zip(line.get(panel, ()), COLOURS.values(), strict=False)):
                yield _bar(x, y := TOP + row * LINE + index * (BAR + 1), ratio * scale, colour)
                yield _text(x + max(ratio, 1) * scale + 4, y + BAR - 2, shown(ratio), ' font-size="11"')
        yield f'<path d="M{x + scale:.1f} {TOP - 5}V{bottom - 3}" stroke="{INK}" stroke-dasharray="3 2"/>'


def draw(data: dict[str, Any]) -> str:
    width, height = LEFT + PANEL * len(PANELS) + 20, TOP + LINE * len(data["lines"])
    footnote = [_text(0, height + 12, data["note"], ' font-size="11"')] if data["note"] else []
    height += 18 * len(footnote)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="{INK}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([start, *_shapes(data["lines"]), *footnote, "</svg>\n"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--add", nargs=2, action="append", default=[], metavar=("CPU", "FILE"))
    parser.add_argument("--data", type=Path, default=DATA, help="The picture goes beside it, as .svg.")


def main(arguments: argparse.Namespace) -> None:
    data = json.loads(arguments.data.read_text())
    if data.get("version") != DATA_VERSION:
        raise SystemExit(f"{arguments.data} is not of version {DATA_VERSION}")
    lines = {(line["cpu"], line["model"]): line for line in data["lines"]}
    for cpu, file in arguments.add:
        line = line_of(cpu, Path(file))
        lines[cpu, line["model"]] = line
    data["lines"] = list(lines.values())
    start = f'{{"version": {DATA_VERSION}, "note": {json.dumps(data["note"])}, "lines": [\n '
    arguments.data.write_text(start + ",\n ".join(map(json.dumps, data["lines"])) + "\n]}\n")
    arguments.data.with_suffix(".svg").write_text(draw(data), encoding="utf-8")
    table = Table("CPU", "SmolLM2", *(f"{title}:" for title in PANELS.values()))
    for (cpu, model), line in lines.items():
        table.add(
            cpu.replace("*", r"\*"), model, *(" / ".join(map(shown, line.get(each, ()))) for each in PANELS)
        )
