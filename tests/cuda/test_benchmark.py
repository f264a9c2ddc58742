"""benchmarks/gpu.py runs from end to end at a toy size. Its figures mean nothing there."""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("name", ["toy", "LFM2-1.2B"])
def test_the_benchmark_checks_and_reports(gpu, capsys, monkeypatch, name):
    monkeypatch.syspath_prepend(FOLDER)
    benchmark = runpy.run_path(FOLDER / "gpu.py")
    layers = {"model_type": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1], "block_multiple_of": 32}
    monkeypatch.setitem(benchmark["HYBRIDS"], "LFM2-1.2B", benchmark["settings_of"]("toy") | layers)
    sizes = ["--batch-sizes", "2", "--prompt-tokens", "3", "--new-tokens", "2", "--rounds", "1"]
    benchmark["main"](["--models", name, *sizes])
    report = capsys.readouterr().out
    assert "GB/s measured" in report and "of the reference's" in report and "\n| 2 | " in report
