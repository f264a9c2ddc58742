"""Times speculation against plain decoding on Spec-Bench's prompts, greedy, each seen once.

    python -m benchmarks speculation 360M PROMPTS.jsonl --editing
    python -m benchmarks speculation 1.7B PROMPTS.jsonl --draft-model HuggingFaceTB/SmolLM2-135M-Instruct

Each line of the file has a "task" and a "prompt". A plain engine and a speculating one answer each, step by
step in turns. A draft model's reading of the prompt counts as decoding time.
"""

import argparse
import json
from pathlib import Path

from benchmarks.shared.editing_prompts import EDITING_PROMPTS
from benchmarks.shared.peers import SIZES, model_id
from benchmarks.shared.step_turns import Answered, answer_in_turns
from fleetwing import LLM, SamplingParams


def loops(tokens: list[int]) -> bool:
    """Whether over a fifth of an answer's runs of 12 tokens have come before in it."""
    runs = [tuple(tokens[start : start + 12]) for start in range(len(tokens) - 11)]
    return len(set(runs)) < 0.8 * len(runs)


def print_row(title: str, pairs: list[list[Answered]]) -> None:
    """Each pair has the plain answer, then the speculating one."""
    kept = [pair for pair in pairs if not loops(pair[0].results[0].outputs[0].token_ids)]
    plain, drafted = (sum(pair[side].seconds for pair in kept) for side in (0, 1))
    results = [pair[1].results[0] for pair in kept]
    counts = [len(result.outputs[0].token_ids) for result in results]
    # A first token comes from the prefill.
    rounds = sum(
        count / result.metrics.tokens_per_step - 1 for count, result in zip(counts, results, strict=True)
    )
    tokens = sum(counts) - len(kept)
    figures = f"{tokens / plain:.1f} | {tokens / drafted:.1f} | {plain / drafted:.2f} | {tokens / rounds:.2f}"
    print(f"| {title} | {len(kept)} of {len(pairs)} | {figures} |", flush=True)


def one_stream(llms: tuple[LLM, LLM], requests: list[dict[str, str]], params: SamplingParams) -> None:
    tasks: dict[str, list[list[Answered]]] = {}
    for request in requests:
        chat = [{"role": "user", "content": request["prompt"]}]
        tasks.setdefault(request["task"], []).append(answer_in_turns(llms, [chat], params))
    print(
        "| Task | Without a loop | Plain | Speculating | Ratio | Tokens a round |\n|---|---|--:|--:|--:|--:|"
    )
    for task, pairs in tasks.items():
        print_row(task, pairs)
    print_row("All but editing", [pair for task in tasks if task != "editing" for pair in tasks[task]])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--every", type=int, default=1, help="take only one prompt in so many")
    parser.add_argument("--editing", action="store_true", help="add our editing prompts")
    parser.add_argument("--speculation")
    parser.add_argument("--draft-model")
    parser.add_argument("--draft-tree-size", type=int)


def main(arguments: argparse.Namespace) -> None:
    requests = [json.loads(line) for line in arguments.prompts.read_text().splitlines()][:: arguments.every]
    editing = [{"task": "editing", "prompt": prompt} for prompt in EDITING_PROMPTS if arguments.editing]
    options = {name: vars(arguments)[name] for name in ("speculation", "draft_model", "draft_tree_size")}
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=0)
    model = model_id(arguments.size)
    with LLM(model, speculation="off") as plain, LLM(model, **options) as speculating:
        one_stream((plain, speculating), requests + editing, params)
