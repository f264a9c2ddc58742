"""Prints prompts that a model makes up, to train a draft on none that a benchmark has.

Given only the start of a user's turn, a chat model writes the rest (Magpie; Xu et al., 2024).
"""

import argparse
import json

from benchmarks.shared.options import add_model, positive
from fleetwing import LLM, SamplingParams

OPENINGS = (
    *("", "", "", "What", "How", "Why", "Who", "When did", "Write a", "Explain", "Describe", "Can you"),
    *("Summarize this:", "Imagine", "I have", "A store sells", "Translate", "Rewrite this:", "List"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("count", type=positive)
    add_model(parser, "135M")


def main(arguments: argparse.Namespace) -> None:
    openings = [OPENINGS[number % len(OPENINGS)] for number in range(arguments.count)]
    params = [
        SamplingParams(max_tokens=48, min_tokens=6, temperature=1.0, top_p=0.95, seed=number, stop="\n")
        for number in range(arguments.count)
    ]
    with LLM(arguments.model) as llm:
        results = llm.generate([f"<|im_start|>user\n{opening}" for opening in openings], params)
    for opening, result in zip(openings, results, strict=True):
        if prompt := (opening + result.outputs[0].text).strip():
            print(json.dumps({"prompt": prompt}))
