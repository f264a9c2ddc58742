"""The way into benchmarks/, and the code that they share. No test here times anything."""

import itertools
import json
import re
import shlex
import shutil

import pytest

from benchmarks import ROOT, chart
from benchmarks.__main__ import find_benchmarks, main, parse
from benchmarks.compare import command as compare
from benchmarks.shared import report
from benchmarks.shared.turns import take_turns


@pytest.mark.parametrize("name", find_benchmarks())
def test_a_benchmark_imports_and_explains_itself(name, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*name.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")


def test_a_wrong_name_fails_with_the_list(capsys):
    with pytest.raises(SystemExit, match="No benchmark is named 'soap'"):
        main(["soap"])
    assert "\n  compare " in capsys.readouterr().out


def test_the_commands_in_the_docs_prose_parse():
    """tests/docs has those in blocks. An ellipsis stands for what a table's rows give."""
    pages = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    commands = re.findall(r"`python -m benchmarks ([a-z][^`…]*)`", pages)
    assert commands
    for command in commands:
        assert parse(shlex.split(command)).benchmark


def test_turns_alternate_after_a_round_that_is_not_counted():
    clock = itertools.count().__next__
    assert take_turns("", {"a": clock, "b": clock}, 2, warm_up=True, swap=True) == {"a": [2, 5], "b": [3, 4]}


def test_a_comparison_gives_the_median_ratio_of_its_rounds_to_the_table_and_the_chart(
    tmp_path, monkeypatch, capsys
):
    ours = [1, 1200, 2000, 3000]  # The first is the warm-up. The ratio of the medians would be 5.
    rates = {"fleetwing int8": ours, "llama.cpp Q8_0": [1, 400, 1000, 300], "fleetwing int4": ours}
    rates["llama.cpp Q4_0"] = ours

    class Scripted:
        def __init__(self, name, *_):
            self._rates = iter(rates[name])

        def rate(self, row):
            return next(self._rates)

    monkeypatch.setattr(compare, "Contestant", Scripted)
    monkeypatch.setattr(report, "measured", {})
    run, data = str(tmp_path / "run.json"), shutil.copy(chart.DATA, tmp_path)
    assert main(["compare", "--model", "1.7B", "--rows", "decode", "--rounds", "3", "--json", run]) == 0
    printed = capsys.readouterr()
    assert report.cpu_name() in printed.err
    assert "| SmolLM2-1.7B | int8 | Q8_0 | Ratio | int4 | Q4_0 | Ratio |\n|---|--:|--:|---|" in printed.out
    assert "| Decode, one stream | 2,000 | 400 | **3.00** (2.00–10.00) |" in printed.out
    assert main(["chart", "--data", data, "--add", "A & B", run]) == 0
    assert "| A & B | 1.7B | | | 3.0 / 1.00 | | |" in capsys.readouterr().out
    assert ">A &amp; B, 1.7B<" in (tmp_path / "speed.svg").read_text()


def test_the_chart_is_that_of_its_data():
    assert chart.DATA.with_suffix(".svg").read_text("utf-8") == chart.draw(json.loads(chart.DATA.read_text()))
