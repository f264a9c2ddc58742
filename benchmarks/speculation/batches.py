"""Whether the default speculation slows a full batch down.

A plain engine and a default one answer the same batch, step by step in turns, until its last token.
"""

import argparse
from functools import partial

from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.prompts import add_prompts, as_chat, read_prompts
from benchmarks.shared.report import Table, spread
from benchmarks.shared.turns import ratios
from benchmarks.speculation.step_turns import answer_in_turns
from fleetwing import LLM, SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompts(parser)
    add_common(parser, model="360M")
    add_count(parser, "--streams", 16, "in a batch")
    add_count(parser, "--max-tokens", 128, "in a reply")


def main(arguments: argparse.Namespace) -> None:
    chats = [as_chat(each["prompt"]) for each in read_prompts(arguments)]
    if not (batches := len(chats) // arguments.streams):
        raise SystemExit(f"{len(chats)} prompts are too few for {arguments.streams} streams")
    params, seconds = SamplingParams(max_tokens=arguments.max_tokens, temperature=0), []
    load = partial(LLM, arguments.model, threads=arguments.threads)
    with load(speculation="off") as plain, load() as default:
        for batch in (chats[index::batches] for index in range(batches)):
            for llm in (plain, default):  # Neither then waits for a prefill.
                llm.chat(batch, SamplingParams(max_tokens=1))
            seconds.append([each.seconds for each in answer_in_turns((plain, default), batch, params)])
    without, speculating = zip(*seconds, strict=True)
    table = Table("Streams:", "Batches:", "Speed against plain decoding:", "By batch")
    gain = f"{sum(without) / sum(speculating):.2f}x"
    table.add(arguments.streams, batches, gain, spread(ratios(without, speculating)))
