"""Multi-turn chats with a shared system prompt, on `fleetwing serve` and on `llama-server`.

Both get the same threads, weight width, slots and requests, with prompt caching on. Each turn has a fresh
server.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.peers import EQUIVALENTS, quantized
from benchmarks.shared.report import Table, figure
from benchmarks.shared.turns import take_turns
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources import open_source

SLOT_TOKENS = 2048
TOPICS = ("tides", "bread", "glaciers", "bees", "bridges", "chess", "volcanoes", "maps", "clocks", "rivers")
READERS = ("a child", "an engineer", "a historian", "a tourist", "a farmer", "a sailor", "a teacher")


class Reply(NamedTuple):
    first_token_seconds: float
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int


def system_prompt(model: str, tokens: int) -> str:
    rng = random.Random(0)
    rules = " ".join(
        f"Rule {number}: when {rng.choice(READERS)} asks about {rng.choice(TOPICS)}, give one clear example."
        for number in range(1, tokens)
    )
    tokenizer = Tokenizer(open_source(model))
    return "".join(map(tokenizer.token_text, tokenizer.encode(rules, add_special_tokens=False)[:tokens]))


def hold_chat(port: int, client: int, system: str, turns: int, fields: dict[str, Any]) -> list[Reply]:
    rng = random.Random(client)
    messages = [{"role": "system", "content": system}]
    replies = []
    for _ in range(turns):
        topic, reader = rng.choice(TOPICS), rng.choice(READERS)
        question = (
            f"I am visitor {client}. Please explain how {topic} work, in detail, as you would to {reader}."
        )
        messages.append({"role": "user", "content": question})
        text, first_token, usage = "", None, {}
        with closing(servers.connect(port)) as connection:
            sent = time.perf_counter()
            servers.post(connection, servers.CHAT, {"messages": messages, **fields})
            for chunk in servers.chunks(connection.getresponse()):
                usage = chunk.get("usage") or usage
                if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                    first_token = first_token or time.perf_counter() - sent
                    text += piece
        assert first_token is not None, "a reply had no text"
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        replies.append(Reply(first_token, usage["completion_tokens"], usage["prompt_tokens"], cached))
        messages.append({"role": "assistant", "content": text})
    return replies


def measure(
    command: list[object], fields: dict[str, Any], system: str, arguments: argparse.Namespace
) -> tuple[float, ...]:
    """Output tokens a second, the median and p95 of first tokens, and prompt tokens: reused, and all."""
    fields = fields | {
        "max_tokens": arguments.reply_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with servers.running(command) as port, ThreadPoolExecutor(arguments.clients) as pool:
        hold_chat(port, -1, "Warm up.", 1, fields | {"max_tokens": 4, "min_tokens": 0})  # pages weights in
        began = time.perf_counter()
        chats = pool.map(
            lambda client: hold_chat(port, client, system, arguments.turns, fields), range(arguments.clients)
        )
        replies = [reply for chat in chats for reply in chat]
        seconds = time.perf_counter() - began
    first_tokens, output, prompt, cached = zip(*replies, strict=True)
    return sum(output) / seconds, *np.percentile(first_tokens, (50, 95)), sum(cached), sum(prompt)


def contenders(arguments: argparse.Namespace) -> dict[str, tuple[list[object], dict[str, Any]]]:
    """Each one's command, and how it is told never to draw an EOS, so that all replies are equally long."""
    context = arguments.clients * SLOT_TOKENS
    ours = servers.fleetwing_command(
        arguments.model,
        *(
            "--quantization",
            arguments.quantization,
            "--threads",
            arguments.threads,
            "--max-batch-size",
            arguments.clients,
        ),
        *("--kv-cache-tokens", context, "--max-model-len", SLOT_TOKENS),
    )
    file = quantized(arguments.model, EQUIVALENTS[arguments.quantization])
    theirs = servers.llama_command(file, arguments.threads, arguments.clients, context, *arguments.peer_flag)
    return {
        "`fleetwing serve`": (ours, {"min_tokens": arguments.reply_tokens}),
        "`llama-server`": (theirs, {"ignore_eos": True, "cache_prompt": True}),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=2)
    parser.add_argument("--quantization", choices=("int8", "int5", "int4"), default="int8")
    add_count(parser, "--clients", 16, "each with a chat")
    add_count(parser, "--turns", 3, "of a chat")
    add_count(parser, "--system-tokens", 500, "in the shared prompt")
    add_count(parser, "--reply-tokens", 48, "in each reply")
    parser.add_argument("--peer-flag", action="append", default=[], help="such as --peer-flag=--kv-unified")


def main(arguments: argparse.Namespace) -> None:
    system = system_prompt(arguments.model, arguments.system_tokens)
    runs = {name: partial(measure, *own, system, arguments) for name, own in contenders(arguments).items()}
    found = take_turns("serving", runs, arguments.rounds)
    table = Table(
        "", "Output tokens a second:", "First token, median:", "First token, p95:", "Prompt tokens reused:"
    )
    for name, rounds in found.items():
        rate, usual, p95, cached, prompt = map(median, zip(*rounds, strict=True))
        table.add(name, figure(rate), f"{usual:.1f} s", f"{p95:.1f} s", f"{cached:,.0f} of {prompt:,.0f}")
