"""Embedding and reranking: requests that compute their prompt, and end with a vector instead of a token.

They are scheduled, cached and preempted like any prefill. After each step, their rows of the Program's tap go
into running totals. Rows are added one by one, in order, so a vector does not depend on the chunks.
"""

import numpy as np

from fleetwing.backends.base import ModelRunner
from fleetwing.backends.reference.activations import ACTIVATIONS, Floats
from fleetwing.backends.step import SampleResult, Step
from fleetwing.engine.sequence import RequestFailure, SchedulerOutput, Sequence, SequenceControl
from fleetwing.engine.strategies.sampling import PrefillOnlyStrategy
from fleetwing.ir.pooling import Dense, LayerNorm, Normalize, Pooling, PoolingLayer
from fleetwing.models import Model
from fleetwing.sources.pooling import PoolingMode

NO_POOLING_BESIDE_EAGLE = "An EAGLE head takes the hidden states that embedding or reranking would need"
_ACTIVATIONS = ACTIVATIONS | {"tanh": np.tanh}


class Pooler:
    """A model's `Pooling`, with its weights."""

    def __init__(self, model: Model, pooling: Pooling) -> None:
        self.pooling, self.is_encoder_only = pooling, model.program.is_encoder_only
        self._tensors = {name: model.checkpoint.read(name) for name in pooling.tensors}

    def attach(self, step: Step, output: SchedulerOutput) -> None:
        """Gives the step its tokens' types, if any request has some."""
        if any(sequence.group.request.token_types for sequence in output.sequences):
            step.token_types = [0] * len(step.token_ids)
            for each, row in zip(output.scheduled, step.query_offsets, strict=False):
                types = each.sequence.group.request.token_types[each.start : each.end]
                step.token_types[row : row + len(types)] = types

    def collect(self, runner: ModelRunner, step: Step, output: SchedulerOutput) -> None:
        """Hands out the hidden states of the step that was just started, before the next overwrites them."""
        hidden = None
        for each, row in zip(output.scheduled, step.query_offsets, strict=False):
            if isinstance(strategy := each.sequence.strategy, PoolingStrategy):
                hidden = runner.taps(len(step.token_ids)) if hidden is None else hidden
                strategy.take(each.start, hidden[row : row + each.end - each.start])

    def project(self, vector: Floats) -> Floats:
        """Runs the layers that follow the reduction."""
        for layer in self.pooling.layers:
            vector = self._apply(layer, vector)
        return vector.astype(np.float32)

    def _apply(self, layer: PoolingLayer, x: Floats) -> Floats:
        match layer:
            case Normalize():
                return unit_length(x)
            case Dense():  # BLAS would wake threads of its own, and round differently with their number.
                y: Floats = np.einsum("oi,i->o", self._tensors[layer.weight], x)
            case LayerNorm():
                y = (x - x.mean()) / np.sqrt(x.var() + layer.epsilon) * self._tensors[layer.weight]
        y = y + self._tensors[layer.bias] if layer.bias else y
        return _ACTIVATIONS[layer.activation](y) if isinstance(layer, Dense) else y


def unit_length(vector: Floats) -> Floats:
    return vector / np.float32(max(np.sqrt(np.square(vector, dtype=np.float64).sum()), 1e-12))


class PoolingStrategy(PrefillOnlyStrategy):
    """The strategy of a request that pools its hidden states from position `first` on."""

    def __init__(self, pooler: Pooler, first: int) -> None:
        self._pooler, self._first = pooler, first
        self._totals: dict[PoolingMode, Floats] = {}
        self.is_unbroken = pooler.is_encoder_only
        self.reads_every_row = pooler.pooling.modes != ("lasttoken",)

    def take(self, start: int, rows: Floats) -> None:
        """Adds the hidden states of the positions from `start` on. After a preemption they start over."""
        if start <= self._first:
            self._totals, rows, start = {}, rows[self._first - start :], self._first
        for mode in self._pooler.pooling.modes if len(rows) else ():
            terms, earlier = rows, self._totals.get(mode)
            if mode == "weightedmean":
                terms = rows * np.arange(start + 1, start + 1 + len(rows), dtype=np.float32)[:, None]
            if earlier is not None:
                terms = np.vstack([earlier, terms])
            if mode in ("cls", "lasttoken"):
                self._totals[mode] = terms[0 if mode == "cls" else -1].copy()
            else:
                self._totals[mode] = terms.max(axis=0) if mode == "max" else terms.sum(axis=0)

    def advance(self, sequence: Sequence, results: list[SampleResult], control: SequenceControl) -> None:
        count = len(sequence.tokens) - self._first
        weights = count * (2 * self._first + count + 1) / 2
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": weights}
        with np.errstate(all="ignore"):
            parts = [self._totals[mode] / divisors.get(mode, 1) for mode in self._pooler.pooling.modes]
            vector = self._pooler.project(np.concatenate(parts))
        if not np.isfinite(vector).all():
            raise RequestFailure("The model's hidden states were not finite")
        sequence.group.pooled = vector
        super().advance(sequence, results, control)
