"""One request on its way through the cluster. Its listener hears one unbroken answer, whatever the legs."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetwing.backends.base import Drawn
from fleetwing.cache.stats import RequestStats
from fleetwing.cluster.serving.router import Load, block_hashes
from fleetwing.cluster.wire import Json
from fleetwing.engine.request import FinishReason, Listener, Outcome, TokenRequest
from fleetwing.engine.scores import Scores


@dataclass(frozen=True, kw_only=True)
class PortableRequest(TokenRequest):
    origin: str  # in JSON, the arguments that `Runtime` made it from, with which a replica makes it again
    streams: bool = False  # someone waits for each token


class Pinned(NamedTuple):
    replica: str
    leg: int


class Flight:
    def __init__(self, id: int, call: str, request: PortableRequest, listener: Listener) -> None:
        self.id = id
        self.request = request
        self.hashes = block_hashes(request)
        self.leg = -1
        self.load: Load | None = None  # None between legs
        self.pinned: Pinned | None = None  # where its prompt's blocks wait
        self.is_begun = False  # its prompt is not to go to a prefill replica again
        self.fingerprint: str | None = None  # of the replica that drew its latest token
        self.losses = 0
        self._call = call  # Its legs on one replica have one fair share of it.
        self._listener = listener
        self._tokens: list[list[int]] = [[] for _ in range(request.choices)]
        self._ended: set[int] = set()
        self._prefill: Outcome | None = None
        self._submitted_at = self._leg_at = time.perf_counter()
        self._queue_seconds: float | None = None
        self._first_token_at: float | None = None
        self._is_resumed = False

    @property
    def is_answered(self) -> bool:
        return len(self._ended) == self.request.choices

    def begin(self, leg: int, load: Load, skip: int) -> Json:
        """Gives the order for a leg. The receiver has the first `skip` blocks of the prompt."""
        request = self.request
        self.leg, self.load, self._leg_at = leg, load, time.perf_counter()
        self._is_resumed = self._first_token_at is not None
        return {
            "kind": "start",
            "leg": leg,
            "call": self._call,
            "origin": request.origin,
            "prompt": request.prompt,
            "seed": request.seed,
            "adapter": request.adapter.slot if request.adapter else None,
            "prompt_logprobs": None if self._prefill else request.prompt_logprobs,
            "given": [tokens.copy() for tokens in self._tokens],
            "streams": request.streams,
            "prefills": load.prefills,
            "source": self.pinned and self.pinned._asdict() | {"skip": skip},
        }

    def add_token(self, choice: int, drawn: Drawn) -> None:
        assert self.load is not None
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()
        self.load.prompt_done()
        self.is_begun, self.fingerprint = True, self.load.member.fingerprint
        self._tokens[choice].append(drawn.token)
        self._listener.on_token(choice, drawn)

    def end_choice(self, choice: int, reason: FinishReason) -> None:
        """A prefill leg runs out of tokens by design, and a leg that is cut short may yet be made up for."""
        assert self.load is not None
        is_final = reason == "stop" or (reason == "length" and not self.load.prefills)
        if is_final and choice not in self._ended:
            self._ended.add(choice)
            self._listener.on_choice_end(choice, reason)

    def note_prefill(self, outcome: Outcome) -> None:
        assert self.load is not None
        self._note_times(outcome)
        self._prefill, self.is_begun, self.fingerprint = outcome, True, self.load.member.fingerprint

    def finish(self, outcome: Outcome) -> None:
        """Takes the outcome of the last leg."""
        self._note_times(outcome)
        if outcome.finish_reason in ("cancelled", "error"):
            for choice in sorted(set(range(self.request.choices)) - self._ended):
                self._listener.on_choice_end(choice, outcome.finish_reason)
        first, prefill = self._first_token_at, self._prefill or outcome
        if first is not None:
            seconds = time.perf_counter() - first if self._is_resumed else outcome.decode_seconds
            outcome = replace(outcome, first_token_seconds=first - self._submitted_at, decode_seconds=seconds)
        self._listener.on_finish(
            replace(
                outcome,
                queue_seconds=self._queue_seconds or 0.0,
                prompt_scores=prefill.prompt_scores,
                num_cached_tokens=prefill.num_cached_tokens,
                blocks=prefill.blocks,
            )
        )

    def cut_short(self, error: str | None) -> None:
        """Ends it here with what has come, as cancelled if there is no error."""
        self._is_resumed = True  # No replica's clock has the whole of it.
        self.finish(
            Outcome(
                finish_reason="error" if error else "cancelled",
                error=error,
                prompt_scores=Scores(),
                num_cached_tokens=0,
                blocks=RequestStats(),
                queue_seconds=(self._first_token_at or time.perf_counter()) - self._leg_at,
                first_token_seconds=0.0,
                decode_seconds=0.0,
                mean_batch_size=0.0,
                tokens_per_step=0.0,
            )
        )

    def _note_times(self, outcome: Outcome) -> None:
        """Tokens arrive in bundles, so a replica's own times are the better ones."""
        if self._queue_seconds is None:
            self._queue_seconds = self._leg_at - self._submitted_at + outcome.queue_seconds
        if self._first_token_at is not None and not self._is_resumed:
            self._first_token_at = min(self._first_token_at, self._leg_at + outcome.first_token_seconds)
