"""What a `SampleRequest` means."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.reference.activations import Floats
from fleetwing.backends.step import NOT_FINITE, NOTHING_ALLOWED, LogitEdits, SampleRequest, SampleResult


def sample(logits: Floats, request: SampleRequest, vocab_map: Sequence[int] | None = None) -> SampleResult:
    """Edits, temperature, top-k, top-p, then min-p. Ties go to the lower id; sampling walks ids upwards."""
    if not np.isfinite(logits).all():
        return SampleResult(NOT_FINITE, np.nan, [])
    if vocab_map and not request.in_prompt and (request.token < 0 or request.token in vocab_map):
        logits = np.where(np.isin(np.arange(len(logits)), vocab_map), logits, np.float32(-np.inf))
    log_total = np.logaddexp.reduce(logits.astype(np.float64))
    logprobs = logits - log_total
    top = [(int(i), float(logprobs[i])) for i in _ranked(logits)[: max(request.logprobs, 0)]]
    token, candidates = request.token, []
    if token < 0:
        edited = _edited(logits, request.edits or LogitEdits())
        ranked = _ranked(edited)
        if not len(ranked):
            return SampleResult(NOTHING_ALLOWED, np.nan, [])
        best = ranked[: request.candidates]
        candidates = [(int(i), float(logprobs[i]), float(edited[i] - log_total)) for i in best]
        token = int(ranked[0])
        if request.temperature > 0:
            weights = np.exp((edited.astype(np.float64) - edited.max()) / request.temperature)
            kept = ranked[: request.top_k or None]
            mass = np.cumsum(weights[kept])
            kept = kept[: np.searchsorted(mass, request.top_p * mass[-1]) + 1]
            kept = np.sort(kept[weights[kept] >= request.min_p])
            mass = np.cumsum(weights[kept])
            token = int(kept[np.searchsorted(mass, request.uniform * mass[-1], side="right")])
    return SampleResult(token, float(logprobs[token]) if request.logprobs >= 0 else np.nan, top, candidates)


def _ranked(logits: Floats) -> NDArray[np.intp]:
    return np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]


def _edited(logits: Floats, edits: LogitEdits) -> Floats:
    logits = logits.copy()
    if edits.repeated is not None:
        repeated = logits[edits.repeated]
        logits[edits.repeated] = np.where(repeated > 0, repeated / edits.penalty, repeated * edits.penalty)
    if edits.offset_ids is not None and edits.offsets is not None:
        np.add.at(logits, edits.offset_ids, edits.offsets)
    if edits.allowed is not None:
        allowed = np.unpackbits(edits.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf
    return logits
