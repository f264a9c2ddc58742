"""llama.cpp's own speculation with a draft model, on the prompts that `speculation.py` takes.

    python -m benchmarks peer-speculation PROMPTS.jsonl --every 8

SmolLM2-1.7B drafts with the 135M, both in Q8_0. One `llama-server` drafts and one does not; they take turns,
and each reports its own decoding time.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

from benchmarks.shared import servers
from benchmarks.shared.peers import PROGRAMS, gguf
from fleetwing.system import usable_cpus


def timings(port: int, prompt: str, max_tokens: int) -> dict[str, float]:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": max_tokens}
    with closing(servers.connect(port)) as connection:
        servers.post(connection, "/v1/chat/completions", body)
        return json.load(connection.getresponse())["timings"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--every", type=int, default=1, help="take only one prompt in so many")


def main(arguments: argparse.Namespace) -> None:
    plain = [PROGRAMS / "llama-server", "--model", gguf("1.7B", "Q8_0"), "--threads", usable_cpus()]
    plain += ["--parallel", 1, "--ctx-size", 4096]
    drafting = [*plain, "--spec-type", "draft-simple", "--model-draft", gguf("135M", "Q8_0")]
    runs: dict[str, list[dict[str, float]]] = {"plain": [], "drafting": []}
    with servers.running(plain) as one, servers.running(drafting) as other:
        for line in arguments.prompts.read_text().splitlines()[:: arguments.every]:
            for name, port in zip(runs, (one, other), strict=True):
                runs[name].append(timings(port, json.loads(line)["prompt"], arguments.max_tokens))
    for name, own in runs.items():
        tokens, ms = sum(run["predicted_n"] - 1 for run in own), sum(run["predicted_ms"] for run in own)
        accepted, drafted = (sum(run.get(key, 0) for run in own) for key in ("draft_n_accepted", "draft_n"))
        print(f"{name}: {1000 * tokens / ms:.1f} tokens/s; {accepted} of {drafted} guesses accepted")
