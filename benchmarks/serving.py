"""Multi-turn chats with a shared system prompt, against `fleetwing serve` and llama.cpp's `llama-server`.

Both get the same threads, weight width, slots and requests, with prompt caching on. Runs alternate, and each
has a fresh server. Run `python -m benchmarks peers 360M` first.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from benchmarks.shared import peers, servers
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources import open_source

SIZE = "360M"
MODEL = peers.model_id(SIZE)
GGUF_TYPES = {"int8": "Q8_0", "int5": "Q4_K_M", "int4": "Q4_0"}
SLOT_TOKENS = 2048
TOPICS = ("tides", "bread", "glaciers", "bees", "bridges", "chess", "volcanoes", "maps", "clocks", "rivers")
READERS = ("a child", "an engineer", "a historian", "a tourist", "a farmer", "a sailor", "a teacher")


class Reply(NamedTuple):
    first_token_seconds: float
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int


def system_prompt(tokens: int) -> str:
    rng = random.Random(0)
    rules = " ".join(
        f"Rule {number}: when {rng.choice(READERS)} asks about {rng.choice(TOPICS)}, give one clear example."
        for number in range(1, tokens)
    )
    tokenizer = Tokenizer(open_source(MODEL))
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
            servers.post(connection, "/v1/chat/completions", {"messages": messages, **fields})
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
    command: list[object], fields: dict[str, Any], system: str, args: argparse.Namespace
) -> dict[str, float]:
    fields = fields | {
        "max_tokens": args.reply_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with servers.running(command) as port, ThreadPoolExecutor(args.clients) as pool:
        hold_chat(port, -1, "Warm up.", 1, fields | {"max_tokens": 4, "min_tokens": 0})  # pages weights in
        began = time.perf_counter()
        chats = pool.map(
            lambda client: hold_chat(port, client, system, args.turns, fields), range(args.clients)
        )
        replies = [reply for chat in chats for reply in chat]
        seconds = time.perf_counter() - began
    first_tokens, output, prompt, cached = zip(*replies, strict=True)
    return {
        "output_tokens_per_second": sum(output) / seconds,
        "first_token_median_seconds": float(np.median(first_tokens)),
        "first_token_p95_seconds": float(np.percentile(first_tokens, 95)),
        "output_tokens": sum(output),
        "prompt_tokens": sum(prompt),
        "cached_tokens": sum(cached),
        "seconds": seconds,
    }


def contenders(args: argparse.Namespace) -> dict[str, tuple[list[object], dict[str, Any]]]:
    """Each one's command, and how it is told never to draw an EOS, so that all replies are equally long."""
    gguf = peers.gguf(SIZE, GGUF_TYPES[args.quantization])
    context = args.clients * SLOT_TOKENS
    ours = servers.fleetwing_command(
        MODEL,
        *("--quantization", args.quantization, "--threads", args.threads, "--max-batch-size", args.clients),
        *("--kv-cache-tokens", context, "--max-model-len", SLOT_TOKENS),
    )
    theirs = [
        peers.PROGRAMS / "llama-server",
        *("--model", gguf, "--threads", args.threads, "--threads-batch", args.threads),
        *("--parallel", args.clients, "--ctx-size", context, *args.peer_flag),
    ]
    return {
        "fleetwing": (ours, {"min_tokens": args.reply_tokens}),
        "llama.cpp": (theirs, {"ignore_eos": True, "cache_prompt": True}),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quantization", choices=GGUF_TYPES, default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--system-tokens", type=int, default=500)
    parser.add_argument("--reply-tokens", type=int, default=48)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--peer-flag", action="append", default=[], help="such as --peer-flag=--kv-unified")


def main(args: argparse.Namespace) -> None:
    system, engines = system_prompt(args.system_tokens), contenders(args)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in engines}
    for _ in range(args.runs):
        for name, (command, fields) in engines.items():
            runs[name].append(measure(command, fields, system, args))
            print(
                name, json.dumps({key: round(value, 2) for key, value in runs[name][-1].items()}), flush=True
            )

    print(f"\n{'median of runs':28}{'fleetwing':>11}{'llama.cpp':>11}{'ratio':>8}")
    for key in ("output_tokens_per_second", "first_token_median_seconds", "first_token_p95_seconds"):
        ours, theirs = (statistics.median(run[key] for run in runs[name]) for name in engines)
        print(f"{key:28}{ours:11.2f}{theirs:11.2f}{ours / theirs:8.2f}")
