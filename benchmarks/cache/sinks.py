"""Perplexity with a window and sinks, early on and at twice the trained context.

Both readings are of one passage, with a full window of the same text before it. The file repeats as needed.
"""

import argparse
import math
from itertools import cycle, islice
from pathlib import Path

from benchmarks.shared.options import add_common
from benchmarks.shared.report import Table
from fleetwing import LLM, SamplingParams
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.models import load_model
from fleetwing.sources import open_source

WINDOW = PASSAGE = 1024


def perplexity(llm: LLM, tokens: list[int]) -> float:
    [result] = llm.generate([tokens], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert result.prompt_logprobs, result.error
    return math.exp(-sum(result.prompt_logprobs[-PASSAGE:]) / PASSAGE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path)
    add_common(parser, model="360M")
    parser.add_argument("--sink-tokens", type=int, default=4)


def main(arguments: argparse.Namespace) -> None:
    source = open_source(arguments.model)
    far = 2 * load_model(source.path).trained_context
    tokens = Tokenizer(source).encode(arguments.text.read_text(encoding="utf-8"))
    early, rest = tokens[: WINDOW + PASSAGE], tokens[WINDOW + PASSAGE :]
    late = [*islice(cycle(rest), far - WINDOW), *early]
    window = {"attention_window": WINDOW, "sink_tokens": arguments.sink_tokens}
    with LLM(arguments.model, threads=arguments.threads, max_model_len=len(late) + 1, **window) as llm:
        table = Table("Read from position:", "Perplexity:")
        for position, reading in (WINDOW, early), (far, late):
            table.add(f"{position:,}", f"{perplexity(llm, reading):.2f}")
