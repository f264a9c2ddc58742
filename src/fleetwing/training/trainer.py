"""Fits a head to the base model's probabilities. A resumed run ends as an unbroken one would."""

import math
import random
from collections.abc import Sequence

import torch

from fleetwing.training.examples import Example
from fleetwing.training.head import Head
from fleetwing.training.workspace import Tensors

_LEARNING_RATE = 1.2e-3  # at a width of 576; wider layers take smaller steps
_WARMUP = 0.03
_UPDATE_TOKENS = 384
_LEVEL_DECAY = 0.8  # A deeper draft token counts only if those before it were right.
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Trainer:
    """The optimizer of a head, and its schedule of updates."""

    def __init__(
        self, head: Head, examples: Sequence[Example], epochs: int, depth: int, vocab_size: int
    ) -> None:
        self.done = 0  # updates
        self.updates = [batch for epoch in range(epochs) for batch in _batches(examples, epoch)]
        self._head = head
        self._depth = depth
        self._rate = _LEARNING_RATE * min(576 / head.fc.out_features, 3)
        self._optimizer = torch.optim.AdamW(
            head.parameters(), betas=(0.9, 0.98), weight_decay=0.02, fused=True
        )
        self._places = torch.full((vocab_size,), -1)  # of each token among the head's logits
        self._places[head.token_ids] = torch.arange(len(head.token_ids))

    def update(self) -> None:
        batch, progress = self.updates[self.done], (self.done + 0.5) / len(self.updates)
        factor = min(progress / _WARMUP, 0.02 + 0.98 * math.cos(progress * math.pi / 2))
        self._optimizer.param_groups[0]["lr"] = self._rate * factor
        self._optimizer.zero_grad()
        tokens = sum(len(example.best_ids) for example in batch)
        for example in batch:
            torch.autograd.backward(self._loss(example) / tokens)
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), 1.0)
        self._optimizer.step()
        self.done += 1

    def agreement(self, examples: Sequence[Example]) -> float:
        """How often the head's first draft token is the model's likeliest token."""
        hits = total = 0
        with torch.no_grad():
            for example in examples:
                [logits] = self._head.draft_logits(example, 1)
                hits += int((self._head.token_ids[logits.argmax(dim=1)] == example.best_ids[1:, 0]).sum())
                total += len(logits)
        return hits / total

    def state(self) -> Tensors:
        tensors = {"done": torch.tensor(self.done)}
        for name, parameter in self._head.named_parameters():
            tensors[name] = parameter
            tensors |= {f"{name}.{key}": self._optimizer.state[parameter][key] for key in _MOMENTS}
        return tensors

    def restore(self, tensors: Tensors) -> None:
        self.done = int(tensors["done"])
        for name, parameter in self._head.named_parameters():
            parameter.data.copy_(tensors[name])
            self._optimizer.state[parameter] = {key: tensors[f"{name}.{key}"].clone() for key in _MOMENTS}

    def _loss(self, example: Example) -> torch.Tensor:
        places = self._places[example.best_ids]
        targets = example.best_logprobs.exp() * (places >= 0)
        loss = torch.zeros(())
        for level, logits in enumerate(self._head.draft_logits(example, self._depth)):
            logprobs = logits.log_softmax(dim=1).gather(1, places[level + 1 :].clamp(min=0))
            loss = loss - _LEVEL_DECAY**level * (logprobs * targets[level + 1 :]).sum()
        return loss


def _batches(examples: Sequence[Example], epoch: int) -> list[list[Example]]:
    batches: list[list[Example]] = []
    for example in random.Random(epoch).sample(examples, len(examples)):
        if not batches or sum(len(other.best_ids) for other in batches[-1]) >= _UPDATE_TOKENS:
            batches.append([])
        batches[-1].append(example)
    return batches
