"""How far a number format moves a model's predictions from those of its own weights.

The method is that of llama.cpp's perplexity tool, so that figures compare: the text is cut into chunks, each
is read from an empty cache, and only predictions with at least half a chunk of context are scored.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends import open_device
from fleetwing.backends.base import ModelRunner
from fleetwing.backends.cpu.lowering import LOGIT_ROWS
from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.backends.step import SampleRequest
from fleetwing.config import EngineConfig
from fleetwing.engine.media import prompt_steps
from fleetwing.errors import ConfigError, ModelError
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.models import Model
from fleetwing.system import available_memory

if TYPE_CHECKING:
    from fleetwing.backends.cpu.runner import CPURunner
    from fleetwing.backends.cuda.runner import CUDARunner

_STEP_TOKENS = 256
_CHARS_PER_TOKEN = 6  # a generous first estimate
_SPARE_TOKENS = 64  # Cutting a text can change its last few tokens.


class NumberFormat(NamedTuple):
    """A weight format with a KV type."""

    quantization: str
    kv_dtype: str


REFERENCE = NumberFormat("none", "fp16")


@dataclass(frozen=True)
class Quality:
    """One format's scores on the text."""

    quantization: str
    kv_dtype: str
    weight_bytes: int
    perplexity: float
    mean_kl: float  # in nats
    mean_kl_standard_error: float
    p99_kl: float
    same_top_token: float


def scored_per_chunk(chunk_tokens: int) -> int:
    return chunk_tokens - 1 - chunk_tokens // 2


def cut_chunks(text: str, tokenizer: Tokenizer, chunk_tokens: int, most: int) -> list[list[int]]:
    """The text's first whole chunks. If the model expects a BOS, it replaces the first token of each."""
    wanted, chars = most * chunk_tokens, most * chunk_tokens * _CHARS_PER_TOKEN
    while len(ids := tokenizer.encode(text[:chars])) < wanted + _SPARE_TOKENS and chars < len(text):
        chars *= 2
    marked, plain = (tokenizer.encode("a", add_special_tokens=added) for added in (True, False))
    bos = marked[:1] if marked[:1] != plain[:1] else []
    starts = range(0, min(wanted, len(ids) - chunk_tokens + 1), chunk_tokens)
    return [bos + ids[start + len(bos) : start + chunk_tokens] for start in starts]


def compare_formats(
    model: Model,
    chunks: Sequence[list[int]],
    formats: Sequence[NumberFormat],
    threads: int | None,
    chunk_done: Callable[[], None],
    device: str = "cpu",
) -> list[Quality]:
    """Scores the reference, and then each format.

    All of them read each chunk side by side, a few rows at a time, so that no logits pile up.
    """
    formats = list(dict.fromkeys([REFERENCE, *formats]))
    if (highest := max(map(max, chunks))) >= model.vocab_size:
        raise ModelError(f"The text holds token {highest}, but the model has only {model.vocab_size} tokens")
    machine = EngineConfig(device=device, threads=threads, max_step_tokens=_STEP_TOKENS)
    shared = open_device(machine)
    if device == "cpu" and isinstance(shared, CPUDevice):  # A GPU says for itself when it is full.
        _check_fit(model, formats, shared.instruction_set)
    with ExitStack() as stack:
        scorers: list[_Scorer] = []
        for each in formats:
            runner = shared.open(model, replace(machine, **each._asdict()))
            stack.callback(runner.close)
            scorers.append(_Scorer(model, each, runner, len(chunks[0])))
        for chunk in chunks:
            for predictions in zip(*(scorer.predict(chunk) for scorer in scorers), strict=True):
                for scorer, prediction in zip(scorers, predictions, strict=True):
                    scorer.score(prediction, reference=predictions[0])
            chunk_done()
        return [scorer.quality() for scorer in scorers]


def _check_fit(model: Model, formats: Sequence[NumberFormat], instruction_set: str) -> None:
    names = {each.quantization for each in formats}
    needed = sum(WeightLayout(model, name, instruction_set).size for name in names)
    if needed > (available := available_memory()):
        raise ConfigError(
            f"The reference and these formats take {needed / 1e6:,.0f} MB together, but only "
            f"{available / 1e6:,.0f} MB of memory is available; compare fewer at a time"
        )


class _Prediction(NamedTuple):
    """What one format predicts for some positions of a chunk."""

    logprobs: NDArray[np.float32]  # a row for each position
    following: list[int]  # the token that the text has next


class _Scorer:
    """The model in one format, and its scores so far."""

    def __init__(self, model: Model, format: NumberFormat, runner: ModelRunner, chunk_tokens: int) -> None:
        self._model, self._format = model, format
        self.runner = cast("CPURunner | CUDARunner", runner)
        runner.store.allocate([group.blocks_for(chunk_tokens) for group in runner.store.groups])
        self._surprises: list[NDArray[np.float32]] = []
        self._divergences: list[NDArray[np.float64]] = []
        self._agreements = 0

    def predict(self, chunk: list[int]) -> Iterator[_Prediction]:
        half, last = len(chunk) // 2, len(chunk) - 1
        chunk, media = self._model.sequence_format.for_scoring(chunk)
        cuts = [*range(0, half, _STEP_TOKENS), *range(half, last, LOGIT_ROWS), last]
        steps = prompt_steps(self.runner, chunk, media, cuts)
        for (start, end), step in zip(pairwise(cuts), steps, strict=True):
            if start < half:
                self.runner.step(step).result()
                continue
            step.samples = [SampleRequest(row) for row in range(end - start)]
            logits = self.runner.logits(step)
            if not np.isfinite(logits).all():
                raise ModelError("With {} weights and {} KV the logits are not finite".format(*self._format))
            logits -= logits.max(axis=1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            yield _Prediction(logits, chunk[start + 1 : end + 1])

    def score(self, own: _Prediction, reference: _Prediction) -> None:
        self._surprises.append(-own.logprobs[np.arange(len(own.following)), own.following])
        terms = np.exp(reference.logprobs) * (reference.logprobs - own.logprobs)
        self._divergences.append(terms.sum(axis=1, dtype=np.float64))
        self._agreements += int((own.logprobs.argmax(axis=1) == reference.logprobs.argmax(axis=1)).sum())

    def quality(self) -> Quality:
        divergences = np.concatenate(self._divergences)
        return Quality(
            *self._format,
            weight_bytes=self.runner.weight_bytes,
            perplexity=math.exp(np.concatenate(self._surprises).mean(dtype=np.float64)),
            mean_kl=float(divergences.mean()),
            mean_kl_standard_error=float(divergences.std()) / math.sqrt(divergences.size),
            p99_kl=float(np.percentile(divergences, 99)),
            same_top_token=self._agreements / divergences.size,
        )
