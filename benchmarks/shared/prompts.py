"""The file of prompts that several benchmarks take, such as a sample of Spec-Bench."""

import argparse
import json
from pathlib import Path

from benchmarks.shared.options import add_count


def add_prompts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", type=Path, help="JSON lines, each with a `task` and a `prompt`")
    add_count(parser, "--every", 1, "take only one prompt in so many")


def read_prompts(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [*map(json.loads, arguments.prompts.read_text(encoding="utf-8").splitlines())][:: arguments.every]


def as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]
