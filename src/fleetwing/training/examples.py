"""What a head learns from: the model's answers, its hidden states, and what else it considered."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fleetwing.api.llm import RequestBatch, run_batch
from fleetwing.backends.base import ModelRunner
from fleetwing.backends.step import NO_ADAPTER
from fleetwing.batch.datasets import RawConversation
from fleetwing.engine.media import prompt_steps
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.runtime import Runtime
from fleetwing.models.media import MediaSpan
from fleetwing.params import SamplingParams
from fleetwing.training.workspace import Tensors

logger = logging.getLogger("fleetwing")

ALTERNATIVES = 8
STEP_TOKENS = 512
VISION_SLOT = 0  # of the model's vision LoRA, if it has one, in the tapped runner
_TEMPERATURE = 0.7  # Greedy answers of small models fall into loops, which teach nothing.


class Example(NamedTuple):
    """One answer to learn from. Row i of `best_ids` and `best_logprobs` is about its token i."""

    tokens: torch.Tensor  # the prompt and the answer
    features: torch.Tensor  # of each of them
    best_ids: torch.Tensor
    best_logprobs: torch.Tensor


def make_shard(
    runtime: Runtime, tapped: ModelRunner, prompts: Sequence[RawConversation], first: int, max_tokens: int
) -> Tensors:
    """Examples as they are stored. `first` numbers the first prompt, and so seeds its answer."""
    params = [
        SamplingParams(max_tokens=max_tokens, temperature=_TEMPERATURE, seed=number, logprobs=ALTERNATIVES)
        for number in range(first, first + len(prompts))
    ]
    shard: Tensors = {}
    batch = RequestBatch.from_chats(runtime, prompts, params, {})
    answered = zip(batch.entries, run_batch(runtime, batch), strict=True)
    for number, (entry, result) in enumerate(answered, first):
        if result.error or not isinstance(entry, OutputProcessor):
            logger.warning("Prompt %d is left out: %s", number + 1, result.error)
            continue
        [output] = result.outputs
        if len(output.token_ids) < 2 or not output.top_logprobs:
            continue
        tokens = result.prompt_token_ids + output.token_ids
        best = [list(top.items())[:ALTERNATIVES] for top in output.top_logprobs]
        example = Example(
            torch.tensor(tokens),
            _features(
                tapped, tokens, entry.request.media, VISION_SLOT if entry.request.adapter else NO_ADAPTER
            ),
            torch.tensor([[token for token, _ in row] for row in best]),
            torch.tensor([[logprob for _, logprob in row] for row in best]),
        )
        shard |= {f"{number}.{name}": tensor for name, tensor in example._asdict().items()}
    return shard


def examples_in(shard: Tensors) -> Iterator[Example]:
    for number in sorted({int(name.partition(".")[0]) for name in shard}):
        yield Example(*(shard[f"{number}.{name}"] for name in Example._fields))


def _features(
    tapped: ModelRunner, tokens: list[int], media: Sequence[MediaSpan], adapter: int
) -> torch.Tensor:
    """The base model's tapped hidden states for these tokens, in the precision that the engine keeps.

    Only these carry images. A head reads their placeholders, and counts positions along one axis.
    """
    tapped.store.allocate([group.blocks_for(len(tokens)) for group in tapped.store.groups])
    parts = []
    for step in prompt_steps(
        tapped, tokens, media, [*range(0, len(tokens), STEP_TOKENS), len(tokens)], adapter
    ):
        tapped.step(step).result()
        parts.append(tapped.taps(len(step.token_ids)))
    return torch.from_numpy(np.concatenate(parts)).bfloat16()
