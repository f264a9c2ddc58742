"""Perplexity of one passage, read early and read at twice the trained context, with a window and sinks.

    python -m benchmarks sinks TEXT_FILE

Both readings have a full window of the same text before the passage. The file is repeated as needed.
"""

import argparse
import math
from itertools import cycle, islice
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.shared.peers import model_id
from fleetwing import LLM, SamplingParams
from fleetwing.models import load_model
from fleetwing.sources import open_source

WINDOW = PASSAGE = 1024


def perplexity(llm: LLM, tokens: list[int]) -> float:
    [result] = llm.generate([tokens], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert result.prompt_logprobs, result.error
    return math.exp(-sum(result.prompt_logprobs[-PASSAGE:]) / PASSAGE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=model_id("360M"))
    parser.add_argument("--sink-tokens", type=int, default=4)


def main(arguments: argparse.Namespace) -> None:
    folder = open_source(arguments.model).path
    far = 2 * load_model(folder).trained_context
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(arguments.text.read_text()).ids
    early, rest = tokens[: WINDOW + PASSAGE], tokens[WINDOW + PASSAGE :]
    late = [*islice(cycle(rest), far - WINDOW), *early]

    with LLM(
        folder, attention_window=WINDOW, sink_tokens=arguments.sink_tokens, max_model_len=len(late) + 1
    ) as llm:
        first, second = perplexity(llm, early), perplexity(llm, late)
    print(
        f"from position {WINDOW}: {first:.2f}; from position {far}: {second:.2f} ({second / first - 1:+.1%})"
    )
