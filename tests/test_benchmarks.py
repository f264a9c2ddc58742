"""The way into benchmarks/, and the code that they share. No test here times anything."""

import pytest

from benchmarks.__main__ import find_benchmarks, main


@pytest.mark.parametrize("name", find_benchmarks())
def test_a_benchmark_imports_and_explains_itself(name, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*name.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")


def test_a_wrong_name_fails_with_the_list(capsys):
    with pytest.raises(SystemExit, match="No benchmark is named 'soap'"):
        main(["soap"])
    assert "\n  compare " in capsys.readouterr().out
