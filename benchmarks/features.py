"""What adapters, a reduced vocabulary and each KV type do to decode speed, by alternating runs.

python -m benchmarks features adapters
python -m benchmarks features vocabulary --vocab-map vocab_map.safetensors --prompts PROMPTS.txt
python -m benchmarks features kv
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.shared.peers import model_id
from benchmarks.shared.workloads import ROWS, Row
from fleetwing import LLM, SamplingParams
from fleetwing.models import load_model
from fleetwing.sources.adapters import PROCESSED_WEIGHTS

RANK = 16


def decode_rate(llm: LLM, row: Row, adapters: tuple[str | None, ...] = (None,)) -> float:
    params = SamplingParams(max_tokens=2 * row.steps + 1, temperature=0.8, top_p=0.9, ignore_eos=True, seed=0)
    names = [adapters[stream % len(adapters)] for stream in range(row.streams)]
    each = [replace(params, adapter=name, speculate=False) for name in names]
    results = llm.generate(row.prompts(), each)
    return row.streams * 2 * row.steps / max(result.metrics.decode_seconds for result in results)


def alternate(title: str, rounds: int, contestants: dict[str, Callable[[], float]]) -> None:
    """Compares each with the first. A first round, not counted, caches the prompts."""
    rates = [[rate() for rate in contestants.values()] for _ in range(rounds + 1)][1:]
    for index, name in enumerate(contestants):
        rate, ratio = median(run[index] for run in rates), median(run[index] / run[0] for run in rates)
        print(f"{title}, {name}: {rate:.1f} tokens/s, {ratio:.3f}x", flush=True)


def save_random_adapter(model: str, folder: Path, seed: int) -> None:
    rng, tensors = np.random.default_rng(seed), {}
    for name, info in load_model(model).checkpoint.tensors.items():
        if name.endswith("_proj.weight"):
            for factor, shape in (("A", (info.shape[1], RANK)), ("B", (RANK, info.shape[0]))):
                values = rng.normal(0, 0.01, shape).astype(np.float16)
                tensors[name.replace(".weight", f".lora_{factor}.weight")] = values
    folder.mkdir()
    save_file(tensors, folder / PROCESSED_WEIGHTS)


def adapters(arguments: argparse.Namespace) -> None:
    model, names = model_id("360M"), tuple("abcd")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in names}
        for seed, path in enumerate(paths.values()):
            save_random_adapter(model, path, seed)
        for quantization in ("int8", "int4"):
            with LLM(model, quantization=quantization, adapters=paths) as llm:
                # Turns are short, because the machine's speed can drift within a second.
                for row in (ROWS["decode"]._replace(steps=4), ROWS["streams"]._replace(steps=2)):
                    runs = {
                        "base": partial(decode_rate, llm, row),
                        "adapted": partial(decode_rate, llm, row, names),
                    }
                    alternate(f"{quantization}, {row.title}", 5 * arguments.rounds, runs)


def vocabulary(arguments: argparse.Namespace) -> None:
    kept = set(load_file(arguments.vocab_map)["vocab_map"].tolist())
    with LLM(model_id("135M")) as full, LLM(model_id("135M"), vocab_map=arguments.vocab_map) as reduced:
        runs = {"full": full, f"{len(kept)} tokens": reduced}
        runs = {name: partial(decode_rate, llm, ROWS["decode"]) for name, llm in runs.items()}
        alternate("Decode, one stream", arguments.rounds, runs)
        chats = [[{"role": "user", "content": line}] for line in arguments.prompts.read_text().splitlines()]
        answers = (llm.chat(chats, SamplingParams(max_tokens=64, temperature=0)) for llm in (full, reduced))
        changed = []  # the full model's token at each first difference
        for one, other in zip(*answers, strict=True):
            pairs = zip(one.outputs[0].token_ids, other.outputs[0].token_ids, strict=False)
            changed += [a for a, b in pairs if a != b][:1]
    outside = sum(token not in kept for token in changed)
    print(f"{len(changed)} of {len(chats)} greedy answers changed; {outside} at a token outside the map")


def kv(arguments: argparse.Namespace) -> None:
    kinds = ("fp16", "int16", "int8", "fp8", "int4")
    engines = {kind: LLM(model_id("360M"), kv_dtype=kind) for kind in kinds}
    for row in (ROWS["long"], ROWS["streams"]):
        alternate(
            row.title,
            arguments.rounds,
            {kind: partial(decode_rate, llm, row) for kind, llm in engines.items()},
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7, help="adapters take five times as many")
    commands = parser.add_subparsers(required=True)
    for measure in (adapters, kv, vocabulary):
        command = commands.add_parser(measure.__name__)
        command.set_defaults(measure=measure)
    command.add_argument("--vocab-map", type=Path, required=True)
    command.add_argument("--prompts", type=Path, required=True, help="one prompt on each line")


def main(arguments: argparse.Namespace) -> None:
    arguments.measure(arguments)
