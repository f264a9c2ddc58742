"""Decode speed of one stream with speculation, against plain decoding, for each task.

A plain engine and a speculating one answer each prompt once, greedily, step by step in turns. Answers that
fall into a loop are left out. A draft model's reading of the prompt counts as decoding time.
"""

import argparse
from functools import partial
from typing import NamedTuple

from benchmarks.shared.editing_prompts import EDITING_PROMPTS
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.peers import model_id, title_of
from benchmarks.shared.prompts import add_prompts, as_chat, read_prompts
from benchmarks.shared.report import Table, figure
from benchmarks.speculation.step_turns import Answered, answer_in_turns
from fleetwing import LLM, SamplingParams


class Speeds(NamedTuple):
    """Of the answers without a loop."""

    answers: int
    plain: float  # tokens a second
    speculating: float
    tokens_a_round: float


def loops(tokens: list[int]) -> bool:
    """Whether over a fifth of an answer's runs of 12 tokens have come before in it."""
    runs = [tuple(tokens[start : start + 12]) for start in range(len(tokens) - 11)]
    return len(set(runs)) < 0.8 * len(runs)


def speeds(pairs: list[list[Answered]]) -> Speeds | None:
    """Each pair has the plain answer, then the speculating one."""
    kept = [pair for pair in pairs if not loops(pair[0].results[0].outputs[0].token_ids)]
    if not kept:
        return None
    plain, drafted = (sum(pair[side].seconds for pair in kept) for side in (0, 1))
    results = [pair[1].results[0] for pair in kept]
    counts = [len(result.outputs[0].token_ids) for result in results]
    # A first token comes from the prefill.
    rounds = sum(
        count / result.metrics.tokens_per_step - 1 for count, result in zip(counts, results, strict=True)
    )
    tokens = sum(counts) - len(kept)
    return Speeds(len(kept), tokens / plain, tokens / drafted, tokens / rounds)


def print_tables(model: str, tasks: dict[str, list[list[Answered]]]) -> None:
    """The overall figures leave editing out."""
    overall = [pair for task in tasks if task != "editing" for pair in tasks[task]]
    table, gains = Table("Task", "Without a loop:", "Plain:", "Speculating:", "Ratio:", "Tokens a round:"), {}
    for task, pairs in ({"overall": overall} | tasks).items():
        if own := speeds(pairs):
            gains[f"{task.capitalize()}:"] = gain = f"{own.speculating / own.plain:.2f}"
            rates, a_round = (figure(own.plain), figure(own.speculating)), f"{own.tokens_a_round:.2f}"
            table.add(task, f"{own.answers} of {len(pairs)}", *rates, gain, a_round)
            gains |= {"Tokens a round:": a_round} if task == "overall" else {}
    Table("", *gains).add(title_of(model), *gains.values())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompts(parser)
    add_common(parser, model="360M")
    add_count(parser, "--max-tokens", 128, "in a reply")
    parser.add_argument("--editing", action="store_true", help="add our editing prompts")
    parser.add_argument("--speculation")
    parser.add_argument("--draft-model", type=model_id, help="as --model, or a head's folder")
    parser.add_argument("--draft-tree-size", type=int)


def main(arguments: argparse.Namespace) -> None:
    editing = [{"task": "editing", "prompt": prompt} for prompt in EDITING_PROMPTS if arguments.editing]
    options = {name: vars(arguments)[name] for name in ("speculation", "draft_model", "draft_tree_size")}
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=0)
    load = partial(LLM, arguments.model, threads=arguments.threads)
    tasks: dict[str, list[list[Answered]]] = {}
    with load(speculation="off") as plain, load(**options) as speculating:
        for request in read_prompts(arguments) + editing:
            pair = answer_in_turns((plain, speculating), [as_chat(request["prompt"])], params)
            tasks.setdefault(request["task"], []).append(pair)
    print_tables(arguments.model, tasks)
