"""benchmarks/gpu.py runs from end to end at a toy size. Its figures mean nothing there."""

import runpy
from pathlib import Path


def test_the_benchmark_checks_and_reports(gpu, capsys):
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks/gpu.py")
    sizes = ["--batch-sizes", "2", "--prompt-tokens", "3", "--new-tokens", "2", "--rounds", "1"]
    benchmark["main"](["--models", "toy", *sizes])
    report = capsys.readouterr().out
    assert "GB/s measured" in report and "of the reference's" in report and "\n| 2 | " in report
