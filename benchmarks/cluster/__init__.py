"""Benchmarks on Ray. Each makes its own network namespaces, so it needs Linux and root."""

import random
from typing import Any

# Guesses would make the work depend on the text, and so differ between the sides.
PLAIN = ("--threads", 1, "--speculation", "off")


def random_prompt(seed: object, tokens: int) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 30000), k=tokens)


def completion(prompt: list[int], tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
