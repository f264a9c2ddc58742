"""Whether the default speculation slows a full batch down.

    python -m benchmarks speculation-in-batches PROMPTS.jsonl

A plain engine and a default one answer the same batch, step by step in turns.
"""

import argparse
import json
from pathlib import Path

from benchmarks.shared.peers import SIZES, model_id
from benchmarks.shared.step_turns import answer_in_turns
from fleetwing import LLM, SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--size", choices=SIZES, default="360M")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=128)


def main(arguments: argparse.Namespace) -> None:
    prompts = [json.loads(line)["prompt"] for line in arguments.prompts.read_text().splitlines()]
    batches, totals = len(prompts) // arguments.streams, [0.0, 0.0]
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=0)
    model = model_id(arguments.size)
    with LLM(model, speculation="off") as plain, LLM(model) as default:
        for batch in range(batches):
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts[batch::batches]]
            for llm in (plain, default):  # Neither then waits for a prefill.
                llm.chat(chats, SamplingParams(max_tokens=1))
            seconds = [each.seconds for each in answer_in_turns((plain, default), chats, params)]
            totals = [total + more for total, more in zip(totals, seconds, strict=True)]
            print(f"Batch {batch + 1}: {seconds[0] / seconds[1]:.3f}x", flush=True)
    print(f"All: {totals[0] / totals[1]:.3f}x the speed of plain decoding, until each batch's last token")
