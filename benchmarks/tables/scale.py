"""Time and memory of `fleetwing run` as a table grows.

The model has one tiny layer and one thread, so that what is measured is all but the model.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.shared.options import add_common, positive
from benchmarks.shared.report import Table, figure
from benchmarks.shared.turns import in_new_process
from benchmarks.tables import run_ours, save_table


def prepare(folder: Path, sizes: list[int]) -> None:
    """For a process of its own, since a command's peak memory starts from that of its parent."""
    from benchmarks.shared.random_models import save_tiny

    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny(folder / "model", intermediate_size=64, num_hidden_layers=1, tie_word_embeddings=False, **heads)
    for rows in sizes:
        save_table(folder / f"{rows}.csv", rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, threads=None)
    parser.add_argument(
        "--rows", type=positive, nargs="+", default=[100_000, 1_000_000], help="of each table"
    )
    parser.add_argument("--suffix", default="csv", help="of the output, which gives its format")


def main(arguments: argparse.Namespace) -> None:
    table = Table("Rows:", "Seconds:", "Peak memory:", "Seconds to resume with nothing to compute:")
    with tempfile.TemporaryDirectory() as name:
        in_new_process(prepare, folder := Path(name), arguments.rows)
        flags = ("--model", folder / "model", "--threads", 1, "--kv-cache-tokens", 32768)
        for rows in arguments.rows:
            files = folder / f"{rows}.csv", folder / f"{rows}.out.{arguments.suffix}"
            seconds, peak = run_ours(*files, *flags)
            resumed, _ = run_ours(*files, *flags, "--resume")
            table.add(f"{rows:,}", figure(seconds), f"{peak / 2**20:.0f} MiB", figure(resumed))
