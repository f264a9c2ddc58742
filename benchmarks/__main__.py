"""The one way in: `python -m benchmarks NAME ...`.

A benchmark is a file with `add_arguments(parser)` and `main(arguments)`, which may return an exit status.
Its path gives its name, and its docstring its help. One that takes several files is a folder's `command.py`.
"""

import argparse
import ast
import importlib
import sys
from pathlib import Path

from benchmarks.shared import report

FOLDER = Path(__file__).parent
PROGRAM = "python -m benchmarks"


def find_benchmarks() -> dict[str, Path]:
    """Their files, by name. None is imported, so a missing package stops only those that need it."""
    files = (path for path in FOLDER.rglob("[a-z]*.py") if b"\ndef add_arguments(" in path.read_bytes())
    named = {" ".join(path.relative_to(FOLDER).with_suffix("").parts): path for path in files}
    return {name.removesuffix(" command").replace("_", "-"): named[name] for name in sorted(named)}


def listing(benchmarks: dict[str, Path]) -> str:
    lines = [f"usage: {PROGRAM} NAME [--help] ...", ""]
    for name, path in benchmarks.items():
        summary = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        lines.append(f"  {name:24}{summary.splitlines()[0]}")
    return "\n".join(lines)


def parse(words: list[str]) -> argparse.Namespace:
    """The arguments, with the `benchmark` that they name and its `main`. Exits if they name none."""
    benchmarks = find_benchmarks()
    name = next((name for name in benchmarks if name.split() == words[: len(name.split())]), None)
    if name is None:
        group = {name: path for name, path in benchmarks.items() if name.split()[:1] == words[:1]}
        print(listing(group or benchmarks))
        unknown = [word for word in words[bool(group) :] if word not in ("-h", "--help")]
        sys.exit(f"\nNo benchmark is named {' '.join(words[: 1 + bool(group)])!r}" if unknown else 0)
    parts = benchmarks[name].relative_to(FOLDER.parent).with_suffix("").parts
    module = importlib.import_module(".".join(parts))
    parser = argparse.ArgumentParser(
        f"{PROGRAM} {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    parser.set_defaults(benchmark=name, main=module.main)
    return parser.parse_args(words[len(name.split()) :])


def main(words: list[str]) -> int:
    arguments = parse(words)
    run = vars(arguments).pop("main")
    with report.recording(arguments):
        return run(arguments) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
