"""What commands show: speeds and tables for people, and the same figures as JSON."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from fleetwing import __version__
from fleetwing.batch.files import OutputFile


def console_beside(output: OutputFile | None) -> TextIO:
    """The stream for a command's report: standard error if its output goes down a pipe."""
    return sys.stderr if output and output.is_stream and output.path != Path(os.devnull) else sys.stdout


def print_speeds(profile: Mapping[str, Any], out: TextIO) -> None:
    if replicas := profile.get("replicas"):
        print(f"Replicas     {replicas}; speeds are those of one, and the rest are totals", file=out)
    if seen := profile.get("multimodal"):
        tokens, rate = seen["total_image_tokens"], 1000 / seen["average_time_per_token_ms"]
        print(f"Images       {seen['total_images']:,}, of {tokens:,} tokens at {_speed(rate)}", file=out)
    if prefill := profile.get("prefill"):
        # The profile's own rate counts reused tokens, which would pass the cache off as speed.
        computed, reused = prefill["computed_tokens"], prefill["reused_tokens"]
        rate = prefill["tokens_per_second"] * computed / (computed + reused)
        line = f"Prefill      {computed:,} tokens at {_speed(rate)}"
        if reused:
            line += f"; {reused:,} more reused, making {prefill['tokens_per_second']:,.1f} tokens/s"
        print(line, file=out)
    if generation := profile.get("generation"):
        tokens, rate = generation["generated_tokens"], generation["tokens_per_second"]
        print(f"Generation   {tokens:,} tokens at {_speed(rate)}", file=out)
    if drafted := profile.get("eagle_generation"):
        tokens, each = drafted["total_generated_tokens"], drafted["average_acceptance_rate"]
        rate = drafted["overall_tokens_per_second_excluding_base_prefill"]
        print(f"Generation   {tokens:,} tokens at {_speed(rate)}; {each:.2f} a round", file=out)
    on_gpu = f", and {gpu:,.0f} MiB on the GPU" if (gpu := profile.get("peak_gpu_memory_mb")) else ""
    print(f"Peak memory  {profile['peak_cpu_memory_mb']:,.0f} MiB{on_gpu}", file=out)


def print_stages(stages: Collection[Mapping[str, Any]], out: TextIO) -> None:
    width = max(len(stage["stage_id"]) for stage in stages) + 1
    statistics = ("min", "mean", "median", "p95", "p99", "max", "stddev")
    _print_row("Stage (ms)".ljust(width), ["runs", "total", *statistics], out)
    for stage in stages:
        times = [stage["total_gpu_time_ms"], *(stage["gpu_time_stats"][f"{s}_ms"] for s in statistics)]
        cells = [str(stage["total_runs"]), *(f"{ms:.1f}" for ms in times)]
        _print_row(stage["stage_id"].ljust(width), cells, out)


def listing(names: Collection[str], most: int = 8) -> str:
    shown = ", ".join(repr(name[:64]) for name in sorted(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def _speed(rate: float) -> str:
    return f"{rate:,.1f} tokens/s ({1000 / rate if rate else 0:.2f} ms each)"


def _print_row(name: str, cells: list[str], out: TextIO) -> None:
    print(name + "".join(f" {cell:>6}" for cell in cells), file=out)


class JsonReport(OutputFile):
    """The file of a command's --json. It replaces only an earlier report of the same format."""

    def __init__(self, name: str, format: str, version: int, overwrite: bool, *sources: Path) -> None:
        from fleetwing.batch.formats import read_report

        def is_same_kind(path: Path) -> bool:
            report = read_report(path)
            return report.get("format") == format and report.get("version") in range(1, version + 1)

        super().__init__(name, sources)
        self._header = {"format": format, "version": version, "fleetwing": __version__}
        for source in sources:
            self.refuse_if_same(source, "input")
        if not overwrite:
            self.refuse_unless(is_same_kind, f"a {format} report")

    def save(self, figures: dict[str, Any]) -> None:
        self.write_json(self._header | figures)


def short_size(count: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if (number := count / (1 << shift)) >= 0.9765:  # No size takes four digits.
            return f"{number:.{1 if number < 99.95 else 0}f} {unit}"
    return f"{-(-count // 1024)} KiB"


def print_table(rows: Sequence[Sequence[str]], out: TextIO) -> None:
    """Names on the left and figures on the right, never wrapped, so that it pastes as it looks."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    print(file=out)
    for name, *cells in rows:
        print("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip(), file=out)
