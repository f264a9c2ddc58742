"""Decode speed with a reduced vocabulary, and how many greedy answers it changes."""

import argparse
from functools import partial
from pathlib import Path

from safetensors.numpy import load_file

from benchmarks.shared.decoding import against_first, decode_rate
from benchmarks.shared.options import add_common
from benchmarks.shared.prompts import add_prompts, as_chat, read_prompts
from benchmarks.shared.report import Table
from benchmarks.shared.turns import take_turns
from benchmarks.shared.workloads import ROWS
from fleetwing import LLM, SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vocab_map", type=Path, help="from `fleetwing reduce-vocab`")
    add_prompts(parser)
    add_common(parser, model="135M", rounds=7)


def main(arguments: argparse.Namespace) -> None:
    kept = set(load_file(arguments.vocab_map)["vocab_map"].tolist())
    chats = [as_chat(each["prompt"]) for each in read_prompts(arguments)]
    load = partial(LLM, arguments.model, threads=arguments.threads)
    with load() as full, load(vocab_map=arguments.vocab_map) as reduced:
        engines = {"full": full, "reduced": reduced}
        runs = {name: partial(decode_rate, llm, ROWS["decode"]) for name, llm in engines.items()}
        speeds = against_first(take_turns("decode", runs, arguments.rounds, warm_up=True)).values()
        answers = (llm.chat(chats, SamplingParams(max_tokens=64, temperature=0)) for llm in (full, reduced))
        changed = []  # the full model's token at each first difference
        for one, other in zip(*answers, strict=True):
            pairs = zip(one.outputs[0].token_ids, other.outputs[0].token_ids, strict=False)
            changed += [a for a, b in pairs if a != b][:1]
    table = Table("Tokens kept:", "Full:", "Reduced:", "Answers changed:", "At a token that it lacks:")
    outside = sum(token not in kept for token in changed)
    table.add(f"{len(kept):,}", *speeds, f"{len(changed)} of {len(chats)}", outside)
