"""Log-probabilities in the two layouts that OpenAI has for them."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from fleetwing.results import Delta, Output, Result

# JSON has no infinity, and this is what OpenAI writes in its place.
_IMPOSSIBLE = -9999.0


class Vocabulary(Protocol):
    def token_text(self, token_id: int) -> str: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class Scored(NamedTuple):
    token_id: int
    logprob: float | None  # None for a prompt's first token
    alternatives: dict[int, float] | None  # best first


def generated_scores(piece: Output | Delta) -> list[Scored]:
    alternatives = piece.top_logprobs or [{}] * len(piece.token_ids)
    return list(map(Scored, piece.token_ids, piece.logprobs or (), alternatives))


def prompt_scores(result: Result) -> list[Scored]:
    scores = result.prompt_logprobs or (), result.prompt_top_logprobs or ()
    return list(map(Scored, result.prompt_token_ids, *scores))


def chat_layout(scores: Iterable[Scored], vocabulary: Vocabulary) -> list[dict[str, Any]]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": vocabulary.token_text(token_id),
            "logprob": _finite(logprob),
            "bytes": list(vocabulary.token_bytes(token_id)),
        }

    return [
        entry(token_id, logprob) | {"top_logprobs": [entry(*other) for other in (others or {}).items()]}
        for token_id, logprob, others in scores
    ]


def text_layout(scores: Sequence[Scored], vocabulary: Vocabulary, first_offset: int) -> dict[str, Any]:
    tokens = [vocabulary.token_text(scored.token_id) for scored in scores]
    return {
        "tokens": tokens,
        "token_logprobs": [_finite(scored.logprob) for scored in scores],
        "top_logprobs": [_by_text(scored, vocabulary) for scored in scores],
        "text_offset": list(accumulate(map(len, tokens), initial=first_offset))[:-1],
    }


def _by_text(scored: Scored, vocabulary: Vocabulary) -> dict[str, float | None] | None:
    """This layout lists the chosen token among the alternatives, even when it is not a top one."""
    if scored.logprob is None:
        return None
    listed: dict[str, float | None] = {}
    for token_id, logprob in (*(scored.alternatives or {}).items(), (scored.token_id, scored.logprob)):
        # Parts of characters all show as U+FFFD. Harnesses look for the maximum, so the best one stays.
        listed.setdefault(vocabulary.token_text(token_id), _finite(logprob))
    return listed


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _IMPOSSIBLE else _IMPOSSIBLE
