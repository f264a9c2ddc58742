"""Decode speed with each type of KV cache, against the first."""

import argparse
from contextlib import ExitStack
from functools import partial

from benchmarks.shared.decoding import against_first, decode_rate
from benchmarks.shared.options import add_common
from benchmarks.shared.report import Table
from benchmarks.shared.turns import take_turns
from benchmarks.shared.workloads import ROWS
from fleetwing import LLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=7)
    parser.add_argument("--types", nargs="+", default=["fp16", "int16", "int8", "fp8", "int4"])
    parser.add_argument(
        "--rows", nargs="+", choices=("decode", "long", "streams"), default=["long", "streams"]
    )


def main(arguments: argparse.Namespace) -> None:
    columns = []
    with ExitStack() as stack:
        engines = {
            type: stack.enter_context(LLM(arguments.model, threads=arguments.threads, kv_dtype=type))
            for type in arguments.types
        }
        for row in arguments.rows:
            runs = {type: partial(decode_rate, llm, ROWS[row]) for type, llm in engines.items()}
            columns.append(against_first(take_turns(row, runs, arguments.rounds, warm_up=True)))
    table = Table("`kv_dtype`", *(f"{ROWS[row].title}:" for row in arguments.rows))
    for type in engines:
        table.add(type, *(column[type] for column in columns))
