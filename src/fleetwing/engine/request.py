"""What goes into the engine and what comes out of it: token ids, never text."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import BLOCK_TOKENS, SampleResult
from fleetwing.cache.events import CacheEvent, CacheStats
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.tiers.transfer import KVTransfer
from fleetwing.models.media import MediaSpan
from fleetwing.params import Retention
from fleetwing.results import FinishReason, Metrics
from fleetwing.sources.adapters import Adapter

BATCH_FILE = "batch file"  # the call of a run that has its engine to itself, so that no one waits for a step


@dataclass(frozen=True, eq=False)
class AdapterHandle:
    """One load of an adapter. A request that names it after its slot is freed ends with an error."""

    slot: int
    digest: bytes
    layers: frozenset[str] = frozenset()  # those that it changes


class Guide(Protocol):
    """Steers one choice or beam. The engine works on forks, so the request's own guide never changes.

    It is called on the engine's thread, or on another while it is slow, but never on two at once with its
    forks. If it raises, its request fails and no other.
    """

    def forced(self) -> Sequence[int]:
        """Tokens that must come next, whatever the model thinks. Asking changes nothing.

        Each is then passed to `accept`, and the guide is asked nothing else until it has had them all.
        """

    def allowed(self) -> NDArray[np.int32] | None:
        """What may be sampled next, as in `LogitEdits.allowed`. It is read until this guide's next call."""

    def accept(self, token: int) -> bool:
        """Takes each generated token but a final stop token. True ends the choice with "stop"."""

    def fork(self) -> "Guide":
        """An independent copy."""


@dataclass(frozen=True, kw_only=True)
class EngineRequest:
    """A request as the engine takes it, with every default filled in."""

    prompt: list[int]
    max_tokens: int
    media: Sequence[MediaSpan] = ()  # in order, apart from each other, and within the prompt
    min_tokens: int = 0  # no stop token is sampled until so many tokens are generated
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0  # this and the next count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    penalties_from: int = 0  # the first position of the prompt that counts
    repeat_last_n: int | None = None  # how many of the latest tokens the three count
    stop_token_ids: frozenset[int] = frozenset()
    choices: int = 1  # independent samples or, in beam search, how many hypotheses to return
    beam_width: int = 0  # 0 is off
    length_penalty: float = 1.0
    guide: Guide | None = None
    logprobs: int | None = None
    # If not 0, a sampled token's `top` lists so many of the best tokens that were allowed, after any edits.
    allowed_logprobs: int = 0
    prompt_logprobs: int | None = None
    prompt_logprobs_from: int = 1  # the first position that gets one
    adapter: AdapterHandle | None = None
    speculate: bool = True
    priority: int = 0  # higher is sooner
    call: str | None = None  # A call has one fair share. Unnamed, requests submitted together are one.
    retention: Retention | None = None
    cache_salt: str | None = None
    cache_user: str | None = None
    shared_length: int = 0  # so many leading tokens are shared with other values of `cache_user`
    # The lengths at which later prompts are expected to part from this one. They place recurrent snapshots.
    boundaries: Sequence[int] = ()
    max_reuse: int | None = None  # the most tokens that it may take from the cache
    # For a request that another engine began. Each choice takes its `given` tokens as if it had sampled them,
    # and the listener hears them again, without scores. A transfer is unused under `prompt_logprobs`.
    given: Sequence[Sequence[int]] = ()
    kv_transfer: KVTransfer | None = None
    # With this, it generates nothing, and its hidden states from this position on are pooled into a vector.
    pool_from: int | None = None
    token_types: Sequence[int] = ()  # for a pair of texts, if the model tells them apart

    def hashes(self, extra_ids: Sequence[int]) -> TokenHashes:
        """The prompt as the cache names it. `extra_ids` are those of its media."""
        return TokenHashes(
            list(self.prompt),
            BLOCK_TOKENS,
            adapter=self.adapter.digest.hex() if self.adapter else None,
            salt=self.cache_salt,
            user=self.cache_user,
            shared_length=self.shared_length,
            extra_ids=extra_ids,
        )

    def salt_at(self, position: int) -> str:
        """A name for all who may share what is learned from the token at this position."""
        user = self.cache_user if position >= self.shared_length else None
        return repr((self.cache_salt, user or None))


@dataclass
class TopLogprobArrays:
    """For each position, the likeliest tokens with their log-probabilities, best first."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    counts: "array[int]" = field(default_factory=lambda: array("B"))  # how many each position has

    def append(self, top: Mapping[int, float]) -> None:
        self.tokens.extend(top)
        self.logprobs.extend(top.values())
        self.counts.append(len(top))

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[dict[int, float]]:
        end = 0
        for count in self.counts:
            start, end = end, end + count
            yield dict(zip(self.tokens[start:end], self.logprobs[start:end], strict=True))


@dataclass
class LogprobArrays:
    """A run of tokens with their log-probabilities, at 12 bytes each. Tuples would take 80 to 120."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    top: TopLogprobArrays = field(default_factory=TopLogprobArrays)

    def extend(self, scored: Iterable[SampleResult]) -> None:
        for sampled in scored:
            self.tokens.append(sampled.token)
            self.logprobs.append(sampled.logprob)
            self.top.append(dict(sampled.top))

    def arrays(self) -> "list[array[int] | array[float]]":
        return [self.tokens, self.logprobs, self.top.tokens, self.top.logprobs, self.top.counts]

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[SampleResult]:
        return map(SampleResult, self.tokens, self.logprobs, ([*top.items()] for top in self.top))


@dataclass(frozen=True, kw_only=True)
class FinishedRequest:
    """How a request ended, with its metrics."""

    finish_reason: FinishReason  # "cancelled" or "error" if it was cut short, else that of its last choice
    error: str | None
    is_outage: bool = False  # The error is no fault of the request's, which may well succeed later.
    prompt_scores: LogprobArrays  # from `prompt_logprobs_from` on, if asked for
    num_cached_tokens: int
    metrics: Metrics
    pooled: NDArray[np.float32] | None = None  # of a request with `pool_from`, unless it was cut short


class Listener(Protocol):
    """Follows one request. It is called on the engine's thread, so it must be quick and never block.

    Beam search makes no call until it is over. Then it replays its hypotheses, the best as choice 0, and
    their tokens always carry a log-probability.
    """

    def on_token(self, choice: int, sampled: SampleResult) -> bool:
        """Takes each generated token, a final stop token included. True ends the choice with "stop"."""

    def on_choice_end(self, choice: int, reason: FinishReason) -> None:
        """Called exactly once for each choice, however the request ends.

        The exception is a beam search whose guide leaves fewer hypotheses than were asked for.
        """

    def on_finish(self, outcome: FinishedRequest) -> None:
        """Called exactly once, last."""


@dataclass(frozen=True, kw_only=True)
class EngineStatus:
    """The load on an engine, and its health."""

    waiting: int  # requests, preempted ones included
    running: int
    failure: str | None  # why the engine stopped, unless it was closed
    steps: int
    batch_sizes: Mapping[int, int]  # how many steps had each number of sequences
    predictor_error: float  # the mean of |predicted - actual| / actual over recent steps


class EngineClient(Protocol):
    """What a server needs of an `Engine`. A fleet of replicas offers it too."""

    max_model_len: int
    image_bytes: int  # what the memory budget has for images

    def submit(self, requests: list[tuple[EngineRequest, Listener]]) -> list[int]: ...

    def cancel(self, id: int) -> None: ...

    def load_adapter(self, adapter: Adapter) -> AdapterHandle: ...

    def unload_adapter(self, handle: AdapterHandle) -> None: ...

    def status(self) -> EngineStatus: ...

    def cache_stats(self) -> CacheStats: ...

    def cache_events(self, timeout: float | None) -> Sequence[CacheEvent | dict[str, Any]]:
        """A cluster gives each event's fields, with its replica among them."""

    def close(self) -> None: ...
