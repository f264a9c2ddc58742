"""Decode speed of `llama-server` with a draft model and without, both in Q8_0.

The two servers take turns at each prompt, and each reports its own decoding time.
"""

import argparse
from collections.abc import Iterator
from functools import partial

from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.peers import model_id, quantized
from benchmarks.shared.prompts import add_prompts, as_chat, read_prompts
from benchmarks.shared.report import Table, figure
from benchmarks.shared.turns import take_turns


def timings(port: int, prompts: Iterator[dict[str, str]], max_tokens: int) -> dict[str, float]:
    body = {"messages": as_chat(next(prompts)["prompt"]), "temperature": 0, "max_tokens": max_tokens}
    return servers.call(port, servers.CHAT, body)["timings"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompts(parser)
    add_common(parser, model="1.7B")
    add_count(parser, "--max-tokens", 128, "in a reply")
    parser.add_argument("--draft-model", type=model_id, default="135M", help="as --model (135M)")


def main(arguments: argparse.Namespace) -> None:
    prompts, draft = read_prompts(arguments), quantized(arguments.draft_model, "Q8_0")
    plain = servers.llama_command(quantized(arguments.model, "Q8_0"), arguments.threads, 1, 4096)
    drafting = [*plain, "--spec-type", "draft-simple", "--model-draft", draft]
    with servers.running(plain) as one, servers.running(drafting) as other:
        ports = {"Plain": one, "With the draft": other}
        runs = {
            name: partial(timings, port, iter(prompts), arguments.max_tokens) for name, port in ports.items()
        }
        found = take_turns("timings", runs, len(prompts))
    table = Table("`llama-server`", "Tokens a second:", "Guesses accepted:")
    for name, own in found.items():
        tokens, ms = sum(run["predicted_n"] - 1 for run in own), sum(run["predicted_ms"] for run in own)
        accepted, drafted = (sum(run.get(key, 0) for run in own) for key in ("draft_n_accepted", "draft_n"))
        table.add(name, figure(1000 * tokens / ms), f"{accepted} of {drafted}")
