"""The work that every engine is timed on. Other Pythons read it, so it needs no package."""

import random
from typing import NamedTuple


class Row(NamedTuple):
    """With `steps`, that many decode steps are timed, and the prompts before them are not."""

    title: str
    streams: int
    prompt_tokens: int
    steps: int
    shared_tokens: int = 0  # with which all the prompts start

    def prompts(self, seed: int = 0) -> list[list[int]]:
        rng = random.Random(f"{self.title} {seed}")
        shared = rng.choices(range(100, 40_000), k=self.shared_tokens)
        own = self.prompt_tokens - self.shared_tokens
        return [shared + rng.choices(range(100, 40_000), k=own) for _ in range(self.streams)]


ROWS = {
    "prefill": Row("Prefill, 512 tokens", 1, 512, 0),
    "long-prefill": Row("Prefill, 4,096 tokens", 1, 4096, 0),
    "decode": Row("Decode, one stream", 1, 8, 64),
    "streams": Row("Decode, 16 streams", 16, 128, 16),
    "long": Row("Decode after 4,096 tokens", 1, 4096, 16),
    "shared": Row("16 streams, shared prefix", 16, 2008, 16, shared_tokens=2000),
}
