"""Decode speed with rank-16 adapters on all layers: one for one stream, and four over 16 streams."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.shared.decoding import against_first, decode_rate
from benchmarks.shared.options import add_common
from benchmarks.shared.report import Table
from benchmarks.shared.turns import take_turns
from benchmarks.shared.workloads import ROWS
from fleetwing import LLM
from fleetwing.models import load_model
from fleetwing.sources.adapters import PROCESSED_WEIGHTS

RANK, NAMES = 16, tuple("abcd")
# Turns are short, because the machine's speed can drift within a second.
SHORT_ROWS = ROWS["decode"]._replace(steps=4), ROWS["streams"]._replace(steps=2)


def save_random_adapter(model: str, folder: Path, seed: int) -> None:
    rng, tensors = np.random.default_rng(seed), {}
    for name, info in load_model(model).checkpoint.tensors.items():
        if name.endswith("_proj.weight"):
            for factor, shape in (("A", (info.shape[1], RANK)), ("B", (RANK, info.shape[0]))):
                values = rng.normal(0, 0.01, shape).astype(np.float16)
                tensors[name.replace(".weight", f".lora_{factor}.weight")] = values
    folder.mkdir()
    save_file(tensors, folder / PROCESSED_WEIGHTS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=25)


def main(arguments: argparse.Namespace) -> None:
    table = Table("Format", "Row", "Plain:", "With adapters:")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in NAMES}
        for seed, path in enumerate(paths.values()):
            save_random_adapter(arguments.model, path, seed)
        for format in ("int8", "int4"):
            with LLM(arguments.model, threads=arguments.threads, quantization=format, adapters=paths) as llm:
                for row in SHORT_ROWS:
                    runs = {
                        "plain": partial(decode_rate, llm, row),
                        "adapted": partial(decode_rate, llm, row, NAMES),
                    }
                    rates = take_turns(f"{format}, {row.title}", runs, arguments.rounds, warm_up=True)
                    table.add(format, row.title, *against_first(rates).values())
