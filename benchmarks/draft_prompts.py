"""Has a model make up user prompts to train a draft on, so that none of them is from a benchmark.

    python -m benchmarks draft-prompts 135M 700 > prompts.jsonl

Given only the start of a user's turn, a chat model writes the rest (Magpie; Xu et al., 2024).
"""

import argparse
import json

from benchmarks.shared.peers import SIZES, model_id
from fleetwing import LLM, SamplingParams

OPENINGS = (
    *("", "", "", "What", "How", "Why", "Who", "When did", "Write a", "Explain", "Describe", "Can you"),
    *("Summarize this:", "Imagine", "I have", "A store sells", "Translate", "Rewrite this:", "List"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("count", type=int)


def main(arguments: argparse.Namespace) -> None:
    openings = [OPENINGS[number % len(OPENINGS)] for number in range(arguments.count)]
    params = [
        SamplingParams(max_tokens=48, min_tokens=6, temperature=1.0, top_p=0.95, seed=number, stop="\n")
        for number in range(arguments.count)
    ]
    with LLM(model_id(arguments.size)) as llm:
        results = llm.generate([f"<|im_start|>user\n{opening}" for opening in openings], params)
    for opening, result in zip(openings, results, strict=True):
        if prompt := (opening + result.outputs[0].text).strip():
            print(json.dumps({"prompt": prompt}))
